"""`memfabric_hybrid.TransferEngine`."""

import contextlib
import enum
from collections.abc import Sequence

from ...control.address import Address, nominal_address
from ...control.trust import Trust
from ...engine.lowlevel import AddressBatch
from ...errors import InvalidArgumentError, KVFlowError, PeerLostError
from ...registry.routes import RegistryRoute, best_route
from .._absent import absent_members
from .._addresses.memory import unsigned
from .._addresses.space import AddressEngine, AddressSpace
from .._addresses.streams import Stream
from .._endpoints import confined, endpoint_of
from .._protocols import transports_for
from ._reports import failed, reports_errors

_ROLES = ("Prefill", "Decode")


class TransDataOpType(enum.IntEnum):
    SDMA = 1
    HOST_RDMA = 2
    DEVICE_RDMA = 8
    DEVICE_URMA = 64
    DEVICE_UBOE = 128


class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1


_OpType = TransDataOpType  # Inside `TransferEngine`, the name is its attribute.


class TransferEngine(AddressEngine):
    """Reads and writes peers' registered memory by address. Any thread may call.

    `buffer` is the local address in both directions. A call gives 0, or a negative code with the cause in
    `get_last_err_msg()`. Only an argument of the wrong type raises (TypeError). Leave a transfer's memory
    alone until the call ends. After a failure or Ctrl-C the destination may be partly written.

    The `submit` forms begin after the work on `stream`, and also return only once the bytes have arrived.
    Their callers synchronise the stream to wait for a transfer, and kvflow's transfers do not run on it.
    """

    TransDataOpType = TransDataOpType
    TransferOpcode = TransferOpcode
    _device = 0

    @reports_errors("initialize")
    def initialize(
        self,
        store_url: str,
        session_id: str,
        role: str,
        device_id: int = 0,
        data_op_type: _OpType = TransDataOpType.SDMA,
        store_server_role: str = "Decode",
        nic: str = "",
    ) -> int:
        """Listen at `session_id`, where peers dial. With no port, or port 0, `get_rpc_port()` says which.

        So the config store is not needed. Every `data_op_type` takes the best transport that works,
        of those in KVFLOW_TRANSPORTS if that is set.
        """
        if role not in _ROLES or store_server_role not in _ROLES:
            raise KVFlowError(f"a role is one of {_ROLES}, not {role!r} or {store_server_role!r}")
        if self._opened:
            raise KVFlowError("this engine is initialized already; destroy() it first")
        if (device := unsigned(device_id)) >= 1 << 16:
            raise InvalidArgumentError(f"there is no device {device}")
        listen = _session_address(session_id, store_url)
        self._device = device
        self._opened = AddressSpace(
            listen,
            may_overlap=True,
            advertise=nominal_address(listen),
            transports=transports_for(),
        )
        return 0

    def destroy(self) -> None:
        """Abort what is in flight. Afterwards no transfer touches this process's memory."""
        opened, self._opened = self._opened, None
        if opened:
            opened.close()

    def unInitialize(self) -> None:
        self.destroy()

    def register_memory(self, buffer_addr: int, capacity: int) -> int:
        """Peers can use the memory as soon as this returns."""
        return self.batch_register_memory([buffer_addr], [capacity])

    @reports_errors("registering")
    def batch_register_memory(self, buffer_addrs: Sequence[int], capacities: Sequence[int]) -> int:
        self._space.memory.register(buffer_addrs, capacities)
        return 0

    @reports_errors("unregistering")
    def unregister_memory(self, buffer_addr: int) -> int:
        """Once this returns, no transfer touches the memory."""
        self._space.memory.unregister([buffer_addr])
        return 0

    def transfer_sync_write(
        self, dest_session: str, buffer: int, peer_buffer: int, length: int, flags: int = 0
    ) -> int:
        return self._transfer(dest_session, [buffer], [peer_buffer], [length], write=True)

    def transfer_sync_read(
        self, dest_session: str, buffer: int, peer_buffer: int, length: int, flags: int = 0
    ) -> int:
        return self._transfer(dest_session, [buffer], [peer_buffer], [length], write=False)

    def batch_transfer_sync_write(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        flags: int = 0,
    ) -> int:
        return self._transfer(dest_session, buffers, peer_buffers, lengths, write=True)

    def batch_transfer_sync_read(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        flags: int = 0,
    ) -> int:
        return self._transfer(dest_session, buffers, peer_buffers, lengths, write=False)

    def transfer_async_write_submit(
        self, dest_session: str, buffer: int, peer_buffer: int, length: int, stream: int, flags: int = 0
    ) -> int:
        return self._transfer(dest_session, [buffer], [peer_buffer], [length], write=True, stream=stream)

    def transfer_async_read_submit(
        self, dest_session: str, buffer: int, peer_buffer: int, length: int, stream: int, flags: int = 0
    ) -> int:
        return self._transfer(dest_session, [buffer], [peer_buffer], [length], write=False, stream=stream)

    def batch_transfer_async_write_submit(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        stream: int,
        flags: int = 0,
    ) -> int:
        return self._transfer(dest_session, buffers, peer_buffers, lengths, write=True, stream=stream)

    def batch_transfer_async_read_submit(
        self,
        dest_session: str,
        buffers: Sequence[int],
        peer_buffers: Sequence[int],
        lengths: Sequence[int],
        stream: int,
        flags: int = 0,
    ) -> int:
        return self._transfer(dest_session, buffers, peer_buffers, lengths, write=False, stream=stream)

    __getattr__ = absent_members(
        {"batch_transfer_write_with_quant": "it moves bytes unchanged; quantise them first"}
    )

    def _transfer(
        self,
        peer: str,
        ours: Sequence[int],
        theirs: Sequence[int],
        lengths: Sequence[int],
        *,
        write: bool,
        stream: int = 0,
    ) -> int:
        try:
            # To MemFabric a null stream is no stream, while to kvflow it is the default one.
            after = Stream(handle, device_index=self._device) if (handle := unsigned(stream)) else None
            self._space.transfer(peer, AddressBatch(ours, theirs, lengths, write), stream=after)
        except KVFlowError as error:
            return failed("writing" if write else "reading", error)
        return 0


def _session_address(session_id: str, store_url: str) -> Address:
    """In MemFabric a session id is only a label, so programs for several hosts leave it at loopback."""
    address = endpoint_of(session_id)
    route = RegistryRoute()
    if address.loopback or not Trust().serves_other_hosts:
        # The engine itself never dials the store, so its URL need not be usable.
        with contextlib.suppress(InvalidArgumentError, PeerLostError):
            route = best_route((endpoint_of(store_url),))
    if not route.leaves_host:
        return confined(address)
    if address.loopback:
        raise InvalidArgumentError(
            f"the config store is on another host, and no other host can reach {address}, which is "
            f"loopback; peers dial the session_id, so make it {address._replace(host=route.source)}"
        )
    return address

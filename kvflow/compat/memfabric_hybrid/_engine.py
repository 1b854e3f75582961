"""`memfabric_hybrid.TransferEngine`."""

import contextlib
import enum
from collections.abc import Callable, Sequence

from ...control.address import Address, nominal_address
from ...errors import ClosedError, InvalidArgumentError, KVFlowError, PeerLostError
from ...registry.routes import RegistryRoute, best_route
from .._addresses import AddressSpace, scalar
from .._endpoints import endpoint_of
from .._failures import unsupported
from ._reports import failed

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


_OpType = TransDataOpType


class TransferEngine:
    """Reads and writes peers' registered memory by address. Any thread may call.

    `buffer` is the local address in both directions. A failure gives a code, and its cause is logged.

    The `submit` forms begin after the work that is on `stream`, and return only once the bytes have
    arrived. Their caller has no handle, and takes a synchronised stream to mean that the transfer is
    done; kvflow's transfers do not run on that stream, so nothing less keeps that true, or reports a failure.
    """

    TransDataOpType = TransDataOpType
    TransferOpcode = TransferOpcode

    def __init__(self) -> None:
        self._opened: AddressSpace | None = None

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

        So the config store is not needed. Every `data_op_type` takes the best transport that works.
        """
        try:
            if role not in _ROLES or store_server_role not in _ROLES:
                raise KVFlowError(f"a role is one of {_ROLES}, not {role!r} or {store_server_role!r}")
            if self._opened:
                raise KVFlowError("this engine is initialized already; destroy() it first")
            if (device := scalar(device_id)) >= 1 << 16:
                raise InvalidArgumentError(f"there is no device {device}")
            listen = _session_address(session_id, store_url)
            self._opened = AddressSpace(
                listen, may_overlap=True, device=device, advertise=nominal_address(listen)
            )
        except KVFlowError as error:
            return failed("initialize", error)
        return 0

    def get_rpc_port(self) -> int:
        return self._opened.port if self._opened else 0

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

    def batch_register_memory(self, buffer_addrs: Sequence[int], capacities: Sequence[int]) -> int:
        return self._try("registering", lambda space: space.memory.register(buffer_addrs, capacities))

    def unregister_memory(self, buffer_addr: int) -> int:
        """Once this returns, no transfer touches the memory."""
        return self._try("unregistering", lambda space: space.memory.unregister([buffer_addr]))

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

    batch_transfer_write_with_quant = unsupported(
        "batch_transfer_write_with_quant", "it moves bytes unchanged; quantise them first"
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
        def transfer(space: AddressSpace) -> None:
            # To memfabric a null stream is no stream, while to kvflow it is the default one.
            space.transfer(peer, (ours, theirs, lengths), write=write, stream=scalar(stream) or None)

        return self._try("writing" if write else "reading", transfer)

    def _try(self, doing: str, call: Callable[[AddressSpace], None]) -> int:
        try:
            if (opened := self._opened) is None:
                raise ClosedError("the engine is not initialized")
            call(opened)
        except KVFlowError as error:
            return failed(doing, error)
        return 0


def _session_address(session_id: str, store_url: str) -> Address:
    """In MemFabric a session id is only a label, so programs for several hosts leave it at loopback."""
    address = endpoint_of(session_id)
    route = RegistryRoute()
    if address.loopback:
        # The engine itself never dials the store, so its URL need not be usable.
        with contextlib.suppress(InvalidArgumentError, PeerLostError):
            route = best_route((endpoint_of(store_url),))
    if route.leaves_host:
        raise InvalidArgumentError(
            f"the config store is on another host, and no other host can reach {address}, which is "
            f"loopback; peers dial the session_id, so make it {address._replace(host=route.source)}"
        )
    return address

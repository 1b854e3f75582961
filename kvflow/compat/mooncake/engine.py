"""`mooncake.engine`: Mooncake's Transfer Engine."""

import ctypes
import enum
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...blocking import Call
from ...control.address import nominal_address
from ...engine.lowlevel import AddressBatch
from ...errors import ClosedError, DeadlineError, InvalidArgumentError, KVFlowError, NotFoundError
from .._absent import absent_members, absent_names
from .._addresses.memory import OverlapError, check_host, unsigned
from .._addresses.space import AddressEngine, AddressSpace
from .._addresses.streams import cuda_stream
from .._endpoints import confined, endpoint_of, without_device
from .._failures import Codes, code_for, on_error
from .._protocols import preferring_rdma, transports_for
from ._settings import chosen_protocol, member_address, metadata_registry, rdma_options, transfer_timeout

__all__ = ["InnerTransferEngine", "Read", "TransferEngine", "TransferNotify", "TransferOpcode", "Write"]

_FAILED: Codes[int] = {KVFlowError: -1}
_NOTHING: Codes[int] = {KVFlowError: 0}  # Where the result is an address or a batch's id.
_REGISTERING: Codes[int] = {KVFlowError: -1, NotFoundError: -3, OverlapError: -7}
_POLLING: Codes[int] = {KVFlowError: -1, DeadlineError: -2}
_PROBING: Codes[int] = {KVFlowError: -102, ClosedError: -1}

# What the original was built with. Programs read these to choose a path.
SUPPORT_CUDA = True
SUPPORT_EFA = SUPPORT_HIP = SUPPORT_INTRA_NVLINK = SUPPORT_MNNVL = SUPPORT_MUSA = False


class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1


Read, Write = TransferOpcode.Read, TransferOpcode.Write
_Opcode = TransferOpcode  # Inside `TransferEngine`, the name is its attribute.


@dataclass
class TransferNotify:
    name: str = ""
    msg: str = ""


class InnerTransferEngine:
    """What `get_engine()` gives, for a store's `setup(engine=...)`. It keeps the engine open."""

    def __init__(self, space: AddressSpace) -> None:
        self._space = space


class TransferEngine(AddressEngine):
    """Reads and writes peers' registered memory by address. Any thread may call.

    `buffer` is the local address in both directions. A call gives 0, or a negative code with the cause in
    the log. Only an argument of the wrong type raises (TypeError), and a failed `*_on_cuda` (RuntimeError).
    Leave a transfer's memory alone until the call, or its batch, has ended. After a failure or Ctrl-C the
    destination may be partly written.
    """

    TransferOpcode = TransferOpcode

    def __init__(self) -> None:
        super().__init__()
        self._batches: dict[int, Call[None]] = {}
        self._batch_ids = itertools.count(1)

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str, /
    ) -> int:
        return self.initialize_ext(local_hostname, metadata_server, protocol, device_name, "etcd")

    @on_error("initialize", _FAILED)
    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str,
        metadata_type: str,
        /,
    ) -> int:
        """With "P2PHANDSHAKE", peers call this engine `host:get_rpc_port()`; else `local_hostname`."""
        if self._opened:
            raise InvalidArgumentError("this engine is initialized already")
        protocol = chosen_protocol(protocol)
        options: dict[str, Any] = {"protocol": protocol, "timeout": transfer_timeout()}
        if (registry := metadata_registry(metadata_server, metadata_type)) is None:
            # The original also picks its own port.
            listen = confined(endpoint_of(local_hostname)._replace(port=0))
            options["advertise"] = nominal_address(listen)
        else:
            listen = confined(member_address(local_hostname, registry), registry)
            options |= {"name": without_device(local_hostname), "registry": registry}
        start = functools.partial(AddressSpace, listen, may_overlap=False, **options)
        self._opened = preferring_rdma(transports_for(protocol), rdma_options(protocol, device_name), start)
        return 0

    def get_engine(self) -> InnerTransferEngine | None:
        return InnerTransferEngine(self._opened) if self._opened else None

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        """`location` is not needed: the memory's device is detected."""
        return self.batch_register_memory([buffer_addr], [capacity])

    @on_error("registering", _REGISTERING)
    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """All or none. Peers may read and write the memory until it is unregistered. An overlap gives -7."""
        self._space.memory.register(buffer_addresses, capacities)
        return 0

    def unregister_memory(self, buffer_addr: int, /) -> int:
        return self.batch_unregister_memory([buffer_addr])

    @on_error("unregistering", _REGISTERING)
    def batch_unregister_memory(self, buffer_addresses: Sequence[int], /) -> int:
        """Once this returns, no transfer touches the memory. An unknown address gives -3."""
        self._space.memory.unregister(buffer_addresses)
        return 0

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(target_hostname, [buffer], [peer_buffer_address], [length], Write)

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(target_hostname, [buffer], [peer_buffer_address], [length], Read)

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: _Opcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], opcode, notify
        )

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(target_hostname, buffers, peer_buffer_addresses, lengths, Write)

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(target_hostname, buffers, peer_buffer_addresses, lengths, Read)

    @on_error("a transfer", _FAILED)
    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: _Opcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        """The peer gets `notify` only after every byte has landed."""
        message = None if notify is None else [_text(notify.name), _text(notify.msg)]
        batch = AddressBatch(buffers, peer_buffer_addresses, lengths, _writes(opcode))
        self._space.transfer(target_hostname, batch, message=message)
        return 0

    def transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._on_cuda(target_hostname, [buffer], [peer_buffer_address], [length], Write, stream_ptr)

    def transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._on_cuda(target_hostname, [buffer], [peer_buffer_address], [length], Read, stream_ptr)

    def batch_transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._on_cuda(target_hostname, buffers, peer_buffer_addresses, lengths, Write, stream_ptr)

    def batch_transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._on_cuda(target_hostname, buffers, peer_buffer_addresses, lengths, Read, stream_ptr)

    def get_notifies(self) -> list[TransferNotify]:
        try:
            return [TransferNotify(*message) for message in self._space.take_messages()]
        except KVFlowError as error:
            return code_for("get_notifies", error, {KVFlowError: []})

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(target_hostname, [buffer], [peer_buffer_address], [length], Write)

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(target_hostname, buffers, peer_buffer_addresses, lengths, Write)

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(target_hostname, buffers, peer_buffer_addresses, lengths, Read)

    @on_error("submitting a transfer", _NOTHING)
    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: _Opcode,
        transport_hint: str = "",
    ) -> int:
        """Gives the batch's id, or 0. The memory is in use until its status says that it has ended."""
        batch = AddressBatch(buffers, peer_buffer_addresses, lengths, _writes(opcode))
        self._batches[batch_id := next(self._batch_ids)] = self._space.submit(target_hostname, batch)
        return batch_id

    def get_batch_transfer_status(self, batch_ids: Sequence[int], /) -> int:
        """Waits until all have ended, even after one has failed, and frees their ids."""
        return min((self._finish(batch_id, _FAILED) for batch_id in dict.fromkeys(batch_ids)), default=0)

    def transfer_check_status(self, batch_id: int, /) -> int:
        """0 while it runs. Then 1 done, -1 failed or -2 timed out, and the id is free."""
        if (call := self._batches.get(batch_id)) and not call.done():
            return 0
        return self._finish(batch_id, _POLLING) or 1

    @on_error("allocating", _NOTHING)
    def allocate_managed_buffer(self, length: int, /) -> int:
        """The address of new registered host memory, or 0."""
        return self._space.memory.allocate(unsigned(length))

    @on_error("freeing", _FAILED)
    def free_managed_buffer(self, buffer_addr: int, length: int, /) -> int:
        self._space.memory.free(unsigned(buffer_addr))
        return 0

    @on_error("write_bytes_to_buffer", _FAILED)
    def write_bytes_to_buffer(self, address: int, data: bytes | str, length: int, /) -> int:
        data = data.encode() if isinstance(data, str) else bytes(memoryview(data))
        if unsigned(length) > len(data):
            raise InvalidArgumentError(f"{length} bytes were asked for, but {len(data)} given")
        check_host(unsigned(address), unsigned(length))
        ctypes.memmove(unsigned(address), data, unsigned(length))
        return 0

    @on_error("read_bytes_from_buffer", {KVFlowError: b""})
    def read_bytes_from_buffer(self, address: int, length: int, /) -> bytes:
        """Empty if that is not host memory."""
        check_host(unsigned(address), unsigned(length), writing=False)
        return bytes((ctypes.c_char * length).from_address(unsigned(address)))

    @on_error("a look-up", _NOTHING)
    def get_first_buffer_address(self, segment_name: str, /) -> int:
        return next(iter(self._space.registered_at(segment_name)), 0)

    @on_error("send_probe", _PROBING)
    def send_probe(self, peer_server_name: str) -> int:
        """0 if the peer answers."""
        self._space.registered_at(peer_server_name)
        return 0

    def warmup_efa_segment(self, segment_name: str) -> int:
        """Does nothing, as in the original's builds without EFA."""
        return 0

    __getattr__ = absent_members(
        {
            "get_engine_ptr": "there is no C++ engine of Mooncake's to point to",
            "get_local_topology": "it chooses RDMA devices by itself",
        }
    )

    def _on_cuda(
        self,
        peer: str,
        ours: Sequence[int],
        theirs: Sequence[int],
        lengths: Sequence[int],
        opcode: _Opcode,
        stream: int,
    ) -> None:
        """The original blocks the stream. This blocks the caller, so later work also follows the transfer."""
        try:
            batch = AddressBatch(ours, theirs, lengths, _writes(opcode))
            self._space.transfer(peer, batch, stream=cuda_stream(unsigned(stream)))
        except KVFlowError as error:
            raise RuntimeError(f"a transfer on a CUDA stream failed: {error}") from error

    def _finish(self, batch_id: int, codes: Codes[int]) -> int:
        try:
            if (call := self._batches.get(batch_id)) is None:
                raise NotFoundError("no such batch is open")
            call.result()
            code = 0
        except KVFlowError as error:
            code = code_for(f"batch {batch_id}", error, codes)
        self._batches.pop(batch_id, None)
        return code


def _writes(opcode: TransferOpcode) -> bool:
    if not isinstance(opcode, TransferOpcode):
        raise TypeError(f"opcode must be a TransferOpcode, not {opcode!r}")
    return opcode is Write


def _text(value: str | bytes) -> str:
    if isinstance(value, bytes):
        return value.decode()
    if not isinstance(value, str):
        raise TypeError(f"a notification's name and msg are text, not {value!r}")
    return value


_NO_RPC = "its coroutine RPC is not part of the Transfer Engine; use kvflow.Engine.send"
__getattr__ = absent_names(
    __name__,
    {
        "(CoroRPC|Rpc)Interface|create_rpc_(client|server)": _NO_RPC,
        "SharedSegment": "use kvflow.empty for memory that peers on one host can map",
    },
)

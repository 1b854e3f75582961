"""Turns a caller's blocks or spans into native plans, and awaits the transfer."""

from collections.abc import Iterable
from dataclasses import dataclass

from .._native import Operation, Plan, block_plans, plans_overlap, span_plans
from ..errors import AccessDeniedError, InvalidArgumentError, KVFlowError
from ..memory.geometry import layer_keys
from ..memory.handles import Cache, Handle, Region
from ..memory.layout import LayerKey
from ..memory.planner import block_route, share_a_tensor
from .mailbox import pack_message
from .operations import Operations
from .ordering import events_in


@dataclass(slots=True)
class Transfer:
    """A finished transfer: its size, its duration, and the transport that moved it."""

    nbytes: int
    seconds: float
    transport: str


@dataclass(frozen=True, slots=True)
class Direction:
    verb: str
    remote_src: bool
    remote_dst: bool


PULL = Direction("pulling", True, False)
PUSH = Direction("pushing", False, True)
COPY = Direction("copying", False, False)


class Transfers:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._core = operations.core

    async def blocks(
        self,
        direction: Direction,
        src: Cache,
        dst: Cache,
        src_blocks: object,
        dst_blocks: object,
        src_layers: Iterable[LayerKey] | None,
        dst_layers: Iterable[LayerKey] | None,
        notify: object,
        timeout: float | None,
        stream: object,
    ) -> Transfer:
        self._check_ends(direction, Cache, src, dst)
        try:
            src_keys = None if src_layers is None else layer_keys(src_layers)
            dst_keys = None if dst_layers is None else layer_keys(dst_layers)
            route = block_route(src._geometry, dst._geometry, src_keys, dst_keys)
            apart = src is dst and (
                not (src_keys and dst_keys) or share_a_tensor(src._geometry, src_keys, dst_keys)
            )
            src_plan, dst_plan = block_plans(
                route.src,
                src_blocks,
                src._geometry.blocks,
                route.dst,
                dst_blocks,
                dst._geometry.blocks,
                apart,
            )
            if stream and (events := events_in(stream)):
                timeout = await self._operations.wait_for_streams(events, self._operations.timeout(timeout))
            operation = self._submit(direction, src, src_plan, dst, dst_plan, notify, timeout)
            if not self._operations.succeeded(operation):
                await self._operations.finish(operation)
        except KVFlowError as error:
            raise _failed(error, direction, src, dst) from None
        return Transfer(operation.nbytes, operation.seconds, operation.transport)

    async def spans(
        self,
        direction: Direction,
        src: Region,
        dst: Region,
        spans: object,
        notify: object,
        timeout: float | None,
        stream: object,
    ) -> Transfer:
        self._check_ends(direction, Region, src, dst)
        try:
            src_plan, dst_plan = span_plans(spans, src.nbytes, dst.nbytes)
            if stream and (events := events_in(stream)):
                timeout = await self._operations.wait_for_streams(events, self._operations.timeout(timeout))
            operation = self._submit(direction, src, src_plan, dst, dst_plan, notify, timeout)
            if not self._operations.succeeded(operation):
                await self._operations.finish(operation)
        except KVFlowError as error:
            raise _failed(error, direction, src, dst) from None
        return Transfer(operation.nbytes, operation.seconds, operation.transport)

    def _check_ends(self, direction: Direction, kind: type[Handle], src: object, dst: object) -> None:
        if not (
            isinstance(src, kind) and src._remote is direction.remote_src and src._owner.core is self._core
        ):
            raise _wrong_end(direction, kind, "source", src, direction.remote_src)
        if not (
            isinstance(dst, kind) and dst._remote is direction.remote_dst and dst._owner.core is self._core
        ):
            raise _wrong_end(direction, kind, "destination", dst, direction.remote_dst)

    def _submit(
        self,
        direction: Direction,
        src: Handle,
        src_plan: Plan,
        dst: Handle,
        dst_plan: Plan,
        notify: object,
        timeout: float | None,
    ) -> Operation:
        if direction is PUSH and not dst._writable:
            raise AccessDeniedError(
                'the destination is read-only; its owner must register it with access="rw"'
            )
        dst._check_writable()
        if (src._owner.in_process or dst._owner.in_process) and plans_overlap(
            src._grant, src_plan, dst._grant, dst_plan
        ):
            raise InvalidArgumentError("the source and the destination overlap in memory")
        message = b"" if notify is None else pack_message(notify)
        limit = self._operations.timeout(timeout)
        if direction is PULL:
            return self._core.pull(
                src._owner.link, src._grant, src_plan, dst._grant, dst_plan, message, limit
            )
        if direction is PUSH:
            return self._core.push(
                dst._owner.link, src._grant, src_plan, dst._grant, dst_plan, message, limit
            )
        return self._core.copy(src._grant, src_plan, dst._grant, dst_plan, limit)


def _wrong_end(
    direction: Direction, kind: type[Handle], side: str, given: object, remote: bool
) -> KVFlowError:
    if isinstance(given, kind) and given._remote is remote:
        return InvalidArgumentError(f"the {side}, {given}, came from another engine")
    whose = "a peer's" if remote else "this engine's own"
    return InvalidArgumentError(f"{direction.verb} needs {whose} {kind._kind} as its {side}, not {given!r}")


def _failed(error: KVFlowError, direction: Direction, src: Handle, dst: Handle) -> KVFlowError:
    far = dst if direction is PUSH else src
    return error._during(f"{direction.verb} from {src} to {dst}", peer=far._owner.peer, name=far.name)

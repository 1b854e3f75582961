"""Transfers, in two steps: check and plan one, then run it from the loop or from any other thread."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from .._native import Operation, Plan, block_plans, plans_overlap, run_all, span_plans
from ..errors import AccessDeniedError, InvalidArgumentError, KVFlowError
from ..memory.geometry import layer_keys
from ..memory.handles import Cache, Handle, Region
from ..memory.layout import LayerKey
from ..memory.planner import block_route, share_a_tensor
from .mailbox import pack_message
from .operations import Operations, Submission
from .ordering import StreamEvents, events_in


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

# A transfer: `Core.pull` or `Core.push` with its arguments but for the timeout, then
# what its errors name. These are plain tuples because a class or a `partial` shows in a small pull's time.
Prepared: TypeAlias = tuple[tuple[Any, ...], Direction, Handle, Handle]
_bind: Callable[..., Submission] = partial  # mypy cannot follow `partial(*arguments)`.


class Transfers:
    """`blocks`, `spans` and `planned` prepare a transfer. They move nothing, and any thread may call them.

    The `run` methods submit it and wait. However they exit, nothing touches its memory afterwards.
    """

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        core = self._core = operations.core
        self._pull, self._push = core.pull, core.push

    def blocks(
        self,
        direction: Direction,
        src: Cache,
        dst: Cache,
        src_blocks: object,
        dst_blocks: object,
        src_layers: Iterable[LayerKey] | None,
        dst_layers: Iterable[LayerKey] | None,
        notify: object,
    ) -> Prepared:
        self._check_ends(direction, Cache, src, dst)
        try:
            src_keys = None if src_layers is None else layer_keys(src_layers)
            dst_keys = None if dst_layers is None else layer_keys(dst_layers)
            source, destination = src._geometry, dst._geometry
            route = block_route(source, destination, src_keys, dst_keys)
            apart = src is dst and (not (src_keys and dst_keys) or share_a_tensor(source, src_keys, dst_keys))
            src_plan, dst_plan = block_plans(
                route.src, src_blocks, source.blocks, route.dst, dst_blocks, destination.blocks, apart
            )
            return self._prepare(direction, src, src_plan, dst, dst_plan, notify, False)
        except KVFlowError as error:
            raise _failed(error, direction, src, dst) from error.__cause__

    def spans(
        self, direction: Direction, src: Region, dst: Region, spans: object, notify: object
    ) -> Prepared:
        self._check_ends(direction, Region, src, dst)
        try:
            src_plan, dst_plan = span_plans(spans, src.nbytes, dst.nbytes)
            return self._prepare(direction, src, src_plan, dst, dst_plan, notify, False)
        except KVFlowError as error:
            raise _failed(error, direction, src, dst) from error.__cause__

    def planned(
        self, src: Handle, src_plan: Plan, dst: Handle, dst_plan: Plan, *, known_apart: bool = False
    ) -> Prepared:
        """From the caller's own plans. `known_apart` says that it has ruled out an overlap of the two."""
        direction = PULL if src._remote else PUSH if dst._remote else COPY
        try:
            if src is dst and not known_apart and plans_overlap(src._grant, src_plan, dst._grant, dst_plan):
                raise InvalidArgumentError("a block or row is both a source and a destination")
            return self._prepare(direction, src, src_plan, dst, dst_plan, None, known_apart)
        except KVFlowError as error:
            raise _failed(error, direction, src, dst) from error.__cause__

    async def run(self, prepared: Prepared, timeout: float | None, stream: object = None) -> Transfer:
        """`stream` is what `ordered` makes of a call's `stream=`. Waiting for it counts towards `timeout`."""
        operations = self._operations
        try:
            limit = operations.timeout(timeout)
            if stream and (events := events_in(stream)):
                limit = await operations.wait_for_streams(events, limit)
            submit, link, src, src_plan, dst, dst_plan, message = prepared[0]
            operation = submit(link, src, src_plan, dst, dst_plan, message, limit)
            try:
                if not operations.succeeded(operation):
                    await operations.finish(operation)
            except MemoryError:
                operations.fence_now(operation)
                raise
        except KVFlowError as error:
            raise _failed(error, *prepared[1:]) from error.__cause__
        return Transfer(operation.nbytes, operation.seconds, operation.transport)

    def run_blocking(self, prepared: Prepared, timeout: float | None, stream: object = None) -> Transfer:
        """As `run`, on the calling thread. It sleeps without the GIL, and needs nothing of the loop."""
        try:
            limit = self._operations.timeout(timeout)
            if stream and (events := events_in(stream)):
                limit = self._operations.wait_for_streams_blocking(events, limit)
        except KVFlowError as error:
            raise _failed(error, *prepared[1:]) from error.__cause__
        (operation,), _ = run_all(self._core, [_bind(*prepared[0])], limit)
        if operation.error:
            raise _failed(operation.error, *prepared[1:])
        return Transfer(operation.nbytes, operation.seconds, operation.transport)

    def wait_for_streams_blocking(self, prepared: Prepared, events: StreamEvents) -> None:
        """For a transfer whose own timeout begins only afterwards. This wait has the engine's."""
        try:
            self._operations.wait_for_streams_blocking(events, self._operations.timeout(None))
        except KVFlowError as error:
            raise _failed(error, *prepared[1:]) from error.__cause__

    async def run_all(self, batch: Sequence[Prepared], timeout: float) -> None:
        """Run them side by side. The first failure stops the rest, and is raised once all have ended."""
        _check_batch(batch, *await self._operations.run_all([_bind(*each[0]) for each in batch], timeout))

    def run_all_blocking(self, batch: Sequence[Prepared], timeout: float) -> None:
        """As `run_all`, on the calling thread. It may see a failure only once later transfers have ended."""
        _check_batch(batch, *run_all(self._core, [_bind(*each[0]) for each in batch], timeout))

    def _check_ends(self, direction: Direction, kind: type[Handle], src: object, dst: object) -> None:
        core = self._core
        if not (isinstance(src, kind) and src._remote is direction.remote_src and src._owner.core is core):
            raise _wrong_end(direction, kind, "source", src, direction.remote_src)
        if not (isinstance(dst, kind) and dst._remote is direction.remote_dst and dst._owner.core is core):
            raise _wrong_end(direction, kind, "destination", dst, direction.remote_dst)

    def _prepare(
        self,
        direction: Direction,
        src: Handle,
        src_plan: Plan,
        dst: Handle,
        dst_plan: Plan,
        notify: object,
        known_apart: bool,
    ) -> Prepared:
        if direction is PUSH and not dst._writable:
            raise AccessDeniedError(
                'the destination is read-only; its owner must register it with access="rw"'
            )
        dst._check_writable()
        far = dst._owner if direction is PUSH else src._owner
        if far.in_process and not known_apart and plans_overlap(src._grant, src_plan, dst._grant, dst_plan):
            raise InvalidArgumentError("the source and the destination overlap in memory")
        submit = self._push if direction is PUSH else self._pull
        message = b"" if notify is None else pack_message(notify)
        return (submit, far.link, src._grant, src_plan, dst._grant, dst_plan, message), direction, src, dst


def _check_batch(batch: Sequence[Prepared], operations: list[Operation], failed: Operation | None) -> None:
    if failed and failed.error:
        raise _failed(failed.error, *batch[operations.index(failed)][1:])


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

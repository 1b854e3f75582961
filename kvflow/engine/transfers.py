"""Turns a caller's blocks or spans into native plans, and awaits the transfer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from .._native import Plan, block_ids, span_plans
from ..errors import AccessDeniedError, InvalidArgumentError, KVFlowError
from ..memory.geometry import layer_key
from ..memory.handles import Cache, Handle, Region
from ..memory.layout import LayerKey
from ..memory.planner import LayerKeys, block_route
from .mailbox import pack_message
from .operations import Operations


@dataclass(slots=True)
class Transfer:
    """A finished transfer: its size, its duration, and the transport that moved it."""

    nbytes: int
    seconds: float
    transport: str


class Direction(NamedTuple):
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
    ) -> Transfer:
        self._check_ends(direction, Cache, src, dst)
        try:
            src_keys, dst_keys = layer_keys(src_layers), layer_keys(dst_layers)
            route = block_route(src._geometry, dst._geometry, src_keys, dst_keys)
            src_ids = block_ids(src_blocks, src.num_blocks, False, "src_blocks")
            dst_ids = block_ids(dst_blocks, dst.num_blocks, True, "dst_blocks")
            if len(src_ids) != len(dst_ids):
                raise InvalidArgumentError(
                    f"src_blocks and dst_blocks differ in length: {len(src_ids)} and {len(dst_ids)}"
                )
            if (
                direction is COPY
                and _addresses(src, src_keys or dst_keys) & _addresses(dst, dst_keys or src_keys)
                and (both := numpy.intersect1d(src_ids, dst_ids)).size
            ):
                raise InvalidArgumentError(f"block {both[0]} overlaps: it is both a source and a destination")
            src_plan, dst_plan = Plan(), Plan()
            src_plan.add(route.src, src_ids)
            dst_plan.add(route.dst, dst_ids)
            return await self._run(direction, src, src_plan, dst, dst_plan, notify, timeout)
        except KVFlowError as error:
            raise _failed(error, direction, src, dst) from None

    async def spans(
        self,
        direction: Direction,
        src: Region,
        dst: Region,
        spans: object,
        notify: object,
        timeout: float | None,
    ) -> Transfer:
        self._check_ends(direction, Region, src, dst)
        try:
            src_plan, dst_plan = span_plans(spans, src.nbytes, dst.nbytes)
            return await self._run(direction, src, src_plan, dst, dst_plan, notify, timeout)
        except KVFlowError as error:
            raise _failed(error, direction, src, dst) from None

    def _check_ends(self, direction: Direction, kind: type[Handle], src: object, dst: object) -> None:
        for side, handle, remote in (
            ("source", src, direction.remote_src),
            ("destination", dst, direction.remote_dst),
        ):
            if not isinstance(handle, kind) or (handle._home.link != 0) != remote:
                whose = "a peer's" if remote else "this engine's own"
                raise InvalidArgumentError(
                    f"{direction.verb} needs {whose} {kind._kind} as its {side}, not {handle!r}"
                )
            if handle._home.core is not self._core:
                raise InvalidArgumentError(f"the {side}, {handle}, came from another engine")

    async def _run(
        self,
        direction: Direction,
        src: Handle,
        src_plan: Plan,
        dst: Handle,
        dst_plan: Plan,
        notify: object,
        timeout: float | None,
    ) -> Transfer:
        if not dst._writable:
            if direction is PUSH:
                raise AccessDeniedError(
                    'the destination is read-only; its owner must register it with access="rw"'
                )
            raise InvalidArgumentError("the destination is read-only or broadcast memory")
        message = b"" if notify is None else pack_message(notify)
        limit = self._operations.timeout(timeout)
        if direction is PULL:
            operation = self._core.pull(
                src._home.link, src._grant, src_plan, dst._grant, dst_plan, message, limit
            )
        elif direction is PUSH:
            operation = self._core.push(
                dst._home.link, src._grant, src_plan, dst._grant, dst_plan, message, limit
            )
        else:
            operation = self._core.copy(src._grant, src_plan, dst._grant, dst_plan, limit)
        await self._operations.finish(operation)
        return Transfer(operation.nbytes, operation.seconds, operation.transport)


def layer_keys(layers: Iterable[LayerKey] | None) -> LayerKeys | None:
    if layers is None:
        return None
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise InvalidArgumentError(f"layers are chosen by a list of their names or numbers, not {layers!r}")
    return tuple(map(layer_key, layers))


def _addresses(cache: Cache, layers: LayerKeys | None) -> set[int]:
    planes = cache._geometry.planes
    return {
        cache._addresses[plane.tensor] + plane.offset for key in layers or planes for plane in planes[key]
    }


def _failed(error: KVFlowError, direction: Direction, src: Handle, dst: Handle) -> KVFlowError:
    far = dst if direction is PUSH else src
    return error._during(f"{direction.verb} from {src} to {dst}", peer=far._home.peer, name=far.name)

"""The caches and regions that an engine holds, and peers' look-ups of them."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from .._native import Access, Grant
from .._util.time import seconds
from ..errors import AccessDeniedError, CapacityError, InvalidArgumentError, KVFlowError, NotFoundError
from ..memory.devices import Device, common_device
from ..memory.geometry import describe_cache
from ..memory.handles import Cache, Handle, Owner, Region
from ..memory.layout import Shard
from ..memory.tensors import Tensor, tensor_of
from .devices import Devices
from .operations import Operations
from .peer import Peer
from .queries import Query
from .settings import check_name

H = TypeVar("H", Cache, Region)

_ACCESS = {"private": Access.PRIVATE, "r": Access.READ, "rw": Access.READ | Access.WRITE}
_MAX_NAMES_LISTED = 20
_MAX_WAITERS = 1 << 16


@dataclass(eq=False)
class _Waiter:
    query: Query
    kind: str
    name: str
    timer: asyncio.TimerHandle | None = None


class Registrations:
    def __init__(self, operations: Operations, devices: Devices) -> None:
        self._devices = devices
        self._operations = operations
        self._owner = Owner(operations.core)
        self._handles: dict[str, Cache | Region] = {}
        self._waiters: set[_Waiter] = set()

    def has(self, name: str) -> bool:
        return name in self._handles

    def holds(self, handle: Handle) -> bool:
        return self._handles.get(handle.name) is handle

    def caches(self) -> list[Cache]:
        return [handle for handle in self._handles.values() if isinstance(handle, Cache)]

    def count(self, kind: type[Handle]) -> int:
        return sum(isinstance(handle, kind) for handle in self._handles.values())

    def add_cache(
        self, name: str, layers: object, axes: str, shard: Shard | None, tag: str, access: str
    ) -> Cache:
        self._check_free(name)
        try:
            geometry, tensors = describe_cache(layers, axes, shard, tag)
            grant, writable, device = self._grant(tensors, geometry.blocks, access, geometry.encoded)
        except KVFlowError as error:
            raise error._during(f"registering cache {name!r}", name=name) from error.__cause__
        cache = Cache(name, access, self._owner, grant, writable, geometry, _device=device)
        return self._publish(cache, tensors)

    def add_region(self, name: str, buffer: object, access: str) -> Region:
        self._check_free(name)
        try:
            tensor = tensor_of(buffer)
            if not tensor.dense:
                raise InvalidArgumentError("a region must be contiguous; register a strided view as a cache")
            grant, writable, device = self._grant([tensor], 0, access)
        except KVFlowError as error:
            raise error._during(f"registering region {name!r}", name=name) from error.__cause__
        region = Region(name, access, self._owner, grant, writable, tensor.nbytes, _device=device)
        return self._publish(region, [tensor])

    async def remove(self, handle: object) -> None:
        if not isinstance(handle, Handle) or handle._owner is not self._owner:
            raise InvalidArgumentError(
                f"unregister takes one of this engine's own caches or regions, not {handle!r}"
            )
        if not self.holds(handle):
            raise NotFoundError(f"{handle} is already unregistered")
        del self._handles[handle.name]
        handle._producers = ()  # They hold the arrays.
        revocation = self._operations.core.revoke(handle._grant)
        try:
            await self._operations.finish(revocation)
        finally:
            self._operations.core.release(handle._grant)
            self._operations.collect()  # Its offers and reservations have ended too.

    def find(self, query: Query, kind: str, name: str, wait: float) -> None:
        waiter = _Waiter(query, kind, name)
        if name in self._handles or not seconds(wait, "wait"):
            return self._settle(waiter)
        if len(self._waiters) >= _MAX_WAITERS:
            raise CapacityError(f"{_MAX_WAITERS:,} look-ups already wait there for names to be registered")
        self._waiters.add(waiter)
        if math.isfinite(wait):
            waiter.timer = asyncio.get_running_loop().call_later(wait, self._settle, waiter)

    def list_regions(self, query: Query) -> None:
        query.answer({name: _describe(self._handles[name]) for name in self._open_names("region")})

    def drop_waiters(self, peer: Peer) -> None:
        for waiter in [waiter for waiter in self._waiters if waiter.query.peer is peer]:
            self._drop(waiter)

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1]._producers = ()

    def _check_free(self, name: str) -> None:
        if check_name(name, "a name") in self._handles:
            raise InvalidArgumentError(f"{self._handles[name]} is already registered; unregister it first")

    def _grant(
        self, tensors: Sequence[Tensor], blocks: int, access: str, description: bytes = b""
    ) -> tuple[Grant, bool, Device]:
        if not isinstance(access, str) or access not in _ACCESS:
            raise InvalidArgumentError(f"access must be one of {list(_ACCESS)}, not {access!r}")
        writable = all(tensor.writable for tensor in tensors)
        if access == "rw" and not writable:
            raise InvalidArgumentError("read-only or broadcast memory cannot have access='rw'")
        extents = [tensor.extent() for tensor in tensors]
        device = common_device({tensor.device for tensor in tensors}, (tensor.address for tensor in tensors))
        self._devices.open(device, extents)
        grant = self._operations.core.grant(tensors, blocks, extents, _ACCESS[access], description, device)
        return grant, writable, device

    def _publish(self, handle: H, tensors: Sequence[Tensor]) -> H:
        handle._producers = tuple(tensor.producer for tensor in tensors if tensor.producer)
        self._handles[handle.name] = handle
        for waiter in [waiter for waiter in self._waiters if waiter.name == handle.name]:
            self._settle(waiter)
        return handle

    def _drop(self, waiter: _Waiter) -> None:
        self._waiters.discard(waiter)
        if waiter.timer:
            waiter.timer.cancel()

    def _settle(self, waiter: _Waiter) -> None:
        self._drop(waiter)
        handle = self._handles.get(waiter.name)
        if handle is None or handle._kind != waiter.kind:
            names = self._open_names(waiter.kind)
            known = ", ".join(map(repr, names[:_MAX_NAMES_LISTED])) or "none"
            more = f" and {len(names) - _MAX_NAMES_LISTED} more" if len(names) > _MAX_NAMES_LISTED else ""
            what = f"that is a {handle._kind}" if handle else f"there is no such {waiter.kind}"
            waiter.query.refuse(NotFoundError(f"{what}; its open {waiter.kind}s are: {known}{more}"))
        elif handle.access == "private":
            advice = 'its owner must register it with access="r" or access="rw", or give out a ticket'
            waiter.query.refuse(AccessDeniedError(f"it is private; {advice}"))
        else:
            waiter.query.answer(_describe(handle))

    def _open_names(self, kind: str) -> list[str]:
        return [
            name
            for name, handle in self._handles.items()
            if handle._kind == kind and handle.access != "private"
        ]


def _describe(handle: Cache | Region) -> list[object]:
    shape = handle._geometry.encoded if isinstance(handle, Cache) else handle.nbytes
    return [handle.access, handle._grant.encode(), shape]

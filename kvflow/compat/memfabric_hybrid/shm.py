"""`memfabric_hybrid.shm`: its control collectives. There is no symmetric device memory."""

import enum
from dataclasses import dataclass, field, replace

from ..._util.sizes import whole_number
from ...blocking.threaded import Threaded, unwrap
from ...control.address import Address
from ...errors import ClosedError, InvalidArgumentError, KVFlowError
from ...group.messages import MAX_RANKS
from .._absent import absent_members
from .._endpoints import endpoint_of
from ._config_store import close_store, open_store
from ._rendezvous import Rendezvous
from ._reports import failed, reports_errors

__all__ = ["ShareMemory", "ShmConfig", "ShmDataOpType", "create", "initialize", "uninitialize"]

_NO_MEMORY = "shm has no symmetric device memory, only barrier and all_gather"


class ShmDataOpType(enum.IntEnum):
    MTE = 1
    SDMA = 2
    RDMA = 4


@dataclass(slots=True)
class ShmConfig:
    """Times are seconds. `initialize` waits for nobody, so `init_timeout` plays no part."""

    init_timeout: int = 120
    create_timeout: int = 120
    operation_timeout: int = 120
    start_store: bool = True
    flags: int = 0


@dataclass
class _World:
    store: Address
    config: ShmConfig
    owns_store: bool
    handles: dict[int, "ShareMemory"] = field(default_factory=dict)


_world: _World | None = None


class ShareMemory:
    """One rank's handle, from `create`."""

    def __init__(self, world: _World, number: int, rendezvous: Threaded[Rendezvous]) -> None:
        self._world = world
        self._number = number
        self._rendezvous = rendezvous
        inner, self._runner = unwrap(rendezvous)
        self._group = inner.group
        self._timeout = world.config.operation_timeout

    @property
    def local_rank(self) -> int:
        return self._group.rank

    @property
    def rank_size(self) -> int:
        return self._group.size

    @reports_errors("barrier")
    def barrier(self) -> int:
        self._runner.run(self._group.barrier(timeout=self._timeout))
        return 0

    def all_gather(self, local_data: bytes) -> bytes:
        """Every rank's bytes, joined in order of rank. A failure raises RuntimeError: there is no code."""
        if not isinstance(local_data, bytes):
            raise TypeError(f"all_gather takes bytes, not {type(local_data).__name__}")
        try:
            parts = self._runner.run(self._group.all_gather(local_data, timeout=self._timeout))
            if len(sizes := set(map(len, parts))) > 1:
                raise InvalidArgumentError(f"the ranks gave different numbers of bytes: {sorted(sizes)}")
        except KVFlowError as error:
            failed("all_gather", error)
            raise RuntimeError(f"all_gather failed: {error}") from error
        return b"".join(parts)

    def destroy(self, flags: int = 0) -> int:
        if self._world.handles.get(self._number) is self:
            del self._world.handles[self._number]
        self._rendezvous.close()
        return 0

    __getattr__ = absent_members(
        {"gva|set_context|topology_can_reach|query_support_data_operation": _NO_MEMORY}
    )


@reports_errors("shm.initialize")
def initialize(
    store_url: str, world_size: int, rank_id: int, device_id: int = 0, config: ShmConfig | None = None
) -> int:
    """Rank 0 starts the config store, unless `config.start_store` is off. A second call changes nothing."""
    global _world
    config = replace(config) if config else ShmConfig()
    whole_number(rank_id, "rank_id", 0, whole_number(world_size, "world_size", 1, MAX_RANKS) - 1)
    store = endpoint_of(store_url, default_port=None)
    _world = _world or _World(store, config, rank_id == 0 and config.start_store and open_store(store))
    return 0


def uninitialize(flags: int = 0) -> None:
    """Destroy the handles that are left, and the config store if `initialize` started it."""
    global _world
    world, _world = _world, None
    if world:
        for handle in list(world.handles.values()):
            handle.destroy()
        if world.owns_store:
            close_store(world.store)


def create(
    id: int,
    rank_size: int,
    rank_id: int,
    local_mem_size: int,
    data_op_type: ShmDataOpType = ShmDataOpType.MTE,
    flags: int = 0,
) -> ShareMemory:
    """Returns once every rank has called it with this `id`, or raises RuntimeError. It allocates nothing."""
    try:
        if (world := _world) is None:
            raise ClosedError("call shm.initialize first")
        if id in world.handles:
            raise InvalidArgumentError(f"shm {id} exists already")
        rendezvous = Threaded(Rendezvous(world.store, id, rank_id, rank_size))
        rendezvous.start(timeout=world.config.create_timeout)
    except KVFlowError as error:
        failed("shm.create", error)
        raise RuntimeError(f"create shm failed: {error}") from error
    handle = world.handles[id] = ShareMemory(world, id, rendezvous)
    return handle

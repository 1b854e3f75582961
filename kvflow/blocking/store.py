"""The blocking twin of `kvflow.Store`."""

from ..errors import InvalidArgumentError
from ..store import Store as AsyncStore
from ..store.options import Folders, Size
from .engine import Engine
from .threaded import Twin, sync_twin, twin


class Store(Twin[AsyncStore]):
    """`kvflow.Store`, whose calls block. It runs on its engine's thread."""

    _wrapped = AsyncStore

    def __init__(
        self,
        engine: Engine,
        *,
        namespace: str = "default",
        capacity: Size = 0,
        disk: Folders = None,
        disk_capacity: Size = 0,
        disk_write_rate: Size | None = None,
        repair_rate: Size = "256MiB",
        drain_timeout: float = 10,
    ) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArgumentError(f"expected a kvflow.blocking.Engine, not {engine!r}")
        inner = self._wrapped(
            engine._inner,
            namespace=namespace,
            capacity=capacity,
            disk=disk,
            disk_capacity=disk_capacity,
            disk_write_rate=disk_write_rate,
            repair_rate=repair_rate,
            drain_timeout=drain_timeout,
        )
        super().__init__(inner, engine._runner)

    declare_same = sync_twin(AsyncStore.declare_same)
    put_blocks = twin(AsyncStore.put_blocks)
    get_blocks = twin(AsyncStore.get_blocks)
    batch_put = twin(AsyncStore.batch_put)
    batch_get = twin(AsyncStore.batch_get)
    put = twin(AsyncStore.put)
    get = twin(AsyncStore.get)
    match_prefix = twin(AsyncStore.match_prefix)
    exists = twin(AsyncStore.exists)
    remove = twin(AsyncStore.remove)
    stats = sync_twin(AsyncStore.stats)

"""The blocking twin of `kvflow.Store`."""

from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

from ..errors import InvalidArgumentError
from ..store import Store as AsyncStore
from .engine import Engine
from .runner import Call, Runner, documented_as, ordered_twin, submit, twin

P = ParamSpec("P")
T = TypeVar("T")


@documented_as(AsyncStore)
class Store:
    """`kvflow.Store`, whose calls block. It runs on its engine's thread."""

    def __init__(self, engine: Engine, *, namespace: str = "default", capacity: int | str = 0) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArgumentError(f"expected a kvflow.blocking.Engine, not {engine!r}")
        self._inner = AsyncStore(engine._inner, namespace=namespace, capacity=capacity)
        self._runner = engine._runner

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, *, timeout: float | None = None) -> Self:
        self._runner.run(self._inner.start(timeout=timeout))
        return self

    def close(self, *, timeout: float | None = None) -> None:
        if self._runner.running:
            self._runner.run(self._inner.close(timeout=timeout))

    def submit(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        """Start a blocking method, such as `store.get_blocks`, as `Engine.submit` does."""
        return submit(method, *args, **kwargs)

    declare_same = twin(AsyncStore.declare_same)
    put_blocks = ordered_twin(AsyncStore.put_blocks)
    get_blocks = ordered_twin(AsyncStore.get_blocks)
    batch_put = ordered_twin(AsyncStore.batch_put)
    batch_get = ordered_twin(AsyncStore.batch_get)
    put = ordered_twin(AsyncStore.put)
    get = twin(AsyncStore.get)
    match_prefix = twin(AsyncStore.match_prefix)
    exists = twin(AsyncStore.exists)
    remove = twin(AsyncStore.remove)
    stats = twin(AsyncStore.stats)


def unwrap_store(twin: Store) -> tuple[AsyncStore, Runner]:
    """As `unwrap` does for an engine."""
    return twin._inner, twin._runner

"""What a process of a server opens: its engine, its metrics port, and a store that it can do without."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from ... import blocking
from ..._util.log import log
from ...blocking.shared_disk import start_store
from ...metrics import Metrics
from ...metrics.server import serving
from ...store import optional
from .options import CommonOptions


class OptionalStore(blocking.Store):
    """A `blocking.Store` that starts while its registry is down, and joins in the background.

    With no node, a call ends at once with misses or "failed". It logs the loss of its last working node once,
    and the return once, unless it is `quiet`.
    """

    _wrapped = optional.OptionalStore
    _inner: optional.OptionalStore

    def __init__(self, engine: blocking.Engine, *, quiet: bool = False, **options: Any) -> None:
        super().__init__(engine, **options)
        self._inner.quiet = quiet

    @property
    def has_nodes(self) -> bool:
        """Whether a call is worth making. Reading it never waits."""
        return self._inner.has_nodes

    @property
    def outage(self) -> str | None:
        """Why no node serves it now, so that a miss is a failure. Reading it never waits."""
        return self._inner.outage


class Opened(NamedTuple):
    engine: blocking.Engine
    store: OptionalStore | None  # None unless the options ask for it.


@contextlib.contextmanager
def opened(
    options: CommonOptions, namespace: str, worker: int | None = None, *, quiet: bool = False
) -> Iterator[Opened]:
    """Open what a server's `worker`-th worker needs, or with None, a process that only asks.

    Only a worker listens, serves `metrics_port` and gives the store memory. All of a server's processes but
    one should be `quiet` about the store's outages.

    A wrong setting raises, and so does a registry's refusal within two seconds. A registry that is down is
    waited for no longer than that, and a later refusal is logged as an error.
    """
    with contextlib.ExitStack() as stack:
        engine, store = stack.enter_context(options.engine(worker)), None
        if worker is not None and options.metrics_port is not None:
            url = stack.enter_context(serving(Metrics(engine), options.metrics_address(worker)))
            log.info("Metrics at %s", url)
        if options.store:
            capacity, disk = (0, None) if worker is None else (options.store_capacity, options.disk())
            make = functools.partial(OptionalStore, quiet=quiet)
            store = cast(OptionalStore, start_store(engine, namespace, capacity, disk, make))
            stack.callback(store.close)
        yield Opened(engine, store)

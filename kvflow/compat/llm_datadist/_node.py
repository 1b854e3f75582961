"""The parts of an initialised LLMDataDist, wired to one engine."""

import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

from ... import blocking
from ...blocking.threaded import unwrap
from ...engine.lowlevel import LowLevel
from ...errors import ClosedError
from ._catalog import Catalog
from ._clusters import Clusters, engine_name
from ._collective import Comms
from ._options import Options
from ._remotes import Remotes

T = TypeVar("T")


class Node:
    """Its parts live on the engine's loop, so they need no lock. Callers reach them through `run`."""

    def __init__(self, cluster_id: int, options: Options) -> None:
        self.options = options
        self._threaded = blocking.Engine(engine_name(cluster_id), transports=options.transports).start()
        engine, self._runner = unwrap(self._threaded)
        self.lowlevel = LowLevel(engine)
        try:
            self.run(self._open(cluster_id))
        except BaseException:
            self._threaded.close()
            raise

    @property
    def running(self) -> bool:
        """False also in a forked child."""
        return self._runner.running

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self._runner.run(work)

    def close(self) -> None:
        try:
            with contextlib.suppress(ClosedError):
                self.run(self.comms.close())
        finally:  # Ctrl-C must not leave the caches open to peers.
            self._threaded.close()
        self.catalog.clear()

    async def _open(self, cluster_id: int) -> None:
        lowlevel, options = self.lowlevel, self.options
        self.catalog = Catalog(lowlevel, pulls_use_up_keys=not options.remote_access)
        self.clusters = Clusters(lowlevel)
        self.remotes = Remotes(lowlevel, self.clusters, options.transfer_timeout)
        self.comms = Comms(lowlevel, self.clusters, cluster_id, options.link_timeout)
        if options.listen:  # Last, so that no question arrives before its handler.
            await self.clusters.listen_at(options.listen)

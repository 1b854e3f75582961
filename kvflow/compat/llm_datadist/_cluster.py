"""The parts of an initialised LLMDataDist, wired to one engine."""

import contextlib

from ... import blocking
from ...blocking.threaded import unwrap
from ...engine.lowlevel import LowLevel
from ...errors import ClosedError
from ._collective import Communicators
from ._links import ClusterLinks, engine_name
from ._local_caches import LocalCaches
from ._options import Options
from ._remote_caches import RemoteCaches


class LocalCluster:
    """Its parts change only on the engine's loop, so they need no lock. `run` runs their coroutines there."""

    def __init__(self, cluster_id: int, options: Options) -> None:
        self.options = options
        self.engine = blocking.Engine(engine_name(cluster_id), transports=options.transports).start()
        inner, self.runner = unwrap(self.engine)
        self.lowlevel, self.run = LowLevel(inner), self.runner.run
        try:
            self.caches = LocalCaches(self.lowlevel, pulls_use_up_keys=not options.remote_access)
            self.links = ClusterLinks(self.lowlevel, self.runner)
            self.remotes = RemoteCaches(self.lowlevel, self.runner, options.transfer_timeout)
            self.comms = Communicators(self.lowlevel, self.links, cluster_id, options.link_timeout)
            if options.listen:  # Last, so that no query arrives before its handler.
                self.run(self.links.listen_at(options.listen))
        except BaseException:
            self.engine.close()
            raise

    def close(self) -> None:
        try:
            with contextlib.suppress(ClosedError):
                self.run(self.comms.close())
        finally:  # Ctrl-C must not leave the caches open to peers.
            self.engine.close()
        self.caches.clear()

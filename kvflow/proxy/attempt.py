"""One try at a hand-off."""

from collections.abc import Callable

from .request import CompletionRequest
from .routing import Worker
from .upstream import UpstreamRequest


class Attempt:
    """What one try holds. It lasts until the client has its answer, or the try has failed."""

    def __init__(self, request: CompletionRequest) -> None:
        self.request = request
        self.failed: set[object] = set()  # The workers that failed earlier tries.
        self.decoder: Worker | None = None  # The decode worker that was last connected to.
        self._cleanups: list[Callable[[], object]] = []

    async def open(self, worker: Worker) -> UpstreamRequest:
        """Connect to the decode worker, until this try ends."""
        upstream = await worker.open(self.request.weight)
        self.add_cleanup(upstream.close)
        self.decoder = worker
        return upstream

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        """`end` runs the cleanups in reverse order."""
        self._cleanups.append(cleanup)

    def end(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()

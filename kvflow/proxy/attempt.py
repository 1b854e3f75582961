"""One try at a hand-off."""

from collections.abc import Callable

from .job import Job
from .routing import Worker
from .upstream import Call


class Attempt:
    """What one try holds. It lasts until the client has its answer, or the try has failed."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.failed: set[object] = set()  # The workers that failed earlier tries.
        self.decoder: Worker | None = None  # The last one that was reached.
        self._endings: list[Callable[[], object]] = []

    async def open(self, worker: Worker) -> Call:
        """Reach the decode worker."""
        call = await worker.open(self.job.weight)
        self.at_end(call.close)
        self.decoder = worker
        return call

    def at_end(self, ending: Callable[[], object]) -> None:
        """Endings run last to first."""
        self._endings.append(ending)

    def end(self) -> None:
        while self._endings:
            self._endings.pop()()

"""Which worker gets a request: the least loaded, unless one that has seen its prefix is not far behind."""

import itertools
from collections import OrderedDict
from collections.abc import Collection

import xxhash

from .failures import RETRY_SOON, ProxyError
from .request import CompletionRequest
from .upstream import UpstreamServer
from .urls import Role, Url

_MIN_PREFIX_NBYTES = 256
_MAX_PREFIXES = 1 << 16
# A shared prefix keeps a request on its worker while that one's load is within factor * least + margin.
_AFFINITY_FACTOR, _AFFINITY_MARGIN = 1.25, 2.0


class Worker(UpstreamServer):
    def __init__(self, role: Role, url: Url, *, healthy: bool) -> None:
        super().__init__(url, f"{role} worker")
        self.role = role
        self.healthy = healthy
        self.draining = False
        self.last_picked = 0  # Breaks ties between equal loads, round robin.
        self.failed_checks = 0  # Never reset. When it changes, the worker may have restarted.
        self.errors = 0  # Recent ones. They fade with each health check.

    @property
    def effective_load(self) -> float:
        """A worker that fails fast is never busy, so its errors count as requests that are still running."""
        return self.load + self.errors


class WorkerSet:
    """The workers of one role, by name."""

    def __init__(self, role: Role) -> None:
        self.role = role
        self.workers: dict[str, Worker] = {}
        self._picks = itertools.count(1)
        self._affinity: OrderedDict[int, str] = OrderedDict()  # A prefix's hash to its last worker.

    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.healthy and not worker.draining]

    def require(self) -> list[Worker]:
        if ready := self.ready():
            return ready
        raise self.none_healthy()

    def none_healthy(self) -> ProxyError:
        message = f"no {self.role} worker is healthy"
        return ProxyError(503, "no_healthy_worker", message, headers=RETRY_SOON)

    def pick(self, request: CompletionRequest, failed: Collection[object] = ()) -> Worker:
        """Workers with consecutive failures come late, and those that have `failed` this request last."""
        ready = self.require()
        if len(ready) == 1:
            return ready[0]
        untried = [worker for worker in ready if worker not in failed] or ready
        eligible = [worker for worker in untried if not worker.consecutive_failures] or untried
        chosen = min(eligible, key=lambda worker: (worker.effective_load, worker.last_picked))
        prefixes, max_load = _prefixes(request), chosen.effective_load * _AFFINITY_FACTOR + _AFFINITY_MARGIN
        for prefix in reversed(prefixes):
            sticky = self.workers.get(self._affinity.get(prefix, ""))
            if sticky and sticky in eligible and sticky.effective_load <= max_load:
                chosen = sticky
                break
        self._remember(prefixes, chosen)
        chosen.last_picked = next(self._picks)
        return chosen

    def _remember(self, prefixes: list[int], worker: Worker) -> None:
        for prefix in prefixes:
            self._affinity[prefix] = worker.url.name
            self._affinity.move_to_end(prefix)
        while len(self._affinity) > _MAX_PREFIXES:
            self._affinity.popitem(last=False)


def _prefixes(request: CompletionRequest) -> list[int]:
    """Hashes of the prompt's JSON up to lengths that each grow by half, so a long prompt has few."""
    prompt, digest = request.prompt, xxhash.xxh3_64(memoryview(request.fields.get("model", b"")))
    prefixes, start, end = [], 0, _MIN_PREFIX_NBYTES
    while end <= len(prompt):
        digest.update(prompt[start:end])
        prefixes.append(digest.intdigest())
        start, end = end, end + end // 2
    return prefixes

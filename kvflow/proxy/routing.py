"""Which worker gets a request: the least loaded, unless one that has seen its prefix is not far behind."""

import itertools
from collections import OrderedDict
from collections.abc import Collection

import xxhash

from .failures import RETRY_SOON, ProxyError
from .job import Job
from .upstream import Server
from .urls import Role, Url

_MIN_PREFIX_NBYTES = 256
_MAX_PREFIXES = 1 << 16
# A shared prefix holds a request to its worker up to this load, given the least in the pool.
_AFFINITY_FACTOR, _AFFINITY_MARGIN = 1.25, 2.0


class Worker(Server):
    def __init__(self, role: Role, url: Url, *, healthy: bool) -> None:
        super().__init__(url, f"{role} worker")
        self.role = role
        self.healthy = healthy
        self.draining = False
        self.turn = 0
        self.failed_checks = 0  # In all, so that what was learned of an earlier run can be told apart.
        self.errors = 0  # Recent ones. They fade with each health check.

    @property
    def burden(self) -> float:
        """A worker that fails fast is never busy, so its errors count as calls that are still running."""
        return self.load + self.errors


class Pool:
    """The workers of one role, by name."""

    def __init__(self, role: Role) -> None:
        self.role = role
        self.workers: dict[str, Worker] = {}
        self._turns = itertools.count(1)
        self._homes: OrderedDict[int, str] = OrderedDict()

    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.healthy and not worker.draining]

    def require(self) -> list[Worker]:
        if ready := self.ready():
            return ready
        raise self.none_healthy()

    def none_healthy(self) -> ProxyError:
        message = f"no {self.role} worker is healthy"
        return ProxyError(503, "no_healthy_worker", message, headers=RETRY_SOON)

    def pick(self, job: Job, failed: Collection[object] = ()) -> Worker:
        """Those that have `failed` this request come last, after those that are under suspicion."""
        ready = self.require()
        if len(ready) == 1:
            return ready[0]
        untried = [worker for worker in ready if worker not in failed] or ready
        eligible = [worker for worker in untried if not worker.strikes] or untried
        chosen = min(eligible, key=lambda worker: (worker.burden, worker.turn))
        prefixes, bearable = _prefixes(job), chosen.burden * _AFFINITY_FACTOR + _AFFINITY_MARGIN
        for prefix in reversed(prefixes):
            home = self.workers.get(self._homes.get(prefix, ""))
            if home and home in eligible and home.burden <= bearable:
                chosen = home
                break
        self._remember(prefixes, chosen)
        chosen.turn = next(self._turns)
        return chosen

    def _remember(self, prefixes: list[int], worker: Worker) -> None:
        for prefix in prefixes:
            self._homes[prefix] = worker.url.name
            self._homes.move_to_end(prefix)
        while len(self._homes) > _MAX_PREFIXES:
            self._homes.popitem(last=False)


def _prefixes(job: Job) -> list[int]:
    """Hashes of the prompt's JSON up to lengths that each grow by half, so a long prompt has few."""
    prompt, digest = job.prompt, xxhash.xxh3_64(memoryview(job.fields.get("model", b"")))
    prefixes, start, end = [], 0, _MIN_PREFIX_NBYTES
    while end <= len(prompt):
        digest.update(prompt[start:end])
        prefixes.append(digest.intdigest())
        start, end = end, end + end // 2
    return prefixes

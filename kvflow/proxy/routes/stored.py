"""Finding the decode worker that has stored a response."""

import asyncio
import re

from ..._native import PREFIX_BLOCK_NBYTES, Prefixes
from ..answers import Answer
from ..context import Context
from ..exchange import id_in
from ..failures import Failure, ProxyError, WorkerError, no_worker
from ..fleet.workers import Worker
from ..request import Request

# It goes into a worker's URL, where it must not lead to another route.
RESPONSE_ID = r"[\w:-][\w.:-]{0,199}"

_ID = re.compile(RESPONSE_ID, re.A)


class StoredResponses:
    """What it remembers is only a hint, so another proxy finds a response too, as does a restarted one."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def remember(self, answer: Answer, worker: Worker) -> None:
        if response_id := id_in(answer.body):
            self._hint(response_id).remember(_shelf(worker))

    async def holder(self, response_id: object, request: Request) -> Worker:
        """Raises Failure. If no worker has it, that is a worker's own error."""
        if not (isinstance(response_id, str) and _ID.fullmatch(response_id)):
            raise ProxyError(404, "not_found", f"no worker has the response {response_id!r:.80}")
        # One that is draining still has its responses.
        workers = [
            each
            for each in self._context.fleet.workers.values()
            if each.role == "decode" and each.state.healthy
        ]
        hint = self._hint(response_id)
        for worker, nbytes in zip(workers, hint.match([_shelf(each) for each in workers]), strict=True):
            if nbytes:
                return worker
        results = await asyncio.gather(*(self._look(worker, response_id, request) for worker in workers))
        for worker, failure in zip(workers, results, strict=True):
            if not failure:
                hint.remember(_shelf(worker))
                return worker
        # A worker that could not be asked may be the one that has it.
        failures = sorted(
            filter(None, results), key=lambda failure: (failure.status >= 500, failure.status != 404)
        )
        raise failures[-1] if failures else no_worker("no decode worker is healthy")

    async def _look(self, worker: Worker, response_id: str, request: Request) -> Failure | None:
        try:
            timeout = self._context.settings.health_timeout
            await worker.ask("GET", f"/v1/responses/{response_id}", request.headers, timeout=timeout)
        except Failure as failure:
            failure.blamed = isinstance(failure, WorkerError)
            return failure
        return None

    def _hint(self, response_id: str) -> Prefixes:
        """An id is kept as a prompt of one block. No prompt has a NUL, which JSON escapes."""
        block = response_id.encode(errors="replace")[:200].ljust(PREFIX_BLOCK_NBYTES, b"\0")
        return Prefixes(self._context.team.shared.prefixes, [block])


def _shelf(worker: Worker) -> tuple[int, int, int]:
    """A cache whose clock stands still, so that it loses nothing."""
    return worker.state.cache_id, 0, 1

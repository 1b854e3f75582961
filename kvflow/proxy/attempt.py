"""Tries at one answer: the workers that each calls, and whether another try may help."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from .answers import Answer
from .calls import Call
from .context import Context
from .exchange import Exchange
from .failures import Failure, WorkerError, bad_request
from .fleet.fleet import Pool
from .fleet.routing import fittest, keeping_up, load_of, place
from .fleet.workers import Worker
from .request import Request
from .urls import Role

_MAX_RETRY_DELAY = 5.0


class Attempt:
    """What the present try holds. That lasts until the client has its answer, or the try has failed."""

    prefill: Call | None = None
    decode: Call | None = None  # Or the one call of a request that is not handed over.
    first_prefill: Call | None = None  # Of an earlier try. To a later one, its work looks cached.
    only: Worker | None = None  # The request needs something that no other worker has.

    def __init__(self, context: Context, exchange: Exchange, request: Request) -> None:
        self.context, self.exchange, self.request = context, exchange, request
        self.failed: set[object] = set()  # The workers that failed earlier tries.
        self._cleanups: list[Callable[[], object]] = []

    @property
    def pool(self) -> Pool:
        return Pool([self.only]) if self.only else self.context.fleet.pool(self.request.model)

    async def run(self, begin: Callable[["Attempt"], Awaitable[Answer]]) -> Answer:
        """Retry `begin` until a worker answers. The caller ends the last try. Raises Failure."""
        settings, observers = self.context.settings, self.context.observers
        retries, delay = settings.max_retries, settings.retry_delay
        while True:
            if self.prefill and self.prefill.succeeded:
                self.first_prefill = self.first_prefill or self.prefill
            self.prefill = self.decode = None
            try:
                return await begin(self)
            except Failure as failure:
                self.end()
                self.failed.add(failure.culprit)
                self.exchange.blame(failure)
                if self.exchange.aborted or not (retries and self._retry_may_help(failure)):
                    raise
                observers.retries.log("trying request %s again: %s", self.request.id, failure)
            observers.metric_set.count("proxy_retries")
            await asyncio.sleep(delay)
            retries, delay = retries - 1, min(2 * delay, _MAX_RETRY_DELAY)

    def call_prefill(self) -> Call:
        """Pick a worker that has the weights of the decode worker, or of one. The caller closes the call."""
        self.prefill = self._call(self._pairable("prefill", self.decode))
        self.prefill.prefills, self.prefill.paced = True, False
        return self.prefill

    def call_decode(self) -> Call:
        """Likewise, but the call ends with this try."""
        return self._call_for_answer(self._pairable("decode", self.prefill))

    async def ask_alone(self, role: Role) -> Answer:
        """Send the request as it is to one worker."""
        pool = self.pool
        if not pool.workers[role]:
            raise pool.lacking(role)
        self._check_rank(pool.workers[role])
        call = self._call_for_answer(pool.workers[role])
        await call.connect()
        call.ask(self.request, self.request.body())
        return await call.answer()

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        """`end` runs the cleanups in reverse order."""
        self._cleanups.append(cleanup)

    def end(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()

    def _pairable(self, role: Role, partner: Call | None) -> list[Worker]:
        pool = self.pool
        if partner:
            workers = pool.partners.get(partner.worker)
            if workers is None:  # It has left the pool since it was picked.
                workers = [each for each in pool.workers[role] if each.has_weights_of(partner.worker)]
        elif (workers := pool.paired[role]) and pool.mixed:  # This choice limits the next.
            fit = keeping_up(fittest(pool.paired["decode" if role == "prefill" else "prefill"], self.failed))
            workers = [each for each in workers if not fit.isdisjoint(pool.partners[each])]
        if not workers:
            raise pool.lacking(role) if partner else pool.unpaired()
        if self.request.rank is not None and not partner:
            self._check_rank(pool.partners)
        return workers

    def _check_rank(self, workers: Iterable[Worker]) -> None:
        if (rank := self.request.rank) is not None and not any(each.has_rank(rank) for each in workers):
            raise bad_request(f"no worker has the data-parallel rank {rank}")

    def _call_for_answer(self, workers: list[Worker]) -> Call:
        self.decode = self._call(workers)
        self._cleanups.append(self.decode.close)
        return self.decode

    def _call(self, workers: list[Worker]) -> Call:
        chosen = self.request.rank
        if len(workers) == 1 == len(workers[0].ranks):
            rank, load = workers[0].ranks[0], load_of(workers[0].role, self.request.nbytes)
        else:
            if chosen is not None:
                workers = [each for each in workers if each.has_rank(chosen)] or workers
            rank, load = place(self.request, fittest(workers, self.failed), self.context.team.shared.prefixes)
        honoured = chosen is not None and rank.worker.has_rank(chosen)
        return Call(self.exchange, rank, load, chosen if honoured else rank.number)

    def _retry_may_help(self, failure: Failure) -> bool:
        worker = failure.culprit
        if not isinstance(worker, Worker) or (failure.status < 500 and failure.status != 429):
            return False
        others = self.pool.workers[worker.role]
        if isinstance(failure, WorkerError) and failure.given_back:
            self.failed.add(self.prefill and self.prefill.worker)  # Decode may be unable to reach it.
        elif isinstance(failure, WorkerError) or failure.status == 504:  # That worker would fail again.
            return any(other not in self.failed for other in others)
        return bool(others)

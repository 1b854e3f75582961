"""Splits a batch among the nodes. A node that fails costs only its own keys."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from .._util.log import log
from .._util.tasks import together
from ..engine.lowlevel import Grant, LowLevel
from ..errors import (
    AccessDeniedError,
    ClosedError,
    DeadlineError,
    ExpiredError,
    InvalidArgumentError,
    KVFlowError,
    NotFoundError,
)
from ..metrics import cause_of
from .placement import Member, Ranking, ranking_of
from .session import NodeSession, PutResult
from .values import Values

T = TypeVar("T")
Request = Callable[[NodeSession], Awaitable[T]]

_LOST_NODE_BACKOFF = 1
# No other node would do better, so these are raised.
_CALLERS_ERRORS = (AccessDeniedError, ClosedError, InvalidArgumentError, NotFoundError)


class Client:
    def __init__(self, lowlevel: LowLevel) -> None:
        self.members: list[Member] = []
        self.messages = 0
        self.lowlevel = lowlevel
        # By node: until when it is left out, of calls with up to which timeout.
        self._backoffs: dict[str, tuple[float, float]] = {}

    def sizes(self, keys: list[bytes], touch: bool, timeout: float) -> Awaitable[list[int]]:
        """Each value's size, or -1."""
        return self._search(partial(NodeSession.has, keys=keys, touch=touch), keys, timeout)

    def get(self, keys: list[bytes], into: Values, grant: Grant, timeout: float) -> Awaitable[list[int]]:
        """As `sizes`, and load the values that `into` takes."""
        return self._search(partial(NodeSession.read, keys=keys, into=into, grant=grant), keys, timeout)

    async def put(
        self,
        keys: list[bytes],
        rows: Iterable[int],
        values: Values,
        grant: Grant,
        replicas: int,
        pin: float,
        timeout: float,
    ) -> dict[int, PutResult]:
        """Store those rows of the batch, which are in order and whose keys differ."""
        write = partial(NodeSession.write, keys=keys, values=values, grant=grant, pin=pin)
        ranking, ends = self._ranking(keys, timeout), time.monotonic() + timeout
        # For each row, the nodes that it went to, best first, with their answers.
        answers: dict[int, dict[int, PutResult]] = {row: {} for row in rows}
        sent: dict[int, list[int]] = {}
        while ranking and answers:
            lacking = {
                row: replicas - len(got) + [*got.values()].count("failed") for row, got in answers.items()
            }
            homes = {}
            for copy in range(min(max(lacking.values()), len(ranking.members))):
                for node, due in ranking.next_homes(row for row in lacking if lacking[row] > copy).items():
                    # A node is sent all of its rows each time, so that the batch never evicts its own keys.
                    homes[node] = sent[node] = sorted(sent.get(node, []) + due)
                    for row in due:
                        answers[row][node] = "failed"
            if not homes:
                break
            for node, results in (await self._send(write, ranking, homes, timeout, ends)).items():
                for row, result in zip(homes[node], results, strict=True):
                    if answers[row][node] == "failed":
                        answers[row][node] = result
        # Look-ups go to the best node that works, so its answer is the one that counts.
        return {row: next(filter("failed".__ne__, got.values()), "failed") for row, got in answers.items()}

    async def remove(self, keys: list[bytes], timeout: float) -> list[bool]:
        # Any node may have a copy: a replica, or a put that its first node failed.
        answers = await self.ask_all(self.members if keys else [], ["remove", keys], timeout)
        return list(map(any, zip([False] * len(keys), *answers.values(), strict=True)))

    async def ask_all(self, members: list[Member], query: list[Any], timeout: float) -> dict[Member, Any]:
        """The answers of those that gave one."""
        everywhere: dict[int, list[int]] = {node: [] for node in range(len(members))}
        ranking, ends = ranking_of(members, []), time.monotonic() + timeout
        answers = await self._send(lambda session: session.ask(*query), ranking, everywhere, timeout, ends)
        return {members[node]: answer for node, answer in answers.items()}

    async def _search(self, request: Request[list[int]], keys: list[bytes], timeout: float) -> list[int]:
        """Ask nodes until every key has a size, or no node is left that may have it."""
        ranking, ends = self._ranking(keys, timeout), time.monotonic() + timeout
        sizes = [-1] * len(keys)
        missing: Iterable[int] = range(len(keys))
        while ranking and missing and (places := ranking.next_places(missing)):
            for node, found in (await self._send(request, ranking, places, timeout, ends)).items():
                if len(found) == len(keys):
                    sizes = found
                else:
                    for row, nbytes in zip(places[node], found, strict=True):
                        sizes[row] = nbytes
            missing = [row for row in missing if sizes[row] < 0] if -1 in sizes else []
        return sizes

    async def _send(
        self, request: Request[T], ranking: Ranking, rows: dict[int, list[int]], timeout: float, ends: float
    ) -> dict[int, T]:
        """Make the request of each node in `rows`, side by side. Gives the results of those that worked."""
        results: dict[int, T] = {}

        async def send_to(node: int) -> None:
            only_node = len(ranking.members) == 1
            session = NodeSession(self.lowlevel, ranking.members[node], rows[node], ends, only_node)
            try:
                if session.left:
                    results[node] = await request(session)
            except _CALLERS_ERRORS:
                raise
            except KVFlowError as error:
                self.lowlevel.check()
                ranking.exclude(node)
                self._back_off(session, error, timeout)
            finally:
                session.close()
                self.messages += session.messages

        await (send_to(*rows) if len(rows) == 1 else together(partial(send_to, node) for node in rows))
        return results

    def _ranking(self, keys: list[bytes], timeout: float) -> Ranking | None:
        now = time.monotonic()
        self._backoffs = {name: backoff for name, backoff in self._backoffs.items() if backoff[0] > now}
        left_out = {name for name, (_, longest) in self._backoffs.items() if timeout <= longest}
        members = [member for member in self.members if member.name not in left_out]
        return ranking_of(members, keys) if members and keys else None

    def _back_off(self, session: NodeSession, error: KVFlowError, timeout: float) -> None:
        self.lowlevel.metric_set.count("store_visit_failures", cause_of(error))
        log.warning("store node at %s failed a call: %r", session.member.address, str(error))
        now = time.monotonic()
        if isinstance(error, DeadlineError):
            # A frozen node would cost every call its whole timeout. A longer timeout may still succeed.
            backoff = min((now - session.started) * 4, self.lowlevel.liveness)
            self._backoffs[session.member.name] = now + backoff, timeout
        elif not isinstance(error, ExpiredError):
            self._backoffs[session.member.name] = now + _LOST_NODE_BACKOFF, math.inf

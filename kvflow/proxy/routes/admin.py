"""The routes with which an operator changes the fleet, flushes its caches, and aborts requests."""

import asyncio
import contextlib
import re
from typing import Any

from ...errors import CapacityError, InvalidArgumentError
from ..attempt import Attempt
from ..context import Context
from ..encoding import encode
from ..exchange import Exchange
from ..failures import JSON, Failure, ProxyError, bad_request
from ..fleet.roster import Roster, new_cache_id
from ..fleet.workers import Worker
from ..http.bodies import read_body
from ..processes.team import LEADER
from ..request import Fields, parse_object, value_of, with_query
from ..urls import ROLES, Role, Url, check_role, parse_urls

_MAX_ADMIN_NBYTES = 64 << 10
# A worker that is told to abort a request ends it with what it has so far, which the client may want.
_ABORT_GRACE = 2.0
_REFUSED = re.compile(rb'"success": ?false')  # vLLM says so with a 200, while it has blocks in use.


class Admin:
    """Each route reads its request where that arrived. What changes the roster then runs in the leader."""

    def __init__(self, context: Context, roster: Roster, running: dict[Exchange, list[Attempt]]) -> None:
        self._context, self._roster, self._running = context, roster, running
        self._fleet, self._settings, self._team = context.fleet, context.settings, context.team
        self._team.procedures |= {"add": self._add, "remove": self._remove, "flush": self._flush}
        self._team.procedures |= {"mark_aborted": self._mark_aborted, "cut_off": self._cut_off}

    async def add(self, exchange: Exchange) -> None:
        await exchange.send_json(await self._team.call(LEADER, "add", *await self._instances(exchange)))

    async def remove(self, exchange: Exchange) -> None:
        await exchange.send_json(await self._team.call(LEADER, "remove", *await self._instances(exchange)))

    async def flush(self, exchange: Exchange) -> None:
        self._context.auth.check_admin(exchange.client)
        target = with_query(self._context.engine.flush, exchange.client)
        if not (failed := await self._team.call(LEADER, "flush", target)):
            return await exchange.send_json({"status": "ok"})
        causes = "; ".join(cause for _, cause in failed)
        error = ProxyError(500, "reset_failed", f"a prefix cache was not reset: {causes}")
        await exchange.send_json(
            exchange.protocol.error_object(error) | {"failed": [name for name, _ in failed]}, 500
        )

    async def abort(self, exchange: Exchange) -> None:
        """It takes SGLang's body and vLLM's, for either engine."""
        ids = _ids_to_abort(await self._fields(exchange), exchange.client.path)
        count = sum(await self._team.call_all("mark_aborted", ids))
        route = self._context.engine.abort
        bodies = [{"abort_all": True}] if ids is None else [{"rid": each} for each in ids]

        async def tell(worker: Worker) -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ABORT_GRACE):
                    for body in bodies:
                        await self._post(worker, route, encode(body))

        telling = map(tell, self._fleet.workers.values() if route else ())
        await asyncio.shield(
            asyncio.gather(self._team.call_all("cut_off", _ABORT_GRACE if route else 0), *telling)
        )
        await exchange.send_json({"status": "aborted", "aborted": count})

    async def _add(self, role: Role, urls: list[Url]) -> dict[str, Any]:
        try:
            self._roster.check_room(
                len({url.name for url in urls if (role, url.name) not in self._fleet.workers})
            )
        except CapacityError as error:
            raise bad_request(str(error)) from None
        for url in urls:
            self._roster.add(role, url, max_checks=self._settings.max_waiting_checks)
        workers = [self._fleet.workers[role, url.name] for url in urls if not url.many]
        await asyncio.gather(*(self._roster.check(each) for each in workers if not each.state.healthy))
        states = {url.name: "followed" for url in urls}  # A name for many is no worker itself.
        states |= {each.name: "added" if each.state.healthy else "waiting to be healthy" for each in workers}
        return await self._report(states)

    async def _remove(self, role: Role, urls: list[Url]) -> dict[str, Any]:
        states = {}
        for url in urls:
            worker = self._fleet.workers.get((role, url.name))
            known = self._roster.remove(role, url)
            states[url.name] = "draining" if worker and worker.load else "removed" if known else "not known"
        return await self._report(states)

    async def _report(self, states: dict[str, str]) -> dict[str, Any]:
        await self._roster.publish()
        current = {
            f"current_{role}_instances": [each.name for each in self._fleet.ready(role)] for role in ROLES
        }
        return {"message": "; ".join(f"{name}: {state}" for name, state in states.items()), **current}

    async def _flush(self, target: str) -> list[tuple[str, str]]:
        """Give the workers that failed, each with its cause."""
        workers = sorted(self._fleet.workers.values(), key=lambda worker: worker.role)
        results, failed = await asyncio.gather(*(self._post(worker, target) for worker in workers)), []
        for worker, result in zip(workers, results, strict=True):
            if isinstance(result, Failure):
                advice = f", and {self._context.engine.flush_advice}" if result.status == 404 else ""
                failed.append((worker.name, f"{result}{advice}"))
            elif _REFUSED.search(result):
                failed.append((worker.name, f"{worker} has blocks in use"))
            else:
                self._roster.update(worker, cache_id=new_cache_id())
        await self._roster.publish()
        return failed

    async def _mark_aborted(self, ids: set[str] | None) -> int:
        """From now on, these requests are not tried again."""
        found = [
            each for each, attempts in self._running.items() if ids is None or ids & _names(each, attempts)
        ]
        for exchange in found:
            exchange.aborted = True
        return len(found)

    async def _cut_off(self, grace: float) -> None:
        def tasks() -> list[asyncio.Task[None]]:
            return [exchange.task for exchange in self._running if exchange.aborted]

        if grace and tasks():
            await asyncio.wait(tasks(), timeout=grace)
        for exchange in list(self._running):
            if exchange.aborted:
                exchange.cut_off()

    async def _post(self, worker: Worker, target: str, body: bytes = b"") -> bytes | Failure:
        try:
            headers, timeout = self._settings.worker_authorization + JSON, self._settings.health_timeout
            return (await worker.ask("POST", target, headers, body, timeout=timeout)).body
        except Failure as failure:
            return failure

    async def _fields(self, exchange: Exchange) -> Fields:
        self._context.auth.check_admin(exchange.client)
        return parse_object(await read_body(exchange.client, _MAX_ADMIN_NBYTES))

    async def _instances(self, exchange: Exchange) -> tuple[Role, list[Url]]:
        fields = await self._fields(exchange)
        try:
            urls = parse_urls(value_of(fields, "instances"))
            return check_role(value_of(fields, "type")), urls
        except InvalidArgumentError as error:
            raise bad_request(f'send {{"type": ..., "instances": ...}}: {error}') from None


def _ids_to_abort(fields: Fields, route: str) -> set[str] | None:
    """None is all of them."""
    ids = set(value_of(fields, "request_ids", list[str] | None) or ())
    if rid := value_of(fields, "rid", str | None):
        ids.add(rid)
    # vLLM takes no ids for all. With any other field, that is more likely a slip.
    names_nothing = not ids and fields.keys() <= {"request_ids"}
    if value_of(fields, "abort_all", bool | None) or (route == "/abort_requests" and names_nothing):
        return None
    if not ids:
        raise bad_request('send {"rid": an id}, {"request_ids": a list} or {"abort_all": true}')
    return ids


def _names(exchange: Exchange, attempts: list[Attempt]) -> set[object]:
    """The ids that its client may know it by."""
    names: set[object] = {exchange.id, f"cmpl-{exchange.id}", f"chatcmpl-{exchange.id}", exchange.answers_id}
    for attempt in attempts:
        with contextlib.suppress(Failure):  # A batch has a list, and SGLang aborts its items one by one.
            names.add(value_of(attempt.request.fields, "rid", str | None))
    return names

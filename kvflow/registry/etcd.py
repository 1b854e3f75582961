"""A member's side of etcd: its keys share one lease, and each view is a listing followed by a watch."""

import asyncio
import base64
import contextlib
import math
import random
from dataclasses import dataclass
from typing import NoReturn

from .._util.tasks import Tasks
from ..errors import AccessDeniedError, KVFlowError, NotFoundError, PeerLostError
from .gateway import Gateway, Message, error_from, tls_context
from .renewer import Renewer
from .replies import Entry, Event
from .session import BEATS_PER_LEASE, Session
from .urls import EtcdUrl
from .view import CachedView

_MIN_TIMEOUT, _MAX_TIMEOUT = 1.0, 5.0
# A page of the largest entries stays below 4 MiB, which is all that the gateway of etcd 3.4.16 passes on.
_PAGE_ENTRIES = 200


@dataclass
class _Lease:
    """Outlives sessions, so that others notice nothing when this member changes endpoints."""

    seconds: float
    id: str | None = None


class EtcdDriver:
    def __init__(self, url: EtcdUrl, lease: float) -> None:
        self._url = url
        self._tls = tls_context(url) if url.tls else None
        self._lease = _Lease(lease)
        # Short enough to try another endpoint before the lease runs out.
        self._timeout = min(max(lease / 4, _MIN_TIMEOUT), _MAX_TIMEOUT)
        # A fleet's members spread over the endpoints.
        self._endpoints = random.sample(url.endpoints, len(url.endpoints))

    async def connect(self) -> Session:
        """To the first endpoint that answers."""
        errors = []
        for _ in range(len(self._endpoints)):
            # The one in use goes last, since the next session will begin because it has failed.
            self._endpoints.append(self._endpoints.pop(0))
            gateway = Gateway(self._url, self._endpoints[-1], self._tls, self._timeout)
            session = _EtcdSession(gateway, self._url.prefix, self._lease)
            try:
                await gateway.log_in()
                await session.renew()
                session.resumed = self._lease.id is not None
                return session
            except BaseException as error:
                await session.aclose()
                if not isinstance(error, KVFlowError):
                    raise
                errors.append(error)
        raise next((error for error in errors if type(error) is not PeerLostError), errors[-1])


@dataclass
class _Watch:
    task: asyncio.Task[None]
    revision: int = 0  # The view is at least this recent.


class _EtcdSession:
    resumed = False

    def __init__(self, gateway: Gateway, root: str, lease: _Lease) -> None:
        self._gateway, self._root, self._lease = gateway, root, lease
        self._watches: dict[str, _Watch] = {}
        self._tasks = Tasks("kvflow-registry")
        self._progress = asyncio.Event()
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()
        self._renewer: Renewer | None = None
        self._repeated = b""
        self._replacing_renewer = asyncio.Lock()

    async def aclose(self) -> None:
        if self._renewer:
            self._renewer.close()
        self._tasks.cancel()
        try:
            await self._tasks.wait()
        finally:
            await self._gateway.close()

    async def run(self) -> NoReturn:
        while True:
            try:
                async with asyncio.timeout(self._lease.seconds / BEATS_PER_LEASE):
                    failure = await self._failures.get()
            except TimeoutError:
                if not await self.renew():
                    raise PeerLostError("this member's lease ran out") from None
            else:
                raise failure

    async def renew(self) -> bool:
        """False if the lease has ended. With no lease it checks the endpoint, which an idle watch cannot."""
        if (lease := self._lease.id) is None:
            # An empty transaction needs no permission. etcd 3.6.0 to 3.6.11 give their status only to root.
            await self._gateway.call("kv/txn", {})
        elif (await self._gateway.call("lease/keepalive", {"ID": lease})).ttl <= 0:
            self._lease.id = None
            return False
        await self._renew_in_background()
        return True

    async def put(self, key: str, packed: bytes) -> None:
        if self._lease.id is None:
            granted = await self._gateway.call("lease/grant", {"TTL": math.ceil(self._lease.seconds)})
            self._lease.id = granted.lease
        await self._renew_in_background()
        request = {"key": self._encode(key), "value": _base64(packed), "lease": self._lease.id}
        try:
            reply = await self._gateway.call("kv/put", request)
        except NotFoundError:
            self._lease.id = None
            raise PeerLostError("this member's lease ran out") from None
        await self._until_seen(key, reply.header.revision)

    async def delete(self, key: str) -> None:
        if self._lease.id is not None:
            ours = {"key": self._encode(key), "target": "LEASE", "result": "EQUAL", "lease": self._lease.id}
            request = {"compare": [ours], "success": [{"request_delete_range": {"key": ours["key"]}}]}
            # Undoing a put that was denied is denied too.
            with contextlib.suppress(AccessDeniedError):
                if (reply := await self._gateway.call("kv/txn", request)).succeeded:
                    await self._until_seen(key, reply.header.revision)

    async def watch(self, view: CachedView) -> None:
        await self.unwatch(view.prefix)
        task = self._tasks.start(self._follow(view))
        task.add_done_callback(self._watch_ended)
        self._watches[view.prefix] = _Watch(task)
        await self._until_seen(view.prefix, 1)

    async def unwatch(self, prefix: str) -> None:
        if watch := self._watches.get(prefix):
            watch.task.cancel()
            await asyncio.wait([watch.task])
            del self._watches[prefix]

    async def leave(self) -> None:
        lease, self._lease.id = self._lease.id, None
        if lease is not None:
            with contextlib.suppress(NotFoundError):
                await self._gateway.call("lease/revoke", {"ID": lease})

    async def _renew_in_background(self) -> None:
        """Keep the lease while the loop cannot. Only the loop's own renewals learn what etcd answers."""
        async with self._replacing_renewer:
            if self._lease.id is None:
                return
            request = self._gateway.encode("lease/keepalive", {"ID": self._lease.id})
            old = self._renewer
            if not old or old.broken or request != self._repeated:
                self._renewer = await self._gateway.repeat(request, self._lease.seconds)
                self._repeated = request
                if old:
                    old.close()

    async def _until_seen(self, key: str, revision: int) -> None:
        watches = [watch for prefix, watch in self._watches.items() if key.startswith(prefix)]
        while any(watch.revision < revision for watch in watches):
            self._progress.clear()
            await self._progress.wait()

    def _watch_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._failures.put_nowait(task.exception() or PeerLostError("etcd ended a watch"))

    async def _follow(self, view: CachedView) -> None:
        start = (self._root + view.prefix).encode()
        # No byte of UTF-8 is 0xff, so the last one can always be raised.
        span = {"key": _base64(start), "range_end": _base64(start[:-1] + bytes([start[-1] + 1]))}
        while True:
            try:
                entries, revision = await self._list(span)
            except NotFoundError:
                continue  # The first page's revision was compacted before the last page came.
            view.load(entries)
            self._advance(view, revision)
            # `fragment` bounds the size of each reply, as paging does for the listing.
            request = {"create_request": span | {"start_revision": revision + 1, "fragment": True}}
            async with contextlib.aclosing(self._gateway.stream("watch", request)) as replies:
                async for reply in replies:
                    if reply.compact_revision:
                        break  # The changes since the listing are gone, and only a new one can tell.
                    if reply.canceled:
                        raise error_from(reply.cancel_reason)
                    self._take(view, reply.events)
                else:
                    return

    async def _list(self, span: Message) -> tuple[dict[str, bytes], int]:
        """All the entries as they were at one revision, and that revision."""
        request = span | {"limit": _PAGE_ENTRIES}
        page = await self._gateway.call("kv/range", request)
        entries, revision = dict(map(self._decode, page.kvs)), page.header.revision
        while page.more and page.kvs:
            rest = {"key": _base64(page.kvs[-1].key + b"\0"), "revision": revision}
            page = await self._gateway.call("kv/range", request | rest)
            entries.update(map(self._decode, page.kvs))
        return entries, revision

    def _take(self, view: CachedView, events: tuple[Event, ...]) -> None:
        changes: dict[str, bytes | None] = {}
        for event in events:
            key, packed = self._decode(event.kv)
            changes[key] = None if event.type == "DELETE" else packed
        if events:
            view.update(changes)
            self._advance(view, events[-1].kv.mod_revision)

    def _advance(self, view: CachedView, revision: int) -> None:
        self._watches[view.prefix].revision = revision
        self._progress.set()

    def _encode(self, key: str) -> str:
        return _base64((self._root + key).encode())

    def _decode(self, entry: Entry) -> tuple[str, bytes]:
        return entry.key.decode(errors="replace").removeprefix(self._root), entry.value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()

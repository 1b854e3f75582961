"""Links to other clusters, by their ids."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Awaitable, Iterable, Mapping

from ...control.address import Address, nominal_address, parse_address
from ...engine.engine import Engine
from ...engine.peer import Peer
from ...engine.queries import Query
from ...errors import DeadlineError, InvalidArgumentError, KVFlowError, PeerLostError
from .._failures import code_for, log
from ._status import LLMException, LLMStatusCode

_WANTED = "datadist.wanted"

Outcome = tuple[LLMStatusCode, list[LLMStatusCode]]

_GRACE = 3


def engine_name(cluster_id: int) -> str:
    return f"cluster {cluster_id}"


class Clusters:
    """Lives on the engine's loop. Its links are the engine's own, so both ends know of one."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._core = engine._running().core
        # The links that this end has asked for. The other end may have asked for the same link.
        self._wanted: weakref.WeakSet[Peer] = weakref.WeakSet()
        engine._running().queries.handlers[_WANTED] = self._is_wanted

    def linked(self, cluster_id: int) -> Peer | None:
        peer = self._engine.peers.get(engine_name(cluster_id))
        return peer if peer and self._is_open(peer) else None

    def peer(self, cluster_id: int) -> Peer:
        if peer := self.linked(cluster_id):
            return peer
        self._engine._running()
        raise PeerLostError(f"cluster {cluster_id} is not linked, or no longer")

    async def check(self, cluster_id: int) -> None:
        self.peer(cluster_id)

    async def link(self, cluster_id: int, address: Address, timeout: float) -> Peer:
        before = self._engine.peers.values()
        peer = await self._engine.link(address, timeout=timeout)
        if peer.name != engine_name(cluster_id):
            if peer not in before:
                await self._engine.unlink(peer, force=True)
            raise InvalidArgumentError(f"{peer.name!r} listens at {address}, not cluster {cluster_id}")
        return peer

    async def unlink(self, peer: Peer, timeout: float | None = None, *, force: bool = False) -> None:
        """Either end ends the link for both, so the other end's call finds nothing to do."""
        try:
            if force and self._engine._open_devices:
                # ACL wants the peer to close what it imported before that memory is unregistered, and
                # only an orderly end waits for that. The link is cut all the same if time runs out.
                with contextlib.suppress(DeadlineError):
                    await self._engine.unlink(peer, timeout=min(timeout or _GRACE, _GRACE))
            else:
                await self._engine.unlink(peer, force=force, timeout=timeout)
        except PeerLostError as error:
            log.info("the link had ended already: %s", error)

    async def link_all(self, clusters: Iterable[tuple[int, Address]], timeout: float) -> Outcome:
        async def want(cluster_id: int, address: Address) -> None:
            self._wanted.add(self.linked(cluster_id) or await self.link(cluster_id, address, timeout))

        async def link(cluster_id: int, address: Address) -> LLMStatusCode:
            if self.linked(cluster_id) in self._wanted:
                log.warning("link_clusters: cluster %d is linked already", cluster_id)
                return LLMStatusCode.LLM_ALREADY_LINK
            return await _code("link_clusters", want(cluster_id, address), LLMStatusCode.LLM_LINK_FAILED)

        return await _outcome(link(*cluster) for cluster in clusters)

    async def unlink_all(self, cluster_ids: Iterable[int], timeout: float, force: bool) -> Outcome:
        return await _outcome(
            _code("unlink_clusters", self._give_up(each, timeout, force), LLMStatusCode.LLM_UNLINK_FAILED)
            for each in cluster_ids
        )

    async def listen_at(self, address: Address | None) -> None:
        """Move the listener, or stop it. If the new address cannot be had, the old one stays."""
        if linked := [name for name, peer in self._engine.peers.items() if self._is_open(peer)]:
            raise LLMException(
                f"switch_role failed: unlink from {', '.join(linked)} first",
                status_code=LLMStatusCode.LLM_EXIST_LINK,
            )
        listener = self._engine._running().connections._listener
        before = listener and listener.bound
        await self._engine.stop_listening()
        try:
            if address:
                await self._listen(address)
        except KVFlowError:
            if before:
                await self._listen(before)
            raise

    async def _listen(self, address: Address) -> None:
        parts, shown = self._engine._running(), nominal_address(address)
        advertise = parse_address(shown) if shown else None
        await parts.connections.listen(address, parts.operations.timeout(None), advertise)

    async def _give_up(self, cluster_id: int, timeout: float, force: bool) -> None:
        if (peer := self._engine.peers.get(engine_name(cluster_id))) is None:
            return
        began = time.monotonic()
        if peer in self._wanted and not force:
            # Before asking, so that two ends that unlink at once cannot each leave it to the other.
            self._wanted.remove(peer)
            with contextlib.suppress(DeadlineError, PeerLostError):
                if await peer._ask("unlinking from", [_WANTED], timeout / 2):
                    return
        await self.unlink(peer, max(timeout - (time.monotonic() - began), timeout / 2), force=force)

    def _is_wanted(self, query: Query) -> None:
        query.answer(any(peer._owner.link == query.link for peer in self._wanted))

    def _is_open(self, peer: Peer) -> bool:
        return self._core.link_is_open(peer._owner.link)


async def _code(call: str, work: Awaitable[object], failure: LLMStatusCode) -> LLMStatusCode:
    codes: Mapping[type[KVFlowError], LLMStatusCode] = {KVFlowError: failure}
    try:
        await work
    except KVFlowError as error:
        return code_for(call, error, codes)
    return LLMStatusCode.LLM_SUCCESS


async def _outcome(calls: Iterable[Awaitable[LLMStatusCode]]) -> Outcome:
    codes = list(await asyncio.gather(*calls))
    return next(filter(None, codes), LLMStatusCode.LLM_SUCCESS), codes

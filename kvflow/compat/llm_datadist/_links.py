"""Links to other clusters, by their ids."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Awaitable, Iterable

from ...blocking.runner import Runner
from ...control.address import Address, nominal_address, parse_address
from ...engine.lowlevel import LowLevel
from ...engine.peer import Peer
from ...errors import DeadlineError, InvalidArgumentError, KVFlowError, PeerLostError
from .._endpoints import dialed
from .._failures import code_for, log
from ._status import LLMException, LLMStatusCode

_WANTED = "datadist.wanted"

Outcome = tuple[LLMStatusCode, list[LLMStatusCode]]
_Attempt = Awaitable[LLMStatusCode | None]  # None is success.


def engine_name(cluster_id: int) -> str:
    return f"cluster {cluster_id}"


class ClusterLinks:
    """These are the engine's own links, so both ends see each. All but `peer` runs on the engine's loop."""

    def __init__(self, lowlevel: LowLevel, runner: Runner) -> None:
        self._lowlevel = lowlevel
        self._runner = runner
        self._engine = lowlevel.engine
        # The links that this end has asked for. The other end may have asked for the same link.
        self._wanted: weakref.WeakSet[Peer] = weakref.WeakSet()
        lowlevel.serve(_WANTED, lambda query: query.answer(query.peer in self._wanted))

    def linked(self, cluster_id: int) -> Peer | None:
        peer = self._engine.peers.get(engine_name(cluster_id))
        return peer if peer and self._lowlevel.is_open(peer) else None

    def peer(self, cluster_id: int) -> Peer:
        """For a caller's thread."""
        # A dialler's call can return while our loop is still recording the link, so only the loop says no.
        return self.linked(cluster_id) or self._runner.run(self._peer(cluster_id))

    async def _peer(self, cluster_id: int) -> Peer:
        if peer := self.linked(cluster_id):
            return peer
        self._lowlevel.check()
        raise PeerLostError(f"cluster {cluster_id} is not linked, or no longer")

    async def link(self, cluster_id: int, address: Address, timeout: float) -> Peer:
        before = self._engine.peers.values()
        peer = await self._engine.link(await dialed(self._lowlevel, address), timeout=timeout)
        if peer.name != engine_name(cluster_id):
            if peer not in before:
                await self._engine.unlink(peer, force=True)
            raise InvalidArgumentError(f"{peer.name!r} listens at {address}, not cluster {cluster_id}")
        return peer

    async def unlink(self, peer: Peer, timeout: float | None = None, *, force: bool = False) -> None:
        """Either end ends the link for both, so the other end's call finds nothing to do."""
        try:
            await self._engine.unlink(peer, force=force, timeout=timeout)
        except PeerLostError as error:
            log.info("the link had ended already: %s", error)

    async def link_all(self, clusters: Iterable[tuple[int, Address]], timeout: float) -> Outcome:
        calls = (self._acquire(*cluster, timeout) for cluster in clusters)
        return await _outcome("link_clusters", calls, LLMStatusCode.LLM_LINK_FAILED)

    async def unlink_all(self, cluster_ids: Iterable[int], timeout: float, force: bool) -> Outcome:
        calls = (self._release(each, timeout, force) for each in cluster_ids)
        return await _outcome("unlink_clusters", calls, LLMStatusCode.LLM_UNLINK_FAILED)

    async def listen_at(self, address: Address | None) -> None:
        """Move the listener, or stop it. If the new address cannot be had, the old one stays."""
        if linked := [name for name, peer in self._engine.peers.items() if self._lowlevel.is_open(peer)]:
            raise LLMException(
                f"switch_role failed: unlink from {', '.join(linked)} first",
                status_code=LLMStatusCode.LLM_EXIST_LINK,
            )
        before = self._lowlevel.bound_address
        await self._engine.stop_listening()
        try:
            if address:
                await self._listen(address)
        except KVFlowError:
            if before:
                await self._listen(before)
            raise

    async def _listen(self, address: Address) -> None:
        shown = nominal_address(address)
        await self._lowlevel.listen(address, parse_address(shown) if shown else None)

    async def _acquire(self, cluster_id: int, address: Address, timeout: float) -> LLMStatusCode:
        if (peer := self.linked(cluster_id)) in self._wanted:
            log.warning("link_clusters: cluster %d is linked already", cluster_id)
            return LLMStatusCode.LLM_ALREADY_LINK
        self._wanted.add(peer or await self.link(cluster_id, address, timeout))
        return LLMStatusCode.LLM_SUCCESS

    async def _release(self, cluster_id: int, timeout: float, force: bool) -> None:
        if (peer := self._engine.peers.get(engine_name(cluster_id))) is None:
            return
        began = time.monotonic()
        if peer in self._wanted and not force:
            # Before asking, so that two ends that unlink at once cannot each leave it to the other.
            self._wanted.remove(peer)
            with contextlib.suppress(DeadlineError, PeerLostError):
                if await self._lowlevel.ask(peer, "unlinking from", [_WANTED], timeout / 2):
                    return
        await self.unlink(peer, max(timeout - (time.monotonic() - began), timeout / 2), force=force)


async def _outcome(name: str, calls: Iterable[_Attempt], failure: LLMStatusCode) -> Outcome:
    async def code_of(call: _Attempt) -> LLMStatusCode:
        try:
            return await call or LLMStatusCode.LLM_SUCCESS
        except KVFlowError as error:
            return code_for(name, error, {KVFlowError: failure})

    codes = list(await asyncio.gather(*map(code_of, calls)))
    return next(filter(None, codes), LLMStatusCode.LLM_SUCCESS), codes

"""The collective `link`: each member dials those of lower rank, and waits for those of higher."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from ..._util.tasks import Tasks
from ..._util.threads import in_thread
from ..._util.time import deadline
from ...control.address import Address
from ...control.listener import Listener
from ...engine.lowlevel import LowLevel, Query
from ...engine.peer import Peer
from ...errors import InvalidArgumentError, KVFlowError, PeerLostError
from .._endpoints import confined
from .._failures import log
from ._links import ClusterLinks
from ._rank_table import rank_addresses

_JOIN = "datadist.join"


class RegisterMemStatus(Enum):
    OK = 0
    PREPARING = 1
    FAILED = 2


@dataclass(frozen=True)
class _Communicator:
    others: set[int]
    joined: dict[int, Peer]
    joining: asyncio.Task[RegisterMemStatus]


class Communicators:
    """Lives on the engine's loop."""

    def __init__(self, lowlevel: LowLevel, links: ClusterLinks, cluster_id: int, timeout: float) -> None:
        self._lowlevel = lowlevel
        self._links = links
        self._cluster_id = cluster_id
        self._timeout = timeout
        self._ids = itertools.count(1)
        self._comms: dict[int, _Communicator] = {}
        self._listeners: dict[Address, Listener] = {}
        self._arrivals: defaultdict[int, asyncio.Queue[Query]] = defaultdict(asyncio.Queue)
        self._tasks = Tasks("kvflow-datadist-link")
        lowlevel.serve(_JOIN, lambda query, cluster: self._arrivals[cluster].put_nowait(query))

    async def link(self, name: str, ranks: Mapping[int, int], rank_table: str) -> int:
        addresses = rank_addresses(rank_table)
        if missing := set(ranks.values()) - set(addresses):
            raise InvalidArgumentError(f"the rank table has no rank {min(missing)}")
        own = ranks[self._cluster_id]
        lower = {cluster: addresses[rank] for cluster, rank in ranks.items() if rank < own}
        higher = [cluster for cluster, rank in ranks.items() if rank > own]
        if higher:
            await self._listen(await in_thread("kvflow-resolve", lambda: confined(addresses[own])))
        comm_id, joined = next(self._ids), dict[int, Peer]()
        joining = self._tasks.start(self._join(name, lower, higher, joined))
        self._comms[comm_id] = _Communicator({*lower, *higher}, joined, joining)
        return comm_id

    async def status(self, comm_id: int) -> RegisterMemStatus:
        joining = self._comm(comm_id).joining
        return joining.result() if joining.done() else RegisterMemStatus.PREPARING

    async def unlink(self, comm_id: int) -> None:
        comm = self._comm(comm_id)
        del self._comms[comm_id]
        comm.joining.cancel()
        await asyncio.wait([comm.joining])
        for cluster in comm.others.difference(*(other.others for other in self._comms.values())):
            # Prefer the link that this call used: the member may have made a new one for its next call.
            if peer := comm.joined.get(cluster) or self._links.linked(cluster):
                await self._links.unlink(peer)

    async def close(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()
        self._comms.clear()
        self._tasks.cancel()

    def _comm(self, comm_id: int) -> _Communicator:
        if comm_id not in self._comms:
            raise PeerLostError(f"there is no link with the id {comm_id}")
        return self._comms[comm_id]

    async def _listen(self, address: Address) -> None:
        """A second listener, since the engine's own belongs to `listen_ip_info` and `switch_role`."""
        if address not in self._listeners and str(address) != self._lowlevel.engine.address:
            self._listeners[address] = await self._lowlevel.listen_also(address)

    async def _join(
        self, name: str, lower: Mapping[int, Address], higher: list[int], joined: dict[int, Peer]
    ) -> RegisterMemStatus:
        try:
            for cluster, address in lower.items():
                peer = self._links.linked(cluster)
                peer = joined[cluster] = peer or await self._links.link(cluster, address, self._timeout)
                await self._lowlevel.ask(peer, "joining", [_JOIN, self._cluster_id], self._timeout)
            for cluster in higher:
                joined[cluster] = await self._admit(cluster)
        except KVFlowError as error:
            log.warning("link %r failed: %s", name, error)
            return RegisterMemStatus.FAILED
        return RegisterMemStatus.OK

    async def _admit(self, cluster_id: int) -> Peer:
        async with deadline(self._timeout, lambda: f"waiting for cluster {cluster_id} to call link"):
            query = await self._arrivals[cluster_id].get()
            while not self._lowlevel.is_open(query.peer):  # That attempt was given up.
                query = await self._arrivals[cluster_id].get()
        query.answer(None)
        return query.peer

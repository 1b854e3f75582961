"""Links to a running engine. It touches none of that engine's memory or messages."""

import time
from statistics import median

import kvflow
from kvflow._native import DEFAULT_TRANSPORTS, Call, ReleaseReason, encode_waive
from kvflow._util.log import safe_line
from kvflow._util.time import deadline
from kvflow.control.address import Address
from kvflow.control.connection import Connection
from kvflow.control.trust import encryption_of
from kvflow.engine.handoff.tickets import quoted_key
from kvflow.engine.negotiation import Hello
from kvflow.engine.settings import PRIVATE_TRANSPORTS

from .finding import Finding

_MAX_ROUNDS, _MAX_SECONDS = 200, 0.5
_WHY_UNUSED = {
    "local": "the two are not on one host, as one user, with a pid or a network namespace in common",
    "rdma": "both have it, but it found no path; check that ports are up, and the subnets, GIDs and MTUs",
}


async def examine(address: Address, timeout: float) -> Finding:
    try:
        async with kvflow.Engine(timeout=timeout) as engine:
            theirs, greeted = await _greet(engine, address, timeout)
            peer = await engine.link(address)
            seconds, ours = await _round_trip(peer, timeout), engine._running().links.negotiator.hello
            await engine.unlink(peer, force=True)
    except kvflow.KVFlowError as error:
        raise type(error)(safe_line(f"no link to {address}: {error}")) from None
    better = DEFAULT_TRANSPORTS[: DEFAULT_TRANSPORTS.index(peer.transport)]
    how = f"over {peer.transport}, {_secrecy(peer, bool(greeted.tls))}"
    text = f"{peer.name!r} at {address}, {how}; round trip {seconds * 1e6:,.0f} us"
    notes = [f"not {name}: {_why_not(name, ours, theirs)}" for name in better]
    if greeted.tls and not greeted.far_end_wants_tls:
        notes.append(
            "only this end asked for encryption; that engine's links with others that do not are plain"
        )
    if "hixl" in theirs["transports"]:
        notes.append("it also offers hixl, which is not tried on a running engine; `kvflow qualify` tries it")
    return Finding("link", "ok", text, notes)


def _secrecy(peer: kvflow.Peer, tls: bool) -> str:
    if peer.encrypted:
        return "encrypted"
    if peer.transport == "local":
        return "within this host"
    return "with encrypted messages and plain payloads" if tls else "not encrypted"


async def _greet(engine: kvflow.Engine, address: Address, timeout: float) -> tuple[Hello, Connection]:
    """One try, where `link` would wait for a listener to come up. The connection comes back closed."""
    doing = "connecting (a firewall may drop the packets)"
    async with deadline(timeout, lambda: doing):
        connection = await Connection.dial(address)
        doing = "something listens there, but it is no kvflow engine, or its event loop is blocked"
        with connection:
            try:
                return await engine._running().connections.introduce(connection), connection
            except kvflow.ProtocolError:
                raise
            except kvflow.PeerLostError as error:
                raise kvflow.PeerLostError(f"{error}; what listens there may be no kvflow engine") from None


async def _round_trip(peer: kvflow.Peer, timeout: float) -> float:
    # Declining a ticket that was never issued changes nothing, and the peer's event loop plays no part.
    request = encode_waive(quoted_key(None).encode(), (0, 1), ReleaseReason.DECLINED)
    rounds: list[float] = []
    while len(rounds) < _MAX_ROUNDS and sum(rounds) < _MAX_SECONDS:
        began = time.perf_counter()
        await peer._call("timing", Call.WAIVE, request, timeout)
        rounds.append(time.perf_counter() - began)
    return median(rounds)


def _why_not(transport: str, ours: Hello, theirs: Hello) -> str:
    if transport not in PRIVATE_TRANSPORTS and encryption_of(None) == "always":
        return 'encrypt is "always" here, which leaves it out'
    if transport not in ours["transports"]:
        return "it does not work here"
    if transport not in theirs["transports"]:
        return "that engine lacks it, or its transports= or encrypt= leaves it out"
    return _WHY_UNUSED.get(transport, "both have it, but it does not work between them")

"""The load of plain pulls, pushes, reads and writes.

These hold nothing at the far end, so the owner registers its memory for one borrower, and reuses the blocks
only once it has unregistered. Sometimes it does so in the middle.
"""

import asyncio
import time

from .calls import LIVENESS

OUTWARD, INWARD = ["pull", "read"], ["push", "write"]
_ON_CACHES = ["pull", "push"]
_MAX_REPEATS = {"small": 80, "medium": 12, "large": 2}
# A push that ends in less than this has not outwaited a silent peer, so it has seen the peer stop.
_WITHIN_GRACE = 0.5


async def lend(member, peer, pool, count, way=None):
    engine, calls, label = member.engine, member.calls, member.new_label()
    way = way or member.rng.choice(OUTWARD + INWARD)
    with pool.take(count, f"registration for a {way}") as blocks:
        if way in OUTWARD:
            pool.fill(blocks, label)
        register, memory = (
            (engine.register_cache, pool.layers) if way in _ON_CACHES else (engine.register_region, pool.flat)
        )
        handle = register(str(label), memory, access="r" if way in OUTWARD else "rw")
        member.loans[label] = returned = asyncio.get_running_loop().create_future()
        member.ask(peer, borrow, pool.size, count, label, way, blocks)
        started = time.monotonic()
        await asyncio.wait([returned], timeout=calls.moment(f"lend {way}", pool.size) or calls.timeout)
        del member.loans[label]
        landed, aborted = returned.result() if returned.done() else ([], [])
        if returned.done():
            calls.took(f"lend {way}", pool.size, time.monotonic() - started)
        for piece, own, retried in landed:
            member.received(way, peer.name, pool, piece, own)
            member.tally["abort", "retried"] += retried
        # It may wait for a frozen importer of device memory.
        with member.watch.bound("unregister", LIVENESS * member.path.pace + 3):
            await engine.unregister(handle)
        # Whatever an aborted push still had to write has landed by now.
        for piece, own, _ in landed:
            pool.check(piece, own, way)
        for piece, canary in aborted:
            pool.check_lacks(piece, canary, way)
            member.tally["abort", "abandoned"] += 1


async def borrow(member, peer, pool, count, label, way, theirs):
    look_up = peer.cache if way in _ON_CACHES else peer.region
    given = [], []
    try:
        if remote := await member.calls.make("look-up", None, look_up, str(label)):
            if way in OUTWARD:
                await _take(member, peer, pool, label, way, remote, theirs)
            else:
                given = await _give(member, peer, pool, way, remote, theirs)
    finally:
        member.ask(peer, give_back, pool.size, count, label, given)


async def give_back(member, peer, pool, count, label, given):
    if label in member.loans:
        member.loans[label].set_result(given)


async def _take(member, peer, pool, label, way, remote, theirs):
    """Calls that follow each other closely, as those that take the fast paths do."""
    failures = 0
    for _ in range(member.rng.randint(1, _MAX_REPEATS[pool.size])):
        with pool.take(len(theirs), way) as ours:
            failures = 0 if await _move(member, peer, pool, way, remote, ours, theirs) else failures + 1
            if not failures:
                member.received(way, peer.name, pool, ours, label)
        if failures == 2:
            return


async def _give(member, peer, pool, way, remote, theirs):
    """Gives the pieces that landed, and those that must not hold what their source held next.

    A piece that fails is often tried again at once, with other bytes.
    """
    landed, aborted = [], []
    step = member.rng.choice([1, len(theirs)]) if pool.size == "small" else len(theirs)
    for start in range(0, len(theirs), step):
        piece, started = theirs[start : start + step], time.monotonic()
        for retried in range(member.rng.randint(1, 2)):
            with pool.take(len(piece), way) as ours:
                pool.fill(ours, label := member.new_label())
                if await _move(member, peer, pool, way, remote, ours, piece):
                    landed.append([piece, label, retried])
                    break
        else:
            if time.monotonic() - started < _WITHIN_GRACE:
                aborted.append([piece, pool.canary])
    return landed, aborted


def _move(member, peer, pool, way, remote, ours, theirs):
    own = pool.cache if way in _ON_CACHES else pool.region
    handles, blocks = ((remote, own), (theirs, ours)) if way in OUTWARD else ((own, remote), (ours, theirs))
    if way in _ON_CACHES:
        call, places = getattr(member.engine, f"{way}_blocks"), blocks
    else:
        call, places = getattr(member.engine, way), [pool.spans(*blocks)]
    return member.calls.transfer(way, pool.size, peer, call, *handles, *places)

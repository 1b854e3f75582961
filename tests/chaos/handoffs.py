"""The load of offers and reservations. The issuer begins, and asks its peer for the other half."""

import asyncio

from .blocks import LAYERS
from .findings import Finding


async def offer(member, peer, pool, count):
    with pool.take(count, "offer") as blocks:
        pool.fill(blocks, label := member.new_label())
        await _lease(member, peer, pool, blocks, label, "offer", fetch)


async def reserve(member, peer, pool, count):
    with pool.take(count, "reservation") as blocks:
        label = member.new_label()
        if await _lease(member, peer, pool, blocks, label, "reserve", deliver) == "done":
            member.received("deliver", peer.name, pool, blocks, label)


async def _lease(member, peer, pool, blocks, label, what, counterpart):
    calls = member.calls
    ttl = calls.moment(what, pool.size) or calls.timeout * 0.9
    lease = getattr(member.engine, what)(pool.cache.select(blocks), ttl=ttl)

    async def wait(timeout):
        if timeout >= ttl:
            return await lease  # Only its expiry bounds this.
        return await lease.wait(timeout=timeout)

    member.ask(peer, counterpart, pool.size, len(blocks), label, lease.ticket)
    await calls.make(what, pool.size, wait)
    if lease.outcome is None:
        raise Finding(f"leak: the wait for {lease} has ended, and it has not")
    member.tally[what, lease.outcome] += 1
    return lease.outcome


async def fetch(member, peer, pool, count, label, ticket):
    if await _declined(member, ticket):
        return
    with pool.take(count, "fetch") as blocks:
        into = pool.cache.select(blocks)
        if await member.calls.transfer("fetch", pool.size, peer, member.engine.fetch, ticket, into):
            member.received("fetch", peer.name, pool, blocks, label)


async def deliver(member, peer, pool, count, label, ticket):
    def layers(keys):
        selection = pool.cache.select(blocks, layers=keys)
        return member.calls.transfer("deliver", pool.size, peer, member.engine.deliver, selection, ticket)

    if await _declined(member, ticket):
        return
    with pool.take(count, "deliver") as blocks:
        pool.fill(blocks, label)
        if member.rng.random() < 0.2:
            await asyncio.gather(*(layers([layer]) for layer in range(LAYERS)))
        else:
            await layers(None)


async def _declined(member, ticket):
    if declining := next(member.tickets) % 25 == 1:
        await member.calls.make("decline", None, member.engine.decline, ticket)
    return declining

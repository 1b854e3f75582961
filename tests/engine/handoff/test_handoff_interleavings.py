"""Random interleavings of everything that can happen to offers, checked against a model of their readers."""

import asyncio
import contextlib
import random
from dataclasses import dataclass, field

from support import FAR, LARGE, WAIT_TIMEOUT, every_path, outcome

import kvflow

BLOCKS = 8


@dataclass
class Request:
    """One offer of one block, which is stamped with the request's number for as long as it is held."""

    number: int
    ticket: str
    readers: int
    offer: kvflow.Offer | None = None
    holder: asyncio.Task | None = None
    fetches: list = field(default_factory=list)
    fetched: set = field(default_factory=set)
    done_to_it: set = field(default_factory=set)


class Machine:
    def __init__(self, draw, prefill, decode):
        self.draw, self.prefill, self.decode = draw, prefill, decode
        self.free = set(range(BLOCKS))
        self.idle_destinations = set(range(4 * BLOCKS))
        self.requests, self.tasks = [], []

    def step(self):
        if len(self.requests) < 2 or self.draw.random() < 0.15:
            number = len(self.requests)
            ticket = kvflow.ticket(self.prefill.engine.endpoint, str(number))
            self.requests.append(Request(number, ticket, self.draw.randint(1, 3)))
            if number >= 3 and not self.requests[-4].offer:
                self.forget(self.requests[-4])
            elif number >= 3:
                self.decline(self.requests[-4], (0, 1))
        request = self.draw.choice(self.requests[-3:])
        rules = ["offer", "fetch", "decline", "renew", "revoke", "expire", "abort", "cancel"]
        [rule] = self.draw.choices(rules, [6, 10, 3, 1, 0.4, 0.4, 0.4, 2])
        getattr(self, rule)(request, (self.draw.randrange(request.readers), request.readers))

    def offer(self, request, _):
        if self.free and not request.offer:
            block = self.free.pop()
            stamp(self.prefill, block, request.number)
            request.offer = self.prefill.engine.offer(
                self.prefill.cache.select([block]), key=str(request.number)
            )
            request.holder = asyncio.ensure_future(request.offer)
            self.spawn(self.reuse(request, block))

    async def reuse(self, request, block):
        await outcome(request.offer)
        stamp(self.prefill, block, -1)
        self.free.add(block)

    def fetch(self, request, reader):
        request.done_to_it.add("fetch")
        request.fetches.append(self.spawn(self.check_fetch(request, reader)))

    async def check_fetch(self, request, reader):
        if not self.idle_destinations:
            return
        block = self.idle_destinations.pop()
        assert stamps(self.decode, block) == {-2}, "a write landed after its call had ended"
        try:
            await self.decode.engine.fetch(request.ticket, self.decode.cache.select([block]), reader=reader)
            assert stamps(self.decode, block) == {request.number}
            assert reader not in request.fetched
            request.fetched.add(reader)
        except kvflow.ExpiredError:
            pass
        finally:
            stamp(self.decode, block, -2)
            self.idle_destinations.add(block)

    def decline(self, request, reader):
        request.done_to_it.add("decline")
        self.spawn(self.decode.engine.decline(request.ticket, reader=reader))

    def renew(self, request, _):
        async def renew():
            with contextlib.suppress(kvflow.ExpiredError):
                await self.decode.engine.renew(request.ticket, 0.001)

        self.spawn(renew())

    def revoke(self, request, _):
        if request.offer:
            request.done_to_it.add("revoke")
            self.spawn(request.offer.revoke())

    def expire(self, request, _):
        if request.offer:
            request.done_to_it.add("expire")
            with contextlib.suppress(kvflow.ExpiredError):
                request.offer.renew(self.draw.uniform(1e-5, 1e-3))

    def abort(self, request, _):
        if request.holder:
            request.done_to_it.add("revoke")
            request.holder.cancel()

    def cancel(self, request, _):
        if request.fetches:
            request.done_to_it.add("cancel")
            self.draw.choice(request.fetches).cancel()

    def forget(self, request):
        for fetching in request.fetches:
            fetching.cancel()

    def spawn(self, work):
        self.tasks.append(asyncio.ensure_future(work))
        return self.tasks[-1]

    async def wind_down(self):
        for request in self.requests:
            if not request.offer:
                self.forget(request)
            request.done_to_it.add("decline")
            await self.decode.engine.decline(request.ticket)
        async with asyncio.timeout(WAIT_TIMEOUT):
            results = await asyncio.gather(*self.tasks, return_exceptions=True)
        assert [result for result in results if isinstance(result, Exception)] == []


def stamp(side, block, number):
    for layer in side.pool.arrays:
        layer[block].view("int64")[:] = number
        side.pool.memory.upload(layer[block])


def stamps(side, block):
    words = [side.pool.memory.download(layer[block]).view("int64") for layer in side.pool.arrays]
    return {int(extreme) for each in words for extreme in (each.min(), each.max())}


@every_path
async def test_an_offer_ends_once_for_a_reason_and_no_reader_gets_reused_blocks(lab, transport, memory):
    prefill, decode = await lab.near("prefill"), await lab.near("decode", seed=FAR)
    prefill.add_cache(blocks=BLOCKS, block_nbytes=4 * LARGE)
    decode.add_cache(blocks=4 * BLOCKS, block_nbytes=4 * LARGE)
    for block in decode.pool.blocks:
        stamp(decode, block, -2)
    machine, seen = Machine(random.Random(f"{transport} {memory}"), prefill, decode), {}
    for _ in range(2500):
        machine.step()
        await asyncio.sleep(machine.draw.choice([0, 0, 0, 0.0005]))
        for request in machine.requests[-10:]:
            if request.offer and (request.offer.outcome or request.number in seen):
                assert seen.setdefault(request.number, request.offer.outcome) == request.offer.outcome
    await machine.wind_down()

    needs = {
        "done": "fetch",
        "declined": "decline",
        "expired": "expire",
        "revoked": "revoke",
        "failed": "cancel",
    }
    offered = [request for request in machine.requests if request.offer]
    for request in offered:
        assert needs[request.offer.outcome] in request.done_to_it
        assert not (request.offer.outcome == "declined" and request.fetched)
        assert not (
            request.offer.outcome == "done" and not request.fetched and "cancel" not in request.done_to_it
        )
    assert {request.offer.outcome for request in offered} == set(needs)
    assert len(machine.free) == BLOCKS
    assert (prefill.engine.stats()["offers"], prefill.engine.stats()["grants"]) == (0, 1)
    assert all(stamps(decode, block) == {-2} for block in decode.pool.blocks)

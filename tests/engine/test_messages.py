"""Messages and notifications."""

import asyncio

import pytest
from support import FAR, NEAR, any_transport, both_sizes, both_ways, every_path, moved, outcome, started

import kvflow


async def take(side, count=1):
    return [(await side.engine.receive())[1] for _ in range(count)]


async def test_values_arrive_unchanged_with_their_sender(pair):
    values = [None, True, -(2**63), 1.5, "größe", b"\x00\xff", [1, [2]], {"a": {7: None}}, b"x" * 1_000_000]

    async def echo(side):
        for _ in values:
            await side.engine.send(*await side.engine.receive())

    echoing = pair.far.run(echo)
    for value in values:
        await pair.engine.send(pair.peer, value)
        assert await pair.engine.receive() == (pair.peer, value)
    await echoing


async def test_messages_keep_their_order(pair):
    values = [[number, b"x" * (100_000 if number % 100 == 0 else 1)] for number in range(1000)]
    await asyncio.gather(*(pair.engine.send(pair.peer, value) for value in values))
    assert await pair.far.run(take, 1000) == values


@any_transport
async def test_each_message_goes_to_one_receiver_and_none_to_a_cancelled_one(pair):
    receivers = [await started(pair.engine.receive()) for _ in range(4)]
    receivers.pop(0).cancel()
    for number in range(3):
        await pair.far.run(lambda side, value: side.engine.send(side.peer, value), number)
    assert sorted(value for _, value in await asyncio.gather(*receivers)) == [0, 1, 2]


async def test_no_message_is_lost_to_a_receive_that_is_cancelled_as_it_arrives(pair):
    async def count(side):
        for number in range(300):
            await side.engine.send(side.peer, number)

    sending, values = pair.far.run(count), []
    while values[-1:] != [299]:
        receiving = await started(pair.engine.receive())
        await asyncio.sleep(0)
        receiving.cancel()
        if isinstance(result := await outcome(receiving), tuple):
            values.append(result[1])
    await sending
    assert values == list(range(300))


async def test_a_message_outlives_its_senders_link(pair):
    await pair.far.run(lambda side: side.engine.send(side.peer, "last words"))
    await pair.far.run(lambda side: side.engine.unlink(side.peer))
    await pair.peer.closed()
    assert await pair.engine.receive() == (pair.peer, "last words")


@any_transport
async def test_values_that_are_too_big_or_not_msgpack_are_refused(pair):
    for value in (b"x" * (2**20 + 1), object(), {1, 2}, 2**64):
        with pytest.raises(kvflow.InvalidArgumentError):
            await pair.engine.send(pair.peer, value)
        with pytest.raises(kvflow.InvalidArgumentError):
            await pair.push([8], [8], notify=value)
    await pair.assert_unharmed()


async def test_a_full_mailbox_refuses_the_sender_and_loses_nothing(pair):
    accepted = 0
    with pytest.raises(kvflow.CapacityError):
        while accepted < 100:
            await pair.engine.send(pair.peer, [accepted, b"x" * 1_000_000])
            accepted += 1
    assert accepted == 32 * 2**20 // 1_000_000
    await pair.assert_unharmed()

    async def numbers(side, count):
        return [number for number, _ in await take(side, count)]

    assert await pair.far.run(numbers, accepted) == list(range(accepted))
    await pair.engine.send(pair.peer, [-1, b"x" * 1_000_000])
    assert await pair.far.run(numbers, 1) == [-1]


@every_path
@both_sizes
async def test_a_pushs_notification_arrives_after_its_bytes(pair):
    async def look_when_told(side):
        peer, value = await side.engine.receive()
        return side.received(), peer.name, value

    looking = pair.far.run(look_when_told)
    await pair.push(range(16), range(16), notify={"request": 7})
    assert await looking == (moved(NEAR, range(16), range(16)), "near", {"request": 7})


@every_path
@both_sizes
async def test_a_pulls_notification_means_that_the_source_is_free(pair):
    async def reuse_when_told(side):
        [value] = await take(side)
        side.pool.fill(9)
        return value

    reusing = pair.far.run(reuse_when_told)
    await pair.pull(range(16), range(16), notify="read")
    assert await reusing == "read"
    assert pair.pool.received() == moved(FAR, range(16), range(16))


@both_ways
async def test_only_transfers_that_succeed_notify_and_empty_ones_do(pair, way):
    await pair.move(way, [0], [0])
    await pair.move(way, [], [], notify=0)
    await pair.far.run(lambda side: side.engine.unregister(side.cache))
    with pytest.raises(kvflow.NotFoundError):
        await pair.move(way, [0], [0], notify="failed")
    await pair.engine.send(pair.peer, "end")
    assert await pair.far.run(take, 2) == [0, "end"]

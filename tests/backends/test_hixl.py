"""What is particular to `hixl`: it is opt-in, its legs overlap, and a READ that goes astray does no harm."""

import asyncio
import io
import logging

import pytest
from support import (
    FAR,
    NEAR,
    REUSED,
    Pool,
    both_ways,
    eventually,
    hixl,
    moved,
    outcome,
    standin,
    started,
    still_pending,
)

import kvflow

pytestmark = [
    pytest.mark.standin,
    pytest.mark.parametrize("transport", ["hixl"]),
    pytest.mark.parametrize("memory", ["npu"]),
]
MIB = 1 << 20
BUFFER_NBYTES = 8 * MIB
SIX_SLICES = {"layers": 1, "blocks": 6, "block_nbytes": BUFFER_NBYTES}
ALL = range(6)
FAULTS = pytest.mark.parametrize("fault", [hixl.fail_reads, hixl.fail_submits, hixl.hang_reads])


def retired_nbytes(side):
    return side.engine.stats()["hixl_retired_nbytes"]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def pulls_over_hixl_again(pair):
    async with asyncio.timeout(20):
        while (await pair.pull([0], [0])).transport != "hixl":
            await asyncio.sleep(0.05)
    pair.pool.fill(NEAR)


async def test_it_is_used_only_where_both_engines_name_it(lab):
    hixl.load()
    near, far = await lab.near(transports=None), await lab.far()
    near.add_cache(), await far.add_cache()
    await near.connect(far.address)
    assert (await near.engine.pull_blocks(near.remote, near.cache, [1], [2])).transport == "tcp"
    assert standin.gauge("hixl_engines") == await far.run(lambda side: standin.gauge("hixl_engines")) == 0


async def test_with_no_library_it_is_an_error_alone_and_a_warning_beside_others(lab):
    async def start(side, transports):
        logging.getLogger("kvflow").addHandler(logging.StreamHandler(said := io.StringIO()))
        async with kvflow.Engine("lone", transports=transports):
            return said.getvalue()

    child = await lab.process()
    with pytest.raises(kvflow.DeviceError, match=r"hixl transport.*libcann_hixl\.so"):
        await child.run(start, ["hixl"])
    assert "libcann_hixl.so" in await child.run(start, ["local", "hixl", "tcp"])


async def test_ipc_is_preferred_on_one_host_and_host_memory_goes_over_tcp(lab):
    pair = await lab.pair(options={"transports": ["local", "hixl", "tcp"]})
    assert (await pair.pull([1], [2])).transport == "local"
    other = await lab.near("other")
    other.add_cache(memory="ordinary")
    await other.connect(pair.far.address)
    assert (await other.engine.pull_blocks(other.remote, other.cache, [3], [4])).transport == "tcp"
    assert (pair.pool.received(), other.received()) == (moved(FAR, [1], [2]), moved(FAR, [3], [4]))


@both_ways
async def test_no_byte_passes_through_the_host(lab, way):
    def through_host(side):
        return standin.gauge("host_nbytes"), standin.gauge("peak_pinned_nbytes")

    pair = await lab.pair(relayed=True, **SIX_SLICES)
    before = through_host(None)
    assert (await pair.move(way, ALL, ALL)).transport == "hixl"
    await pair.assert_moved(way, ALL, ALL)
    assert (through_host(None), await pair.far.run(through_host)) == (before, (0, 0))
    assert pair.relay.inbound.nbytes + pair.relay.outbound.nbytes < 20_000


async def test_packing_reading_and_scattering_overlap(lab):
    def queued(side):
        return standin.gauge("queued_copies")

    pair = await lab.pair(**SIX_SLICES)
    await pair.pull([0], [0])
    # One slice stops at the source, and one at the receiver. A third is then held on the wire.
    await pair.far.run(lambda side: standin.hang_next_copy())
    standin.hang_next_copy()
    hixl.pause(after=1)
    pulling = await started(pair.pull(ALL, ALL))
    await eventually(lambda: queued(None) == 1 and standin.gauge("open_reads") == 2)
    assert await pair.far.run(queued) == 1
    standin.reset()
    await pair.far.run(lambda side: standin.resume())
    assert (await pulling).transport == "hixl"
    await pair.assert_moved("pull", ALL, ALL)


@FAULTS
async def test_a_read_that_goes_astray_costs_its_buffer_and_no_transfer(lab, caplog, fault):
    pair = await lab.pair(options={"liveness": 1})
    await pair.pull([0], [0])
    fault()
    assert (await pair.pull([1], [2])).transport == "tcp"
    assert pair.pool.received() == moved(FAR, [0, 1], [0, 2])
    assert retired_nbytes(pair.near) == BUFFER_NBYTES
    retired, said = warnings(caplog)
    assert "15 of 16 incoming buffers left on npu:0" in retired
    assert "out of order" in said and "READ" in said and "through host memory" in said
    await pulls_over_hixl_again(pair)
    standin.pause()  # So the rubbish lands while this slice lies in its buffer.
    pulling = await started(pair.pull([3], [4]))
    await eventually(lambda: standin.gauge("queued_copies"))
    hixl.land_abandoned_reads()
    standin.resume()
    assert ((await pulling).transport, pair.pool.received()) == ("hixl", moved(FAR, [3], [4]))
    caplog.clear()


async def test_a_failure_in_the_middle_of_a_transfer_loses_nothing(lab, caplog):
    pair = await lab.pair(**SIX_SLICES)
    await pair.pull([0], [0])
    hixl.pause()
    pulling = await started(pair.pull(ALL, ALL))
    await eventually(lambda: standin.gauge("open_reads") == 4)
    hixl.fail_reads()
    hixl.resume()
    await pulling
    hixl.land_abandoned_reads()
    await pair.assert_moved("pull", ALL, ALL)
    assert retired_nbytes(pair.near) >= BUFFER_NBYTES
    caplog.clear()


async def test_once_the_pool_is_spent_transfers_go_through_the_host_and_say_so(lab, caplog):
    near, first, second = await lab.near(staging="32MiB"), await lab.far("first"), await lab.far("second")
    near.add_cache()
    for far in (first, second, third := await lab.far("third")):
        await far.add_cache()
        await near.connect(far.address)
        await near.engine.pull_blocks(near.remote, near.cache, [0], [0])
        hixl.fail_reads(far is not third)
        assert (await near.engine.pull_blocks(near.remote, near.cache, [1], [2])).transport == "tcp"
    assert near.received() == moved(FAR, [0, 1], [0, 2])
    assert retired_nbytes(near) == 2 * BUFFER_NBYTES
    assert "buffer" in warnings(caplog)[-1] and "third" in warnings(caplog)[-1]
    caplog.clear()


@pytest.mark.parametrize(
    ("at", "function"),
    [
        ("receiver", "aclrtMalloc"),
        ("receiver", "Initialize"),
        ("receiver", "RegisterMem"),
        ("receiver", "Connect"),
        ("source", "Initialize"),
    ],
)
async def test_a_path_that_cannot_be_opened_falls_back_and_is_tried_again(lab, caplog, at, function):
    near, far = await lab.near(), await lab.far()
    pool = near.pools["kv"] = Pool(NEAR, memory="npu")
    await far.add_cache()
    await far.run(lambda side: standin.refuse(function)) if at == "source" else standin.refuse(function)
    near.caches["kv"] = near.engine.register_cache("kv", pool.layers)
    await near.connect(far.address)

    def pull():
        return near.engine.pull_blocks(near.remote, near.cache, [1], [2])

    assert ((await pull()).transport, near.received()) == ("tcp", moved(FAR, [1], [2]))
    [said] = warnings(caplog)
    assert ("at the source" in said) == (at == "source") and ("503900" in said or "507899" in said)
    standin.reset(), await far.run(lambda side: standin.reset())
    await eventually(lambda: "works again" in caplog.text)
    assert ((await pull()).transport, retired_nbytes(near)) == ("hixl", 0)
    caplog.clear()


async def test_a_port_that_is_taken_first_is_replaced(pair):
    standin.refuse("Initialize", 1)
    assert (await pair.pull([1], [2])).transport == "hixl"


async def test_a_link_that_connects_and_carries_nothing_costs_no_buffer(lab, caplog):
    pair = await lab.pair(options={"liveness": 1})
    hixl.hang_reads(1 << 60)
    assert (await pair.pull([1], [2])).transport == "tcp"
    await eventually(lambda: "did not complete" in caplog.text)
    assert retired_nbytes(pair.near) == 0
    caplog.clear()


@pytest.mark.parametrize("ending", ["cancel", "deadline", "unregister", "unlink", "close", "kill"])
async def test_a_call_does_not_wait_for_a_read_and_that_never_reaches_the_cache(pair, ending):
    await pair.pull([0], [0])
    hixl.pause()
    pulling = await started(pair.pull([1], [2], timeout=0.5 if ending == "deadline" else 1000))
    await eventually(lambda: standin.gauge("open_reads"))
    if ending == "cancel":
        pulling.cancel()
    elif ending == "unregister":
        await pair.engine.unregister(pair.cache)
    elif ending == "unlink":
        await pair.engine.unlink(pair.peer, force=True)
    elif ending == "close":
        await pair.engine.close()
    elif ending == "kill":
        await pair.far.kill()
    assert isinstance(await outcome(pulling), kvflow.KVFlowError | asyncio.CancelledError)
    pair.pool.fill(REUSED)
    hixl.resume()
    await eventually(lambda: not standin.gauge("open_reads"))
    hixl.land_abandoned_reads()
    assert pair.pool.received() == {}
    if ending in ("cancel", "deadline"):  # The READ has completed, so its buffer is back in use.
        assert ((await pair.pull([3], [4])).transport, retired_nbytes(pair.near)) == ("hixl", 0)


async def test_a_read_that_lands_after_its_source_was_reused_is_not_a_success(pair):
    await pair.pull([0], [0])
    ticket = await pair.offer([1])
    hixl.pause()
    fetching = await started(pair.fetch(ticket, [2]))
    await eventually(lambda: standin.gauge("open_reads"))
    await pair.far.run(lambda side: side.issued["job"].revoke())
    await pair.far.do(lambda side: side.pool.fill(REUSED))
    hixl.resume()
    result = await outcome(fetching)
    assert isinstance(result, kvflow.ExpiredError) or pair.pool.received() == moved(FAR, [0, 1], [0, 2])


async def test_a_read_of_a_buffer_that_the_source_has_lent_again_is_not_a_success(lab):
    pair, other = await lab.pair(relayed=True, options={"liveness": 30}), await lab.far("other", seed=NEAR)
    await pair.pull([0], [0])
    await pair.far.add_cache("private", seed=REUSED)
    await other.add_cache()
    await other.connect(pair.far.address, "private")
    hixl.pause()
    pulling = await started(pair.pull([1], [2]))
    await eventually(lambda: standin.gauge("open_reads"))
    # The source drops the link and lends the buffer again, and the receiver does not hear of it yet.
    pair.relay.inbound.pause()
    await pair.far.run(lambda side: side.engine.unlink(side.engine.peers["near"], force=True))
    await other.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [5], [6]))
    hixl.resume()
    await eventually(lambda: not standin.gauge("open_reads"))
    pair.relay.inbound.resume()
    assert isinstance(await outcome(pulling), kvflow.PeerLostError)


@pytest.mark.parametrize("function", ["Initialize", "Connect", "TransferAsync", "GetTransferStatus"])
async def test_a_slow_call_holds_up_neither_cancelling_nor_host_memory(pair, function):
    await pair.far.add_cache("host", memory="ordinary")
    theirs, ours = await pair.peer.cache("host"), pair.near.add_cache("host", memory="ordinary")
    standin.block(function)
    pulling = await started(pair.pull([1], [2]))
    await eventually(lambda: standin.gauge("blocked_calls"))
    await pair.engine.pull_blocks(theirs, ours, [3], [4])
    pulling.cancel()
    await outcome(pulling)
    assert (pair.near.received("host"), standin.gauge("blocked_calls")) == (moved(FAR, [3], [4]), 1)
    standin.block(function, False)
    await pair.assert_unharmed()


@pytest.mark.parametrize("function", ["Initialize", "Connect", "TransferAsync", "GetTransferStatus"])
async def test_a_call_that_does_not_return_delays_transfers_by_the_liveness_limit_and_costs_no_buffer(
    lab, caplog, function
):
    pair = await lab.pair(options={"liveness": 1})
    if function in ("TransferAsync", "GetTransferStatus"):
        await pair.pull([0], [0])
    standin.block(function)
    pulls = await asyncio.gather(*(pair.pull([block], [block]) for block in range(16)))
    assert ({done.transport for done in pulls}, standin.gauge("blocked_calls")) == ({"tcp"}, 1)
    assert pair.pool.received() == moved(FAR, range(16), range(16))
    [said] = warnings(caplog)
    assert "has not answered" in said
    standin.block(function, False)
    await eventually(lambda: "works again" in caplog.text)
    assert ((await pair.pull([1], [2])).transport, retired_nbytes(pair.near)) == ("hixl", 0)
    caplog.clear()


async def test_slow_disconnects_hold_up_no_other_peer(lab):
    near, far = await lab.near(), await lab.far()
    near.add_cache(), await far.add_cache()
    standin.block("Disconnect")
    for number in range(5):
        leaver = await lab.near(f"leaver {number}")
        leaver.add_cache()
        await near.connect(leaver.engine.address)
        assert (await near.engine.pull_blocks(near.remote, near.cache, [0], [0])).transport == "hixl"
        await near.engine.unlink(near.peer)
    await far.connect(near.engine.address)
    done = await far.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [1], [2]))
    assert (done.transport, await far.received()) == ("hixl", moved(NEAR, [1], [2]))


@pytest.mark.parametrize("function", ["Initialize", "Disconnect", "Finalize"])
async def test_closing_waits_for_a_slow_call_with_the_loop_free(pair, function):
    standin.block(function)
    pulling = await started(pair.pull([1], [2]))
    await (eventually(lambda: standin.gauge("blocked_calls")) if function == "Initialize" else pulling)
    closing = await started(pair.engine.close())
    await eventually(lambda: standin.gauge("blocked_calls"))
    assert await still_pending(closing)
    standin.block(function, False)
    await closing
    await outcome(pulling)
    assert standin.gauge("hixl_engines") == 0


async def test_a_source_that_dies_under_a_read_costs_a_buffer_and_says_so(pair, caplog):
    await pair.pull([0], [0])
    hixl.hang_reads()
    pulling = await started(pair.pull([1], [2]))
    await eventually(lambda: standin.gauge("open_reads"))
    await pair.far.kill()
    assert isinstance(await outcome(pulling), kvflow.PeerLostError)
    await eventually(lambda: "15 of 16 incoming buffers left" in caplog.text)
    caplog.clear()


async def test_a_link_made_again_waits_for_the_old_connection_to_end(pair):
    await pair.pull([0], [0])
    pair.pool.fill(NEAR)
    standin.block("Disconnect")
    await pair.engine.unlink(pair.peer)
    await pair.link()
    pulling = await started(pair.pull([1], [2]))
    await eventually(lambda: standin.gauge("blocked_calls"))
    standin.block("Disconnect", False)
    assert ((await pulling).transport, pair.pool.received()) == ("hixl", moved(FAR, [1], [2]))

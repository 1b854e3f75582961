"""Imports of a peer's device memory are closed, and before their exports where the link allows."""

import asyncio

import pytest
from support import FAR, eventually, local_only, moved, on_npu, outcome, standin, started, still_pending

import kvflow

pytestmark = [pytest.mark.standin, on_npu, local_only]
NO_LIMITS = {"timeout": 1000, "liveness": 1000}


def none_left(name):
    return eventually(lambda: standin.gauge(name) == 0)


@pytest.mark.parametrize("ending", ["kill", "unlink", "force_unlink", "far_unlink", "unregister", "close"])
async def test_an_import_is_closed_when_its_owner_goes(pair, ending):
    await pair.pull([0], [1])
    assert standin.gauge("imports") == 1
    await {
        "kill": pair.far.kill,
        "unlink": lambda: pair.engine.unlink(pair.peer),
        "force_unlink": lambda: pair.engine.unlink(pair.peer, force=True),
        "far_unlink": lambda: pair.far.run(lambda side: side.engine.unlink(side.peer)),
        "unregister": lambda: pair.far.run(lambda side: side.engine.unregister(side.cache)),
        "close": lambda: pair.far.run(lambda side: side.engine.close()),
    }[ending]()
    await none_left("imports")
    if ending.endswith("unlink"):
        await pair.far.run(lambda side: side.engine.unregister(side.cache))
    if ending != "kill":
        assert await pair.far.run(lambda side: standin.gauge("exports")) == 0


async def test_an_owner_that_dies_under_a_copy_fails_it_and_is_closed_afterwards(pair):
    standin.pause()
    pulling = await started(pair.pull([0], [1]))
    await eventually(lambda: standin.gauge("queued_copies"))
    await pair.far.kill()
    assert await still_pending(pulling)
    assert standin.gauge("imports") == 1
    standin.resume()
    assert isinstance(await outcome(pulling), kvflow.PeerLostError)
    await none_left("imports")


@pytest.mark.parametrize("ending", ["close", "force_unlink"])
async def test_an_owner_hears_that_a_link_has_ended_only_after_the_import_is_closed(lab, ending):
    async def unregister_once_alone(side):
        await side.peer.closed()
        await side.engine.unregister(side.cache)

    pair = await lab.pair(options=NO_LIMITS)
    standin.pause()
    pulling = await started(pair.pull([0], [1]))
    await eventually(lambda: standin.gauge("queued_copies"))
    owner = pair.far.run(unregister_once_alone)
    await pair.far.run(lambda side: None)
    leaving = await started(
        pair.engine.close() if ending == "close" else pair.engine.unlink(pair.peer, force=True)
    )
    assert await still_pending(owner)
    standin.resume()
    await asyncio.gather(leaving, owner)
    assert isinstance(await outcome(pulling), kvflow.PeerLostError)


@pytest.mark.parametrize("fate", ["thaw", "kill"])
async def test_unregister_waits_for_an_importer(lab, fate):
    pair = await lab.pair(options=NO_LIMITS)
    await pair.push([0], [1])
    await pair.far.freeze()
    unregistering = await started(pair.engine.unregister(pair.cache))
    assert await still_pending(unregistering)
    assert standin.gauge("exports") == 1
    pair.far.thaw() if fate == "thaw" else await pair.far.kill()
    await unregistering
    assert standin.gauge("exports") == 0


@pytest.mark.parametrize("fate", ["thaw", "kill"])
@pytest.mark.parametrize("ending", ["unregister", "close"])
@pytest.mark.parametrize("cut", ["force", "drain_times_out", "silence"])
async def test_an_export_outlasts_an_importer_whose_link_was_cut(lab, cut, ending, fate):
    pair = await lab.pair(options={"liveness": 1} if cut == "silence" else NO_LIMITS)
    await pair.push([0], [1])
    await pair.far.freeze()
    if cut != "silence":
        await outcome(pair.engine.unlink(pair.peer, force=cut == "force", timeout=0.01))
    await pair.peer.closed()
    leaving = await started(
        pair.engine.unregister(pair.cache) if ending == "unregister" else pair.engine.close()
    )
    assert await still_pending(leaving)
    assert standin.gauge("exports") == 1
    pair.far.thaw() if fate == "thaw" else await pair.far.kill()
    await leaving
    assert standin.gauge("exports") == 0


@pytest.mark.parametrize("ending", ["unregister", "close"])
async def test_a_frozen_importer_is_not_waited_for_without_end(lab, ending):
    pair = await lab.pair(options={"liveness": 1} if ending == "unregister" else NO_LIMITS)
    await pair.push([0], [1])
    await pair.far.freeze()
    await (pair.engine.unregister(pair.cache) if ending == "unregister" else pair.engine.close())
    assert standin.gauge("exports") == 0
    assert standin.take_violations() == [f"{standin.EXPORTER_FIRST} (aclrtIpcMemClose)"]


async def test_registrations_in_one_allocation_outlive_each_other(pair):
    await pair.far.do(lambda side: side.engine.register_cache("alias", side.pool.layers, access="r"))
    alias = await pair.peer.cache("alias")
    await pair.pull([0], [0])
    await pair.engine.pull_blocks(alias, pair.cache, [1], [1])
    await pair.far.run(lambda side: side.engine.unregister(side.cache))
    await pair.engine.pull_blocks(alias, pair.cache, [2], [2])
    assert pair.pool.received() == moved(FAR, range(3), range(3))
    assert standin.gauge("peak_pinned_nbytes") == 0


async def test_one_importer_leaving_does_not_disturb_another(lab, pair):
    other = await lab.far("other")
    await other.add_cache()
    await other.connect(pair.far.address)
    await other.run(lambda side: side.engine.pull_blocks(side.remote, side.cache, [0], [1]))
    await pair.pull([0], [0])
    await other.run(lambda side: side.engine.close())
    await pair.pull([1], [1])
    assert pair.pool.received() == moved(FAR, range(2), range(2))
    assert standin.gauge("peak_pinned_nbytes") == 0

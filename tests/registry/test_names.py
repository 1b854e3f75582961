"""Linking to an engine by its name."""

import time

import pytest
from registry.members import watching
from registry.servers import KINDS
from support import FAR, eventually, moved, outcome, started, still_pending

import kvflow

every_kind = pytest.mark.parametrize("kind", KINDS)
one_kind = pytest.mark.parametrize("kind", ["tcp"])


async def address_of(engine, peer, child):
    """The child's address, once a message has shown that `peer` is that child."""
    await engine.send(peer, "who?")
    return await child.run(_address_after_a_message)


async def _address_after_a_message(side):
    await side.engine.receive(timeout=5)
    return side.engine.address


@every_kind
async def test_a_link_waits_for_the_name_and_follows_a_restart(lab, server):
    near = await lab.near(registry=server.url, listen=None)
    near.add_cache()
    linking = await started(near.engine.link("prefill-3"))
    assert await still_pending(linking)
    first = await lab.far("prefill-3", registry=server.url)
    peer = await linking
    assert peer is await near.engine.link("prefill-3") is await near.engine.link(first.address)
    await first.kill()
    await peer.closed()
    linking = await started(near.engine.link("prefill-3"))
    second = await lab.far("prefill-3", registry=server.url)
    await second.add_cache()
    await near.engine.pull_blocks(await (await linking).cache("kv"), near.cache, [0], [1])
    assert near.received() == moved(FAR, [0], [1])


@every_kind
async def test_the_newer_of_two_wins_even_with_a_slow_clock(lab, server):
    older = await lab.far("twin", registry=server.url)
    newer = await lab.process()
    await newer.run(lambda side: setattr(time, "time_ns", lambda: 1))
    await newer.start("twin", **lab.options(registry=server.url))
    engine = (await lab.near(registry=server.url)).engine
    assert await address_of(engine, await engine.link("twin"), newer) == newer.address
    before = engine._context.directory.find("twin")
    await newer.run(lambda side: side.engine.stop_listening())
    await eventually(lambda: engine._context.directory.find("twin") != before)
    assert await address_of(engine, await engine.link("twin"), older) == older.address


@one_kind
async def test_a_dial_to_a_frozen_engine_gives_way_to_its_successor(lab, server):
    frozen = await lab.far("prefill", registry=server.url, liveness=600)
    engine = (await lab.near(registry=server.url)).engine
    await frozen.freeze()
    linking = await started(engine.link("prefill"))
    assert await still_pending(linking)
    successor = await lab.far("prefill", registry=server.url)
    assert await address_of(engine, await linking, successor) == successor.address


@one_kind
async def test_an_engine_is_listed_only_while_it_listens(lab, server, join):
    async def listed():
        seen = await watching(join(server.url), "engines/")
        return [(entry["name"], entry["address"]) for entry in seen.now.values()]

    engine = (await lab.near(registry=server.url, listen=None, advertise="localhost")).engine
    assert await listed() == []
    for leave in (engine.stop_listening, engine.close):
        await engine.listen("127.0.0.1:0")
        assert await listed() == [("near", engine.address)]
        await leave()
        assert await listed() == []


@one_kind
async def test_names_that_cannot_be_linked(lab, server, join):
    await join(server.url).publish("engines/odd", {"name": "nobody", "address": "no port", "since": 1})
    await join(server.url).publish("engines/odder", 7)
    engine = (await lab.near(registry=server.url)).engine
    for name in ("near", "", "x" * 256, "host:99999"):
        with pytest.raises(kvflow.InvalidArgumentError):
            await engine.link(name)
    with pytest.raises(kvflow.DeadlineError, match=f"'nobody' .not listed in the registry at {server.url}"):
        await engine.link("nobody", timeout=0.05)
    linking = await started(engine.link("nobody"))
    await engine.close()
    assert isinstance(await outcome(linking), kvflow.ClosedError)


async def test_with_no_registry_nothing_is_published_and_a_name_is_an_error(lab, join):
    engine = (await lab.near()).engine
    await lab.near("other")
    assert (await watching(join(None), "")).now == {}
    with pytest.raises(kvflow.InvalidArgumentError, match="needs a port"):
        await engine.link("other")

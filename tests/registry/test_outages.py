"""Registries and members that die or freeze."""

import asyncio
import time

import pytest
from registry.members import LEASE, publish_from, watching
from registry.servers import KINDS, server_of
from support import outcome, started, still_pending

import kvflow

pytestmark = pytest.mark.parametrize("kind", KINDS)


async def test_members_restore_a_registry_that_lost_everything(server, join):
    owner, leaver = join(server.url), join(server.url)
    await owner.publish("nodes/kept", 1)
    await leaver.publish("nodes/left", 2)
    own, seen = await watching(owner), await watching(join(server.url))
    server.kill()
    await leaver.close()
    late = await started(owner.publish("nodes/late", 3))
    assert await still_pending(late, seconds=1.2 * LEASE)
    assert seen.views == [{"kept": 1, "left": 2}]
    shown_on_return = []
    late.add_done_callback(lambda _: shown_on_return.extend(own.now))
    await server.start()
    await late
    await seen.becomes({"kept": 1, "left": 2, "late": 3})
    await seen.becomes({"kept": 1, "late": 3})
    assert "late" in shown_on_return
    assert all("kept" in view for view in seen.views)
    assert (await watching(join(server.url))).now == seen.now


@pytest.mark.heavy
async def test_a_frozen_registry_holds_nobody_up_and_loses_nothing(server, join):
    owner, leaver = join(server.url), join(server.url)
    await owner.publish("nodes/kept", 1)
    await owner.publish("nodes/withdrawn", 2)
    await leaver.publish("nodes/left", 3)
    seen = await watching(join(server.url))
    server.freeze()
    await owner.withdraw("nodes/withdrawn")
    await leaver.close()
    assert await seen.stays(LEASE)
    server.thaw()
    await owner.publish("nodes/late", 4)
    await seen.becomes({"kept": 1, "late": 4})


async def test_a_killed_member_goes(lab, server, join):
    child = await lab.process()
    await child.run(publish_from, server.url, "nodes/a")
    seen = await watching(join(server.url))
    assert seen.now == {"a": "far"}
    await child.kill()
    await seen.becomes({})


async def test_a_frozen_member_goes_with_its_lease_and_comes_back(lab, server, join):
    child = await lab.process()
    seen = await watching(join(server.url))
    began = time.monotonic()
    await child.run(publish_from, server.url, "nodes/a")
    await seen.becomes({"a": "far"})
    await child.freeze()
    await seen.becomes({})
    assert time.monotonic() - began >= LEASE
    child.thaw()
    await seen.becomes({"a": "far"})
    await child.run(lambda side: side.member.close())


async def test_start_waits_for_the_registry_until_its_timeout(lab, server):
    server.kill()
    with pytest.raises(kvflow.DeadlineError, match=f"{server.url}.*(refused|connect)"):
        await lab.near(registry=server.url, timeout=0.5)
    abandoned = kvflow.Engine(registry=server.url)
    starts = [await started(lab.near(registry=server.url)), await started(abandoned.start())]
    assert await still_pending(*starts)
    await abandoned.close()
    assert isinstance(await outcome(starts[1]), kvflow.ClosedError)
    await server.start()
    await starts[0]


async def test_names_resolve_while_the_registry_is_down(lab, server):
    await lab.far("prefill", registry=server.url)
    engine = (await lab.near(registry=server.url, listen=None)).engine
    server.kill()
    with pytest.raises(kvflow.DeadlineError, match="publishing"):
        await engine.listen("127.0.0.1:0", timeout=0.3)
    assert engine.address is None
    assert (await engine.link("prefill")).name == "prefill"


async def test_all_of_it_works_over_ipv6(lab, kind, tmp_path):
    async with server_of(kind, tmp_path, host="::1") as server:
        assert "[::1]" in server.url
        near = await lab.near(registry=server.url, listen=None)
        linking = asyncio.create_task(near.engine.link("prefill"))
        await lab.far("prefill", registry=server.url, listen="[::1]:0")
        assert (await linking).name == "prefill"

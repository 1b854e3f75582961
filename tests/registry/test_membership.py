"""What every back end promises while its registry is up."""

import asyncio
import time

import pytest
from registry.members import LEASE, Seen, watching
from support import outcome, started

import kvflow

pytestmark = pytest.mark.parametrize("kind", ["local", "tcp", "etcd"])


async def test_watchers_follow_what_is_published_under_their_prefix(server, join):
    owner, other = join(server.url), join(server.url)
    value = {"bytes": b"\xff\0", 7: [1.5, None, "é"]}
    await owner.publish("nodes/early", value)
    await owner.publish("nodes0", "just past the prefix")
    own, seen, everything = await watching(owner), await watching(other), await watching(other, "")
    assert own.views == seen.views == [{"early": value}]
    assert everything.now.keys() == {"nodes/early", "nodes0"}
    for number in range(20):
        await owner.publish("nodes/é/late", number)
        assert own.now["é/late"] == number
    await owner.withdraw("nodes/early")
    assert own.now == {"é/late": 19}
    await seen.becomes(own.now)
    await owner.close()
    assert (await watching(join(server.url))).now == {}
    await seen.becomes({})


async def test_watchers_of_one_prefix_are_independent(server, join):
    def faulty(view):
        raise RuntimeError("a bug in a watcher")

    member, reported = join(server.url), []
    loop = asyncio.get_running_loop()
    audit = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, context: reported.append(context["exception"]))
    stop_faulty = await member.watch("nodes/", faulty)
    stopped, kept = await asyncio.gather(watching(member), watching(member))
    stopped.stop()
    stopped.stop()
    await member.publish("nodes/a", None)
    loop.set_exception_handler(audit)
    assert (stopped.views, kept.now, len(reported)) == ([{}], {"a": None}, 2)
    stop_faulty()
    kept.stop()
    await member.publish("nodes/b", 2)
    assert (await watching(member)).views == [{"a": None, "b": 2}]


async def test_a_key_that_was_taken_over_outlives_its_first_holder(server, join):
    first, second = join(server.url), join(server.url)
    for key in ("nodes/a", "nodes/b"):
        await first.publish(key, "first")
        await second.publish(key, "second")
    await first.withdraw("nodes/a")
    await first.close()
    assert (await watching(second)).now == {"a": "second", "b": "second"}


async def test_a_cancelled_publish_is_undone(server, join):
    member = join(server.url)
    seen = await watching(member)
    await member.publish("nodes/kept", "old")
    for turns in range(6):
        calls = [await started(member.publish(key, "new")) for key in ("nodes/kept", f"nodes/{turns}")]
        for _ in range(turns):
            await asyncio.sleep(0)
        for call, key in zip(calls, ("nodes/kept", f"nodes/{turns}"), strict=True):
            if not call.cancel():
                await (member.publish(key, "old") if key == "nodes/kept" else member.withdraw(key))
            await outcome(call)
    await member.publish("nodes/last", 1)
    assert seen.now == {"kept": "old", "last": 1}


async def test_many_members_with_large_values_agree(server, join):
    members = [join(server.url, lease=10) for _ in range(16)]
    watchers = await asyncio.gather(*map(watching, members))
    entries = {str(number): bytes([number]) * 16000 for number in range(16)}
    await asyncio.gather(
        *(m.publish(f"nodes/{k}", entries[k]) for m, k in zip(members, entries, strict=True))
    )
    for seen in [*watchers, await watching(join(server.url))]:
        await seen.becomes(entries)


async def test_bad_keys_and_values_and_a_closed_member_are_refused(server, join):
    member = join(server.url)
    seen = await watching(member, "")
    for key in ("", b"bytes", None, "x" * 2049, "\ud800"):
        with pytest.raises(kvflow.InvalidArgumentError, match="key"):
            await member.publish(key, 1)
    for value in (object(), 1 << 70, bytes(16384), {(1, 2): 3}):
        with pytest.raises(kvflow.InvalidArgumentError, match="value"):
            await member.publish("key", value)
    await member.withdraw("never published")
    assert seen.views == [{}]
    pending = await started(member.publish("key", 1))
    await asyncio.gather(member.close(), member.close())
    for call in (pending, member.publish("key", 1), member.watch("", Seen())):
        with pytest.raises(kvflow.ClosedError):
            await call


@pytest.mark.heavy
async def test_an_idle_member_keeps_its_entry_on_next_to_no_cpu(server, join):
    await join(server.url).publish("nodes/a", 1)
    seen = await watching(join(server.url))
    before = time.process_time()
    assert await seen.stays(2.5 * LEASE)
    assert time.process_time() - before < 0.02 * 2.5 * LEASE

"""The limits of kvflow's own registry."""

import asyncio
import contextlib

import msgpack
import pytest
from registry.members import watching
from support import WAIT_TIMEOUT, any_transport, eventually
from support.scarcity import MIB, cap_memory, lift_caps, spare_memory

import kvflow
from kvflow import CapacityError, InvalidArgumentError
from kvflow.control.address import parse_address
from kvflow.control.connection import Connection
from kvflow.control.trust import Trust
from kvflow.registry import membership_of

from .table import LIMITS, most

pytestmark = any_transport

LEASE = 600.0
KEY_NBYTES, VALUE_NBYTES = LIMITS["An entry's key and value, in any back end"]
ENTRIES, NBYTES = LIMITS["All entries"]
LARGE_ENTRIES = NBYTES // VALUE_NBYTES


class Capped:
    """A registry in a process of its own, and members in this one."""

    def __init__(self, child, url, stack):
        self.child, self.url, self._stack = child, url, stack

    def cap(self, spare):
        return self.child.run(cap_memory, spare)

    def join(self):
        member = membership_of(self.url, Trust(), LEASE)
        self._stack.push_async_callback(member.close)
        return member

    async def dial(self):
        """A member that says and reads only what the test has it."""
        connection = self._stack.enter_context(await Connection.dial(parse_address(self.url)))
        await connection.introduce(Trust(), ["registry", {"lease": LEASE}])
        return connection._socket

    async def fill(self, keys, nbytes):
        """Put them all at once, which a member would do in turn. `nbytes` is for a key with its value."""
        holder = await self.dial()
        puts = (["put", key, msgpack.packb(bytes(nbytes - len(key) - 3))] for key in keys)
        assert await ask(holder, *puts) == 0

    def until_members(self, count):
        return self.child.run(lambda side: eventually(lambda: len(side.engine._members) == count))

    async def assert_serving(self):
        seen = await watching(self.join(), "alive/")
        await self.join().publish("alive/yes", 1)
        await seen.becomes({"yes": 1})


async def ask(sock, *requests):
    """Give the number that failed."""
    await asyncio.get_running_loop().sock_sendall(sock, b"".join(map(msgpack.packb, requests)))
    unpacker, codes = msgpack.Unpacker(), []
    while len(codes) < len(requests):
        unpacker.feed(chunk := await asyncio.get_running_loop().sock_recv(sock, MIB))
        assert chunk
        codes += [code for verb, code, _ in unpacker if verb == "done"]
    return sum(map(bool, codes))


def numbered(count):
    return [f"nodes/{number}" for number in range(count)]


@pytest.fixture
async def registry(lab):
    async def serve(side):
        side.engine = await kvflow.Registry().start()  # A side closes its `engine`.
        return side.engine.url

    child = await lab.process()
    async with contextlib.AsyncExitStack() as stack:
        yield Capped(child, await child.run(serve), stack)


async def test_a_key_and_a_value(lab, registry):
    async def publish(side, url):
        member, enormous = membership_of(url, Trust(), LEASE), "x" * (64 * MIB)
        key, value = "é" * (KEY_NBYTES // 2), bytes(VALUE_NBYTES - 3)
        with spare_memory(8 * MIB):
            await member.publish(key, value)
            for entry in (key + "k", 1), (enormous, 1), (key, value + b"v"), (key, enormous):
                with pytest.raises(InvalidArgumentError, match=r"2,048 bytes|16 KiB"):
                    await member.publish(*entry)
        await member.close()

    await registry.cap(8 * MIB)
    await (await lab.process()).run(publish, registry.url)


async def test_a_member_that_skips_those_checks_is_dropped(registry):
    await registry.cap(8 * MIB)
    put = msgpack.packb(["put", "key", b""]).removesuffix(msgpack.packb(b""))
    for request in (
        msgpack.packb(["put", "k" * (KEY_NBYTES + 1), b"\1"]),
        put + msgpack.packb(bytes(VALUE_NBYTES + 1)),
        put + b"\xc6\xff\xff\xff\xff" + bytes(MIB),  # The start of 4 GiB.
    ):
        sock = await registry.dial()
        with contextlib.suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(sock, request)
        await registry.until_members(0)
    await registry.assert_serving()


@pytest.mark.parametrize(("count", "nbytes"), [(ENTRIES, 300), (LARGE_ENTRIES, VALUE_NBYTES)], ids=str)
async def test_a_full_registry_refuses_only_what_does_not_fit(registry, count, nbytes):
    await registry.cap(64 * MIB)
    await registry.fill(numbered(count - 1), nbytes)
    member, value = registry.join(), bytes(nbytes - len("last") - 3)
    for _ in range(2):
        await member.publish("last", value)
    with pytest.raises(CapacityError, match="full"):
        await member.publish("m", None)
    await member.withdraw("last")
    await registry.assert_serving()


async def test_members(lab, registry):
    count = 256  # The real figure takes a GiB, and more descriptors than many hosts allow.
    await registry.child.run(lambda side: setattr(kvflow.registry.server, "_MAX_MEMBERS", count))
    await registry.cap(24 * MIB)
    for _ in range(count - 1):
        await registry.dial()
    last = await lab.near("last", registry=registry.url)
    with pytest.raises(CapacityError, match=f"{count:,} members"):
        await lab.near("refused", registry=registry.url)
    await last.engine.close()
    await registry.until_members(count - 1)
    await lab.near("refused", registry=registry.url)


async def test_watches(registry):
    await registry.cap(8 * MIB)
    member, count = registry.join(), most("Prefixes that one member watches")
    watchers = [await watching(member, f"{number}/".ljust(KEY_NBYTES)) for number in range(count)]
    with pytest.raises(CapacityError, match=f"{count} prefixes"):
        await watching(member)
    watchers[0].stop()
    await watching(member, "another/")


async def fall_behind(registry, members):
    """Add members who read nothing. Give a function that sends each about so many bytes of changes."""

    def change(nbytes):
        return ask(writer, *[["put", "nodes/0", value]] * (nbytes // VALUE_NBYTES))

    writer, value = await registry.dial(), msgpack.packb(bytes(VALUE_NBYTES - 32))
    for _ in range(members):
        await ask(await registry.dial(), ["watch", "nodes/", b""])
    return change


# More than the kernel buffers of one connection hold.
IN_TRANSIT = 16 * MIB


async def test_changes_that_one_member_has_not_read(registry):
    await registry.cap(128 * MIB)
    change = await fall_behind(registry, 1)
    assert await change(most("Changes that one member has not read")) == 0
    await registry.until_members(2)
    assert await change(IN_TRANSIT) == 0
    await registry.until_members(1)
    await registry.assert_serving()


@pytest.mark.heavy
async def test_changes_that_all_members_have_not_read(registry):
    limit, count = most("Changes that all members have not read"), 32
    await registry.cap(limit + 256 * MIB)
    change = await fall_behind(registry, count)
    assert await change(limit // count) == 0
    await registry.until_members(count + 1)
    assert await change(IN_TRANSIT) == 0
    left = await registry.child.run(lambda side: len(side.engine._members)) - 1
    assert count // 2 <= left < count
    await registry.assert_serving()


async def test_a_listing_that_there_is_no_memory_for_fails_that_watch_alone(registry):
    await registry.fill(numbered(LARGE_ENTRIES - 1), VALUE_NBYTES)
    member = registry.join()
    await member.publish("mine/a", 1)
    seen = await watching(registry.join(), "mine/")
    await registry.cap(8 * MIB)
    with pytest.raises(CapacityError, match="out of memory"):
        await asyncio.wait_for(watching(member), WAIT_TIMEOUT)
    await member.publish("mine/b", 2)
    await seen.becomes({"a": 1, "b": 2})
    assert all("a" in view for view in seen.views)
    await registry.child.run(lift_caps)
    assert len((await watching(member)).now) == LARGE_ENTRIES - 1

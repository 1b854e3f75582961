"""kvflow's own registry: its secret and its command."""

import asyncio
import signal
import subprocess
import sys

import pytest
from registry.members import watching

import kvflow
from kvflow.control.connection import Connection
from kvflow.registry import Registry


async def test_members_must_prove_the_secret(lab, monkeypatch):
    monkeypatch.setenv("KVFLOW_SECRET", "right")
    async with Registry() as registry:
        monkeypatch.delenv("KVFLOW_SECRET")
        for secret in ("wrong", None):
            with pytest.raises(kvflow.AccessDeniedError, match=registry.url):
                await lab.near(registry=registry.url, secret=secret)
        await lab.near(registry=registry.url.removeprefix("tcp://"), secret="right")


async def test_listening_beyond_loopback_needs_a_secret(lab):
    with pytest.raises(kvflow.InvalidArgumentError, match="secret"):
        await Registry("0.0.0.0:0").start()


async def test_a_registry_and_an_engine_are_not_taken_for_each_other(lab):
    engine = (await lab.near()).engine
    async with Registry() as registry:
        with pytest.raises(kvflow.ProtocolError, match="a registry listens there"):
            await engine.link(registry.url)
    with pytest.raises(kvflow.ProtocolError, match="did not answer as a registry"):
        await lab.near("other", registry=engine.address)


async def test_both_ends_ignore_fields_of_the_handshake_that_they_do_not_know(join, monkeypatch):
    introduce, reply, later = Connection.introduce, Connection.reply, {"later": {"release": [3]}}

    def introduce_with_more(self, trust, request):
        return introduce(self, trust, [request[0], later | request[1]])

    monkeypatch.setattr(Connection, "introduce", introduce_with_more)
    monkeypatch.setattr(Connection, "reply", lambda self, fields: reply(self, later | fields))
    async with Registry() as registry:
        seen = await watching(join(registry.url))
        await join(registry.url).publish("nodes/a", 1)
        await seen.becomes({"a": 1})


async def test_closing_the_registry_leaves_views_as_they_were(join):
    async with Registry() as registry:
        url = registry.url
        for number in range(8):
            await join(url).publish(f"nodes/{number}", number)
        watchers = [await watching(join(url)) for _ in range(8)]
    with pytest.raises(kvflow.ClosedError):
        await registry.start()
    async with Registry(url):
        await join(url).publish("nodes/8", 8)
        for seen in watchers:
            await seen.becomes({str(number): number for number in range(9)})
            assert len(seen.views) == 2


async def test_garbage_harms_no_member(join):
    async with Registry() as registry:
        member = join(registry.url)
        seen = await watching(member)
        reader, writer = await asyncio.open_connection("127.0.0.1", registry.url.rpartition(":")[2])
        writer.write(b"garbage!")
        assert b"not kvflow" in await reader.read()
        writer.close()
        await member.publish("nodes/a", 1)
        assert seen.now == {"a": 1}


async def test_the_command_prints_its_url_and_ends_on_sigterm(join):
    command = [sys.executable, "-m", "kvflow", "registry", "--listen"]
    with subprocess.Popen([*command, "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            await join(url).publish("key", 1)
            second = subprocess.run([*command, url], capture_output=True, text=True)
            assert (second.returncode, "already in use" in second.stderr) == (1, True)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


async def test_an_engine_that_is_listed_under_a_deeper_prefix_is_not_found(lab):
    async with Registry() as registry:
        other = (await lab.near("other", registry=registry.url)).engine
        entry = {"name": "nested", "address": other.address, "since": 1}
        await other._membership.publish("engines/engines/0", entry)
        near = await lab.near(registry=registry.url)
        with pytest.raises(kvflow.DeadlineError, match="not listed"):
            await near.engine.link("nested", timeout=0.1)

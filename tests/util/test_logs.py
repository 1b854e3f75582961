"""The log tells an operator what happened, and nobody a secret."""

import asyncio
import contextlib
import logging
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from proxy.fakes import answers
from proxy.rig import Rig
from support import WAIT_TIMEOUT, any_transport, eventually, outcome

import kvflow
from kvflow._util import log as _log
from kvflow.proxy import Proxy

SECRET, PASSWORD = "swordfish-7f3a", "hunter2-91c"
FORGERY = "x\n2026-01-01 ERROR forged\r\x1b[2K\u2028%s"

pytestmark = any_transport


@pytest.fixture(autouse=True)
def everything_is_logged(caplog, transport):
    caplog.set_level(logging.DEBUG, "kvflow")


def said(caplog, pattern, level=None):
    records = [record for record in caplog.records if level in (None, record.levelno)]
    return [record.message for record in records if re.search(pattern, record.message)]


def assert_clean(caplog, errors, *secrets):
    """Also of what an application would log: errors with their chains, and reprs."""
    shown = [caplog.text, *(repr(vars(record)) for record in caplog.records), *map(repr, errors)]
    shown += ["".join(traceback.format_exception(error)) for error in errors if isinstance(error, Exception)]
    assert [(secret, text) for secret in secrets for text in shown if secret in text] == []
    assert all(record.message.isprintable() for record in caplog.records)


def key_of(ticket):
    return ticket.rpartition("/")[2].lstrip("!")[:12]


async def test_links_and_hand_offs_are_told_without_secrets_or_tickets(lab, caplog):
    near, far = await lab.near(secret=SECRET), await lab.far(FORGERY, secret=SECRET)
    engine, cache = near.engine, near.add_cache()
    await far.add_cache()
    fetched, orphan = [await far.run(type(near).issue, "offer", [0], name, {}) for name in "ab"]
    await engine.fetch(fetched, cache.select([0]))
    offer, slot = engine.offer(cache.select([1, 2]), ttl=0.001), engine.reserve(cache.select([3]))
    await offer
    mistakes = [fetched, offer.ticket, slot.ticket, orphan.encode(), f"{orphan} x", orphan[12:], [[orphan]]]
    errors = [await outcome(engine.fetch(ticket, cache.select([0]))) for ticket in mistakes]
    errors += [await outcome(engine.link(orphan)), await outcome(engine.unlink(orphan))]
    await far.kill()
    await eventually(lambda: not engine.peers)
    errors.append(await outcome(engine.fetch(orphan, cache.select([0]))))
    assert all(isinstance(error, kvflow.KVFlowError) for error in errors)
    assert said(caplog, r"^'near' linked to 'x\\n2026.*' over local$", logging.INFO)
    assert said(caplog, "^the link from 'near' to 'x.*' ended: .*died", logging.INFO)
    assert said(caplog, "^one offer expired, and let go of 2 blocks$", logging.INFO)
    tickets = map(key_of, [fetched, orphan, offer.ticket, slot.ticket])
    assert_clean(caplog, [*errors, engine, vars(engine), offer, slot], SECRET, *tickets)


async def test_a_peers_words_can_neither_forge_a_line_nor_leak_a_ticket(lab, caplog):
    near, other = await lab.near(), await lab.near("other")
    offer = near.engine.offer(near.add_cache().select([0]))
    peer = await other.engine.link(near.engine.address)
    words = kvflow.PeerLostError()
    words.args = (f"{FORGERY} {offer.ticket} {'y' * 100_000}",)
    other.engine._running().core.cut(peer._owner.link, kvflow.PeerLostError("cut"), words)
    await eventually(lambda: said(caplog, "from 'near' to 'other' ended"))
    [line] = said(caplog, "forged")
    assert r"x\n2026-01-01 ERROR forged\r\x1b[2K\u2028%s <ticket> yyy" in line and len(line) < 5000
    assert_clean(caplog, [], key_of(offer.ticket))


async def test_refused_connections_are_reported_without_a_flood(lab, caplog, monkeypatch):
    now = [0]
    monkeypatch.setattr(_log, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    near, stranger = await lab.near(secret=SECRET), await lab.near("stranger", secret=PASSWORD)
    host, port = near.engine.address.split(":")

    async def knock(data):
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(data)
        writer.write_eof()
        await outcome(reader.read())
        writer.close()

    await knock(b"")
    assert said(caplog, "refused") and not said(caplog, "refused", logging.WARNING)
    errors = [await outcome(stranger.engine.link(near.engine.address)) for _ in range(30)]
    now[0] += 60
    await knock(b"GET / HTTP/1.1\r\n\r\n")
    first, second = said(caplog, "refused", logging.WARNING)
    assert re.match(r"refused a connection from 127.0.0.1:\d+: the two ends' secrets differ", first)
    assert second.endswith("not kvflow (and 29 more since the last such record)")
    assert_clean(caplog, errors, SECRET, PASSWORD)


async def test_a_registrys_outage_is_told_with_its_end(fleet, caplog):
    url, (store, _) = fleet.url, await fleet.client("1MiB")
    assert said(caplog, "joined the registry") and said(caplog, "nodes went from 0 to 1")
    await fleet.registry.close()
    await eventually(lambda: said(caplog, f"out of touch with .*{url}", logging.WARNING))
    async with kvflow.Registry(url):
        await eventually(lambda: said(caplog, f"in touch with .*{url} again", logging.INFO))
        await store.close()


async def test_a_wait_for_a_registry_that_has_not_started_is_told(lab, caplog):
    url = f"tcp://{lab.silent_address()}"
    engine = kvflow.Engine(listen="127.0.0.1:0", registry=url)
    starting = asyncio.create_task(engine.start())
    await eventually(lambda: said(caplog, f"waiting for .*{url}", logging.WARNING))
    async with kvflow.Registry(url):
        await starting
        await engine.close()
    assert len(said(caplog, "waiting for")) == 1


@pytest.mark.parametrize("form", ["{}", "tcp://{}", "etcd://{}/x", "http://{}", "https://{}/v1"])
async def test_a_password_in_a_url_is_never_repeated(lab, caplog, form):
    url = form.format(f"user:{PASSWORD}@{lab.silent_address()}")
    engine = (await lab.near()).engine

    async def made(kind, **options):
        async with kind(**options):
            pass

    errors = [
        await outcome(attempt)
        for attempt in (
            engine.link(url),
            made(kvflow.Engine, registry=url, timeout=0.1),
            made(kvflow.Engine, advertise=url),
            made(kvflow.Registry, listen=url),
            made(lambda: kvflow.Group(url, rank=1, size=2)),
            made(Proxy, prefill=url),
        )
    ]
    assert all(isinstance(error, kvflow.KVFlowError) for error in errors)
    assert_clean(caplog, errors, PASSWORD)


async def test_the_proxy_logs_failures_without_keys_or_tickets(monkeypatch):
    monkeypatch.delenv("KVFLOW_SECRET", raising=False)
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig("pull", stack)
        await rig.open()
        prefill, decode = await rig.workers()
        keys = "--api-key", SECRET, "--worker-api-key", PASSWORD
        process = await rig.command(
            "--prefill", prefill.url, "--decode", decode.url, *keys, "--log-level", "debug"
        )
        decode.always = answers(500)
        for _ in range(5):
            assert (await rig.complete(headers={"Authorization": f"Bearer {SECRET}"})).status == 500
        reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
        stack.callback(writer.close)
        writer.write(f"GET /health HTTP/1.1\r\nAuthorization: Bearer {SECRET}\x01\r\n\r\n".encode())
        assert b" 400 " in await reader.readline()
        await rig.outcomes()
        process.terminate()
        log = (await process.communicate())[1].decode()
    assert log.count("WARNING a request failed") == 1 and log.count("a request failed") == 5
    assert all(re.match(r"\d{4}-\d\d-\d\d |  \| ", line) for line in log.splitlines())
    tickets = [key_of(offer.ticket) for offer in rig.caches.offers]
    assert [secret for secret in (SECRET, PASSWORD, *tickets) if secret in log] == []


def test_every_logger_in_the_package_is_filtered():
    sources = (path.read_text() for path in Path(kvflow.__file__).parent.rglob("*.py"))
    names = {name for source in sources for name in re.findall(r"getLogger\((.*?)\)", source)}
    assert names and all(_log.make_safe in logging.getLogger(name.strip('"')).filters for name in names)


def test_normal_running_prints_nothing():
    program = """
import numpy, kvflow, asyncio, socket

async def main():
    async with (
        kvflow.Registry() as registry,
        kvflow.Engine("a", listen="127.0.0.1:0", registry=registry.url) as a,
        kvflow.Engine("b", registry=registry.url) as b,
        kvflow.Store(a, capacity="1MiB"),
        kvflow.Store(b) as store,
    ):
        socket.create_connection(a.address.split(":")).close()
        await store.put("key", b"value")
        assert await a.offer(a.register_cache("kv", [numpy.zeros(4)]).select([0]), ttl=0.01) == "expired"
        await b.unlink(await b.link("a"))

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=3 * WAIT_TIMEOUT)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")

"""Promise 6: secrets, protocol versions, and connections that are not kvflow at all."""

import asyncio
import contextlib
import os
import struct

import msgpack
import pytest
from support import LARGE, WAIT_TIMEOUT, any_transport, noise, tcp_only
from support.confine import HOSTS, two_hosts

import kvflow
from kvflow.control.handshake import VERSION

SECRET = "correct horse battery staple"


def preamble(version=VERSION):
    return b"KVFLOW" + struct.pack("<H", version)


def frame(payload):
    return struct.pack("<I", len(payload)) + payload


async def until_dropped(address, data):
    """Send `data` to an engine, and return what it says before it hangs up."""
    host, _, port = address.rpartition(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    answer = b""
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write(data)
        async with asyncio.timeout(WAIT_TIMEOUT):
            while chunk := await reader.read(4096):
                answer += chunk
    return answer


@contextlib.asynccontextmanager
async def impostor(answer):
    """A listener that says `answer` to whoever connects."""

    class Impostor(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(answer)

    async with await asyncio.get_running_loop().create_server(Impostor, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@any_transport
@pytest.mark.parametrize("secret", ["wrong", None])
async def test_a_wrong_secret_is_denied_whichever_end_dials(lab, secret):
    pair = await lab.pair(options={"secret": SECRET})
    stranger = await lab.near("stranger", secret=secret)
    with pytest.raises(kvflow.AccessDeniedError, match="secret"):
        await stranger.engine.link(pair.far.address)
    with pytest.raises(kvflow.AccessDeniedError, match="secret") as caught:
        await pair.engine.link(stranger.engine.address)
    assert SECRET not in str(caught.value)
    assert not stranger.engine.peers
    assert await pair.far.run(lambda side: list(side.engine.peers)) == ["near"]
    await pair.assert_unharmed()


@any_transport
async def test_the_secret_defaults_to_the_environments(lab, monkeypatch):
    far = await lab.far(secret=SECRET)
    monkeypatch.setenv("KVFLOW_SECRET", SECRET)
    assert (await (await lab.near()).engine.link(far.address)).name == "far"
    with pytest.raises(kvflow.AccessDeniedError):
        await (await lab.near("overridden", secret="other")).engine.link(far.address)


@tcp_only
async def test_a_recorded_handshake_neither_shows_the_secret_nor_works_again(lab):
    near, far = await lab.near(secret=SECRET), await lab.far(secret=SECRET, liveness=1)
    relay = await lab.relay(far.address)
    sent, answered = relay.outbound.record(), relay.inbound.record()
    peer = await near.engine.link(relay.address)
    await near.engine.send(peer, "once")
    await near.engine.unlink(peer)
    assert not any(SECRET.encode() in stream for stream in sent + answered)

    await asyncio.gather(*(until_dropped(far.address, bytes(stream)) for stream in sent))
    await near.engine.send(await near.engine.link(far.address), "next")

    async def two_messages(side):
        return [(await side.engine.receive())[1] for _ in range(2)]

    assert await far.run(two_messages) == ["once", "next"]

    async with impostor(bytes(answered[0])) as address:
        with pytest.raises((kvflow.AccessDeniedError, kvflow.ProtocolError)):
            await near.engine.link(address)


@any_transport
async def test_listening_beyond_loopback_needs_a_secret_or_consent(lab):
    async def listen(side, address, **options):
        async with kvflow.Engine(listen=address, **options) as engine:
            return engine.address

    child, _ = await two_hosts(lab)
    for host in (HOSTS[0], "0.0.0.0", "[::]"):
        with pytest.raises(kvflow.InvalidArgumentError, match=r"(?s)secret.*insecure"):
            await child.run(listen, f"{host}:0")
    await child.start("later")
    with pytest.raises(kvflow.InvalidArgumentError, match="secret"):
        await child.run(lambda side: side.engine.listen(f"{HOSTS[0]}:0"))

    address = f"{HOSTS[0]}:26000"
    assert await child.run(listen, address, secret=SECRET) == address
    assert await child.run(listen, address, insecure=True) == address
    await child.run(lambda side: os.environ.update(KVFLOW_INSECURE="1"))
    assert await child.run(listen, address) == address


@any_transport
@pytest.mark.parametrize("version", [1, VERSION + 41])
async def test_a_listener_with_another_protocol_version_is_named_as_such(pair, version):
    async with impostor(preamble(version)) as address:
        with pytest.raises(kvflow.ProtocolError, match=rf"version {version}, and this one version {VERSION}"):
            await pair.engine.link(address)
    await pair.assert_unharmed()


@any_transport
@pytest.mark.parametrize("version", [1, VERSION + 1])
async def test_a_dialler_with_another_protocol_version_is_told_ours(pair, version):
    answer = await until_dropped(pair.far.address, preamble(version))
    assert answer.startswith(preamble()) and b"install the same kvflow release" in answer
    await pair.assert_unharmed()


@any_transport
async def test_a_listener_that_is_not_kvflow_fails_the_link(lab):
    near = await lab.near()
    async with impostor(b"HTTP/1.1 400 Bad Request\r\n\r\n") as address:
        with pytest.raises(kvflow.ProtocolError, match=address):
            await near.engine.link(address)
    async with impostor(b"") as address:
        with pytest.raises(kvflow.DeadlineError, match=address):
            await near.engine.link(address, timeout=0.1)


@any_transport
async def test_garbage_and_huge_frames_cost_only_their_connection(lab):
    pair = await lab.pair(block_nbytes=LARGE, options={"secret": SECRET})
    values = [None, 7, "hello", [], [[]] * 100, {}, {"name": 7}, {7: 7}, msgpack.ExtType(1, b"x")]
    payloads = [b"", b"\xc1", b"\x91" * 60_000, b"\xdd\xff\xff\xff\xff", *map(msgpack.packb, values)]
    attempts = [
        b"GET / HTTP/1.1\r\n\r\n",
        noise(0, 1 << 20).tobytes(),
        preamble() + struct.pack("<I", 64 * 1024 + 1),
        preamble() + struct.pack("<I", 2**32 - 1),
        *(preamble() + frame(payload) for payload in payloads),
    ]
    # Sooner than the limit on silence, so each was dropped for what it said.
    async with asyncio.timeout(8):
        await asyncio.gather(*(until_dropped(pair.far.address, data) for data in attempts))
    assert await pair.far.run(lambda side: list(side.engine.peers)) == ["near"]
    await pair.assert_unharmed()


@any_transport
async def test_silent_connections_are_dropped_and_keep_nobody_out(lab):
    near, far = await lab.near(), await lab.far(liveness=1)
    openings = [b"", b"KVF", preamble(), preamble() + struct.pack("<I", 100) + b"x"] * 10
    dropped = asyncio.gather(*(until_dropped(far.address, data) for data in openings))
    peer = await near.engine.link(far.address)
    await dropped
    assert await near.engine.link(far.address) is peer
    assert not await peer.regions()

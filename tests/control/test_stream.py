"""The message stream that groups and the registry share."""

import asyncio
import socket

import msgpack
import pytest
from support import any_transport

from kvflow import PeerLostError, ProtocolError
from kvflow._util.schema import Schema
from kvflow.control.connection import Connection
from kvflow.control.stream import READ_NBYTES, MessageStream

pytestmark = any_transport

BYTES = Schema("a message", bytes)


def stream_over(sock, messages, **options):
    return MessageStream(Connection(sock), BYTES, messages.extend, max_nbytes=4 * READ_NBYTES, **options)


async def test_streams_that_share_a_read_buffer_keep_their_messages_apart(lab):
    sent = [[bytes([end]) * nbytes for nbytes in (0, 1, 2 * READ_NBYTES, 7)] for end in range(4)]
    got = [[] for _ in sent]
    readers, writers = [], []
    for messages, received in zip(sent, got, strict=True):
        ours, theirs = socket.socketpair()
        readers.append(stream_over(ours, received))
        writers.append(stream_over(theirs, []))
        for message in messages:
            writers[-1].send(msgpack.packb(message))
        writers[-1].send_eof()
    await asyncio.gather(*(stream.wait_closed() for stream in readers + writers))
    assert got == sent


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        (b"\xc1", ProtocolError, "not msgpack"),
        (msgpack.packb(7), ProtocolError, "a message is malformed"),
        (msgpack.packb(bytes(5 * READ_NBYTES)), ProtocolError, "too long"),
        (b"", PeerLostError, "silent for 0.05 s"),
    ],
    ids=["not msgpack", "wrong type", "too long", "silence"],
)
async def test_a_stream_says_once_why_it_ended(lab, data, kind, words):
    ours, theirs = socket.socketpair()
    reasons = []
    reader = stream_over(ours, [], lost=reasons.append, max_silence=None if data else 0.05)
    writer = stream_over(theirs, [])
    writer.send(data)
    reason, _ = await asyncio.gather(reader.wait_closed(), writer.wait_closed())
    await reader.aclose()
    assert reasons == [reason] and type(reason) is kind and words in str(reason)


@pytest.mark.parametrize("turns", range(4))
async def test_a_stream_closes_though_every_task_is_cancelled_while_it_opens(lab, turns):
    ours, theirs = socket.socketpair()
    others = asyncio.all_tasks()
    with theirs:
        stream = stream_over(ours, [])
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in asyncio.all_tasks() - others:  # As `asyncio.run` does at its end.
            task.cancel()
        await stream.aclose()
        theirs.setblocking(False)
        assert await asyncio.get_running_loop().sock_recv(theirs, 1) == b""

"""An issuer's answer is checked, and a claim is settled even if its answer is refused."""

import struct

import pytest
from support import tcp_only

import kvflow
from kvflow._native.binding import ClaimAnswer
from kvflow.engine.handoff import ticket_call

TOKENS_AND_LAYERS = struct.pack("<II?II", 0, 1, False, 4, 1)
CHANGES = {
    "opened no blocks": lambda reply: reply[:8] + b"\4\0\0\0done" + reply[12:],
    "truncated": lambda reply: reply[:-1],
    "impossible tokens": lambda reply: reply.replace(TOKENS_AND_LAYERS, b"\2" + TOKENS_AND_LAYERS[1:]),
    "layer that is not there": lambda reply: reply.replace(TOKENS_AND_LAYERS, TOKENS_AND_LAYERS[:-1] + b"\1"),
}


@tcp_only
@pytest.mark.parametrize("fault", CHANGES)
async def test_a_fetch_with_a_malformed_answer_fails_and_frees_the_blocks(pair, monkeypatch, fault):
    monkeypatch.setattr(ticket_call, "ClaimAnswer", lambda reply: ClaimAnswer(CHANGES[fault](reply)))
    offer = pair.engine.offer(pair.cache.select([0], layers=[1]), ttl=1000)
    with pytest.raises(kvflow.ProtocolError, match=fault):
        await pair.engine.fetch(offer.ticket, pair.cache.select([1], layers=[1]))
    assert await offer == "failed"
    await pair.assert_unharmed()

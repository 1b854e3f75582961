"""A later release can add fields and back ends to the handshake, and still link with this one."""

import pytest
from support import LARGE, both_ways, both_wires

import kvflow
from kvflow.control.connection import Connection
from kvflow.engine.negotiation import Negotiator


def become_a_later_release(side):
    """Have this process add a name of its own to every map that it sends in a handshake."""

    def with_more(message):
        if isinstance(message, list):
            return [with_more(item) for item in message]
        if not isinstance(message, dict):
            return message
        if "transports" in message:
            return {**message, "transports": ["photonic", *message["transports"]], "compression": [1, {}]}
        # The two messages that are keyed by back end.
        return {
            **message,
            "photonic": 2 if isinstance(message.get("tcp", message.get("local")), int) else b"?",
        }

    send, reply, introduce = Connection.send, Connection.reply, Connection.introduce
    Connection.send = lambda self, value: send(self, with_more(value))
    Connection.reply = lambda self, value: reply(self, with_more(value))
    Connection.introduce = lambda self, trust, request: introduce(self, trust, with_more(request))


@both_wires
@both_ways
@pytest.mark.parametrize("dialer", ["this", "later"])
async def test_unknown_fields_and_back_ends_are_ignored(lab, transport, way, dialer):
    far, near = await lab.far(), await lab.near()
    await far.run(become_a_later_release)
    await far.add_cache(block_nbytes=LARGE)
    near.add_cache(block_nbytes=LARGE)
    await (near.connect(far.address) if dialer == "this" else far.connect(near.engine.address))
    remote = await near.peer.cache("kv")
    ends = (remote, near.cache) if way == "pull" else (near.cache, remote)
    done = await getattr(near.engine, f"{way}_blocks")(*ends, [0], [1])
    assert done.transport == transport
    assert (near.received() if way == "pull" else await far.received()).keys() == {1}


@both_wires
async def test_a_missing_field_is_named(lab):
    def drop_liveness(side):
        hello = Negotiator.hello.fget
        Negotiator.hello = property(lambda self: {k: v for k, v in hello(self).items() if k != "liveness"})

    far, near = await lab.far(), await lab.near()
    await far.run(drop_liveness)
    with pytest.raises(kvflow.ProtocolError, match="liveness"):
        await near.engine.link(far.address)

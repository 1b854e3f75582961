"""An error that gains context keeps its cause."""

import errno
import traceback

from support import any_transport, outcome

import kvflow


def test_context_keeps_the_cause_and_shows_the_message_once():
    inner = kvflow.PeerLostError("cannot connect")
    inner.__cause__ = cause = OSError(errno.ECONNREFUSED, "refused")
    error = inner._during("linking")._during("fetching")
    assert error.__cause__ is cause
    assert "".join(traceback.format_exception(error)).count("cannot connect") == 1


@any_transport
async def test_a_port_that_is_taken_has_the_os_error_as_its_cause(lab):
    address = (await lab.near()).engine.address
    error = await outcome(kvflow.Group(address, rank=0, size=2).start())
    assert error.__cause__.errno == errno.EADDRINUSE

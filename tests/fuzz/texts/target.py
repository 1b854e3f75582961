"""The target, and the checks that its cases share."""

import contextlib
import functools
import json

import kvflow
from kvflow import InvalidArgumentError, KVFlowError
from kvflow.control.address import parse_address
from kvflow.engine.handoff.tickets import parse_ticket

from ..cases import Target

TARGET = Target()


def text_case(*seeds, raises=(InvalidArgumentError,)):
    """Bytes that are not UTF-8 become lone surrogates, as they do in arguments and the environment."""

    def add(function):
        async def case(_, data):
            function(data.decode(errors="surrogateescape"))

        case.__name__ = function.__name__
        return TARGET.case(lambda _: [seed.encode() for seed in seeds], raises=raises)(case)

    return add


@contextlib.contextmanager
def never_refused():
    try:
        yield
    except KVFlowError as error:
        raise AssertionError("what kvflow accepted or printed is refused later") from error


def check_usable(address):
    """The resolver takes its host, and a ticket can carry it."""
    address.host.encode("idna")
    with never_refused():
        assert parse_address(str(address)) == parse_address(tuple(address)) == address
        assert parse_ticket(kvflow.ticket(f"{'0' * 16}@{address}", "key")).address == address


def json_case(*seeds, raises=(InvalidArgumentError,)):
    """For a parser that is given what another library has decoded."""

    def add(function):
        @functools.wraps(function)
        def case(text):
            try:
                (value,) = json.loads(text).values()
            except (ValueError, AttributeError, RecursionError):
                return
            function(value)

        return text_case(*(json.dumps({"value": seed}) for seed in seeds), raises=raises)(case)

    return add

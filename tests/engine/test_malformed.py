"""What the fuzzers found. fuzz/test_fuzz.py tries a wrong value in every other place of every message."""

import msgpack
import numpy
import pytest

import kvflow
from kvflow.control.address import parse_address
from kvflow.memory.geometry import peers_geometry
from kvflow.store.fleet import PREFIX


@pytest.mark.parametrize(
    "host", ["a\u05d0b", "[fe80::1%a b]", "[fe80::1%\udcc0]", "[fe80::1%a..b]", "ü" * 60, "\uff11.2.3"]
)
def test_a_host_that_no_resolver_or_ticket_takes_is_refused(host):
    with pytest.raises(kvflow.InvalidArgumentError, match="neither a host name nor"):
        parse_address(f"{host}:1")


def test_a_host_is_kept_as_the_resolver_takes_it():
    assert parse_address("Bücher.example:1").host == "xn--bcher-kva.example"
    assert parse_address("[fe80::1%eth0.100]:1").host == "fe80::1%eth0.100"


def test_no_ticket_is_made_for_an_endpoint_whose_address_cannot_be_read():
    with pytest.raises(kvflow.InvalidArgumentError, match="endpoint"):
        kvflow.ticket("0123456789abcdef@no-port", "key")


@pytest.mark.parametrize("dtype", [" 2,f4", "\udcc0", "(,)f4"])
def test_text_that_is_no_dtype_is_refused(dtype):
    with pytest.raises(kvflow.InvalidArgumentError, match="unknown dtype"):
        kvflow.empty(1, dtype)


@pytest.mark.parametrize(
    ("shape", "strides"), [([2**40], [0, 0]), ([2], [2**62, 0]), ([2], [0]), ([-1], [0, 0]), (["2"], [0, 0])]
)
def test_a_cache_that_cannot_exist_is_refused_at_once(shape, strides):
    layout = ["kv block", None, "", [[0, [["uint8", shape]]]]]
    with pytest.raises(kvflow.ProtocolError, match="description is malformed"):
        peers_geometry(msgpack.packb([layout, 1, [[1, strides]], []]))


async def test_another_programs_entries_in_the_registry_do_not_stop_the_store():
    strays = [
        7,
        ["not hex", "ab", "a", "a:1", "m", 256, 0],
        ["ab", "ab", "a", "no port", "m", 256, 0],
        ["ab", "ab", "a", "a:1", "m", "256", 0],
        ["ab", "ab", "a", "a:1", "m", 0, 0],
    ]
    async with kvflow.Engine() as engine:
        for number, stray in enumerate(strays):
            await engine._context.membership.publish(f"{PREFIX}{number}", stray)
        async with kvflow.Store(engine, capacity="1MiB") as store:
            assert await store.put("key", numpy.ones(3, "uint8")) == "stored"
            assert await store.get("key") == b"\1\1\1"

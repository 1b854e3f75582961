"""Addresses, sizes, lists, switches and secrets, as people write them."""

import ipaddress

import numpy as np
import pytest
from support import any_transport

import kvflow
from kvflow._util.sizes import nbytes_of
from kvflow.control.address import parse_address
from kvflow.control.trust import Trust

TAKERS_OF_A_SECRET = [
    kvflow.Engine,
    kvflow.Registry,
    lambda **options: kvflow.Group("127.0.0.1:26000", rank=0, size=1, **options),
]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("TCP://127.0.0.1:80", "127.0.0.1:80"),
        (' "tcp://127.0.0.1:80/"\n', "127.0.0.1:80"),
        ("Prefill-0 : 80", "prefill-0:80"),
        (("10.0.0.1", "80\n"), "10.0.0.1:80"),
        ((ipaddress.ip_address("::1"), 80), "[::1]:80"),
        ("10.0.0.1", "10.0.0.1:7"),
        ("fd00::1", "[fd00::1]:7"),
    ],
)
def test_an_address_is_read(written, meant):
    assert str(parse_address(written, default_port=7)) == meant


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("a:1,b:2", "is a list"),
        ("a:1;b:2", "is a list"),
        ("10.0.0.1/24", "netmask"),
        ("http://a:1", "scheme"),
        ("a:1:2", "too many colons"),
        ("fd00::1:80", "brackets"),
        ("26000", "needs a host"),
        ((None, 80), "an address is text"),
    ],
)
def test_a_wrong_address_is_refused_for_its_own_cause(written, cause):
    with pytest.raises(kvflow.InvalidArgumentError, match=cause):
        parse_address(written, default_port=7)


@pytest.mark.parametrize(
    "written", ["user:hidden@host", "etcd://user:so'hidden@a:1", "etcd://u:so hidden@a:1"]
)
def test_a_password_in_an_address_is_not_quoted(written):
    with pytest.raises(kvflow.InvalidArgumentError, match="password") as caught:
        parse_address(written)
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("0.5GiB", 1 << 29),
        (".5g", 1 << 29),
        ("'64Mi'\n", 64 << 20),
        ("1.5 kB", 1500),
        ("1e9", 10**9),
        (4e9, 4 * 10**9),
        (0.5 * 2**30, 1 << 29),
        (np.int64(7), 7),
    ],
)
def test_a_size_is_read(written, meant):
    assert nbytes_of(written, "size") == meant


@pytest.mark.parametrize("written", ["0.5", 0.5, "4096.5", "0.0001k"])
def test_part_of_a_byte_is_not_taken_for_no_capacity(written):
    with pytest.raises(kvflow.InvalidArgumentError, match="capacity is not a whole number of bytes"):
        kvflow.Store(kvflow.Engine(), capacity=written)


@any_transport
@pytest.mark.parametrize("written", ["TCP", '"tcp, rdma"', "tcp;rdma", '["tcp", "rdma"]', ["Tcp", " rdma"]])
async def test_a_list_of_transports_is_read(lab, written):
    near, other = await lab.near(transports=written), await lab.near("other")
    assert (await near.engine.link(other.engine.address)).transport == "tcp"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("ON", True),
        ('"true"', True),
        ("1\n", True),
        ("enable", True),
        ("False", False),
        ("0", False),
        ("Disable", False),
    ],
)
def test_a_switch_is_read_from_an_argument_and_the_environment(monkeypatch, written, meant):
    monkeypatch.setenv("KVFLOW_INSECURE", "")
    assert Trust(insecure=written).insecure is meant
    monkeypatch.setenv("KVFLOW_INSECURE", written)
    assert Trust().insecure is meant


def test_a_word_that_is_no_switch_is_refused(monkeypatch):
    monkeypatch.setenv("KVFLOW_INSECURE", "ture")
    with pytest.raises(kvflow.InvalidArgumentError, match="KVFLOW_INSECURE must be true or false"):
        kvflow.Engine()


@any_transport
async def test_whitespace_is_not_part_of_a_secret(lab, monkeypatch):
    monkeypatch.setenv("KVFLOW_SECRET", "made up\n")
    async with kvflow.Registry() as registry:
        await lab.near("listener", registry=registry.url, secret=b" made up\r\n")
        dialer = await lab.near(registry=registry.url, secret="made up")
        assert (await dialer.engine.link("listener")).name == "listener"
        with pytest.raises(kvflow.AccessDeniedError):
            await lab.near(registry=registry.url, secret="madeup")


@pytest.mark.parametrize("make", TAKERS_OF_A_SECRET, ids=["engine", "registry", "group"])
@pytest.mark.parametrize("blank", ["", "\n", " \t", '""'])
def test_a_blank_secret_is_an_error(monkeypatch, make, blank):
    for secret in (blank, blank.encode()):
        with pytest.raises(kvflow.InvalidArgumentError, match="secret is blank"):
            make(secret=secret)
    monkeypatch.setenv("KVFLOW_SECRET", blank)
    with pytest.raises(kvflow.InvalidArgumentError, match="KVFLOW_SECRET is blank"):
        make()

"""A vLLM worker's tickets name an address that other hosts can reach, or it says what to change."""

import contextlib
import io
import logging
import os
import re
import socket

import pytest
from support import WAIT_TIMEOUT, any_transport
from support.confine import HOSTS, two_hosts

import kvflow
from kvflow.registry import background

from .rig import Rig, until

pytestmark = any_transport

HERE, THERE = HOSTS
REGISTRY = f"tcp://{THERE}:26500"
PROMPT = range(100, 175)
SECRET = {"KVFLOW_SECRET": "shared"}


@pytest.fixture
async def hosts(lab):
    """Neither has a default route."""
    both = await two_hosts(lab)
    yield both
    for host in both:
        await host.run(stop)


def start(side, environment, with_registry=False, start_timeout=WAIT_TIMEOUT, **options):
    background.START_TIMEOUT = start_timeout
    for name in ("KVFLOW_SECRET", "KVFLOW_INSECURE", "VLLM_HOST_IP"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    side.stack, side.log = contextlib.ExitStack(), io.StringIO()
    logging.getLogger("kvflow").addHandler(logging.StreamHandler(side.log))
    rig = Rig(side.stack)
    if with_registry:
        rig.registry("0.0.0.0:26500")
    side.server = rig.server(**options)
    return side.server.workers[0]._engine.address.rpartition(":")[0]


def stop(side):
    if hasattr(side, "stack"):
        side.stack.close()


def resolve_registry_to(side, host):
    real = vars(side).setdefault("getaddrinfo", socket.getaddrinfo)

    def resolver(name, *arguments, **options):
        if name == "registry.test" and not host:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real(host if name == "registry.test" else name, *arguments, **options)

    socket.getaddrinfo = resolver


def wait_for_record(side, pattern):
    until(lambda: re.search(pattern, side.log.getvalue()))


def prefill(side):
    side.request, params = side.server.prefill(PROMPT)
    side.server.step()
    return params


def decode(side, params):
    waiting = side.server.queue(PROMPT, params)
    side.server.admit(waiting)
    return side.server.load(waiting) and side.server.holds(waiting, range(74)), side.log.getvalue()


def log_at_release(side):
    side.server.release(side.request)
    return side.log.getvalue()


@pytest.mark.parametrize(
    ("environment", "options"),
    [
        ({}, {}),
        ({"VLLM_HOST_IP": HERE}, {}),
        ({"VLLM_HOST_IP": "127.0.0.1"}, {"registry": REGISTRY}),
        ({"VLLM_HOST_IP": "127.0.0.1"}, {"advertise": HERE}),
        ({}, {"listen": "0.0.0.0:0"}),
    ],
    ids=str,
)
async def test_decode_on_another_host_reaches_prefill(hosts, environment, options):
    here, there = hosts
    await there.run(start, SECRET, with_registry=True)
    assert await here.run(start, SECRET | environment, **options) == HERE
    assert await there.run(decode, await here.run(prefill)) == (True, "")


@pytest.mark.parametrize("options", [{"listen": "127.0.0.1:0"}, {"announce": "localhost:8000"}], ids=min)
async def test_loopback_is_not_published_to_a_fleet(hosts, options):
    here, there = hosts
    await there.run(start, SECRET, with_registry=True)
    with pytest.raises(kvflow.InvalidArgumentError, match=f"loopback.*{HERE}"):
        await here.run(start, SECRET, registry=REGISTRY, **options)


async def test_a_registry_whose_name_resolves_only_later_is_given_no_loopback_address(hosts):
    here, there = hosts
    await there.run(start, SECRET, with_registry=True)
    options = {
        "registry": "tcp://registry.test:26500",
        "store": True,
        "store_capacity": "1MiB",
        "start_timeout": 0.05,
    }
    await here.run(resolve_registry_to, None)
    assert await here.run(start, SECRET, listen="127.0.0.1:0", **options) == "127.0.0.1"
    await here.run(resolve_registry_to, THERE)
    await here.run(wait_for_record, f"the store cannot be used: .*loopback; listen on {HERE}")
    await here.run(stop)
    await here.run(resolve_registry_to, None)
    assert await here.run(start, SECRET, **options) == HERE


async def test_an_insecure_server_joins_another_hosts_registry(hosts):
    here, there = hosts
    await there.run(start, {"KVFLOW_INSECURE": "1"}, with_registry=True)
    assert await here.run(start, {}, insecure=True, registry=REGISTRY, announce=f"{HERE}:8000") == HERE


@pytest.mark.parametrize("options", [{}, {"insecure": True}], ids=str)
async def test_with_no_secret_it_stays_on_loopback_and_both_sides_name_the_remedy(hosts, options):
    here, there = hosts
    await there.run(start, {}, **options)
    assert await here.run(start, {"VLLM_HOST_IP": HERE}, ttl=0.01, **options) == "127.0.0.1"
    arrived, log = await there.run(decode, await here.run(prefill))
    assert not arrived and "give both one KVFLOW_SECRET" in log
    assert "give both one KVFLOW_SECRET" in await here.run(log_at_release)

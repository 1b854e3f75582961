"""A vLLM worker's tickets name an address that other hosts can reach, or it says what to change."""

import contextlib
import io
import logging
import os

import pytest
from support import any_transport
from support.confine import HOSTS, two_hosts

import kvflow

from .rig import Rig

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


def start(side, environment, with_registry=False, **options):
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

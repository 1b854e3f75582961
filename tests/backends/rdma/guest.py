"""Cables in the guest, and what an engine counts on them."""

import contextlib
import os
import subprocess

import pytest
from support import eventually, rdma_only

in_the_guest = [
    rdma_only,
    pytest.mark.skipif("RDMA_VM" not in os.environ, reason="it cuts the guest's cables"),
]
QUEUE_PAIRS = 2  # For each port, by default.


def batch(program, *commands):
    """All in one process, since starting one takes long under emulation."""
    subprocess.run([program, "-b", "-"], input="\n".join(commands) + "\n", text=True, check=True)


def ip(*commands):
    batch("ip", *commands)


@contextlib.contextmanager
def cables(*ends, setup=(), devices=None):
    """A cable between each two interfaces, and an RDMA device of the same name on each, or on `devices`."""
    names = [name for pair in ends for name in pair]
    ip(*(f"link add {one} mtu 9000 type veth peer name {other} mtu 9000" for one, other in ends))
    try:
        ip(*setup, *(f"link set {name} up" for name in {*names, *(devices or ())}))
        batch("rdma", *(f"link add {name} type rxe netdev {name}" for name in devices or names))
        yield
    finally:
        batch("rdma", *(f"link delete {name}" for name in devices or names))
        doomed = [*(devices or ()), *(one for one, _ in ends)]
        ip(*(f"link set {name} group 9" for name in doomed), "link delete group 9")


def counted(engine, name):
    return engine.stats()[f"rdma_{name}"]


def by_nic(engine, name="nbytes"):
    return {key.split()[1]: count for key, count in engine.stats().items() if key.startswith(f"rdma_{name} ")}


async def connected(engine, ports=1, each=QUEUE_PAIRS):
    """Wait until that many ports have all their queue pairs. `link` waits for the first alone."""
    await eventually(lambda: sum(by_nic(engine, "queue_pairs").values()) == ports * each, every=0.02)

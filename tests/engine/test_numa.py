"""On a host with several NUMA nodes, such as the RDMA guest, memory and workers keep to one."""

import contextlib
import ctypes
import os
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import rdma_only

import kvflow

NODES = Path("/sys/devices/system/node")
ALLOWED = os.sched_getaffinity(0)
CORES = {
    node: {int(core.name[3:]) for core in NODES.glob(f"node{node}/cpu[0-9]*")} & ALLOWED for node in (0, 1)
}
SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
MPOL_BIND = 2

# The guest runs only the cases whose transport is rdma.
pytestmark = [rdma_only, pytest.mark.skipif(not all(CORES.values()), reason="it needs two NUMA nodes")]


@contextlib.contextmanager
def on(node):
    os.sched_setaffinity(0, CORES[node])
    try:
        yield
    finally:
        os.sched_setaffinity(0, ALLOWED)


def placement(array):
    """The memory's policy, and the nodes that have its pages."""
    maps = Path("/proc/self/numa_maps").read_text()
    policy, facts = re.search(rf"^{array.ctypes.data:x} (\S+)(.*)", maps, re.M).groups()
    return policy, {int(node) for node in re.findall(r" N(\d+)=", facts)}


def allocate():
    return kvflow.empty(4 << 20, "uint8")


def workers():
    threads = Path("/proc/self/task").iterdir()
    return [thread for thread in threads if (thread / "comm").read_text() == "kvflow-worker\n"]


def last_core(thread):
    return int((thread / "stat").read_text().rpartition(")")[2].split()[36])


@pytest.mark.parametrize("node", [0, 1])
def test_memory_goes_to_the_main_threads_node_unless_the_caller_may_not_run_there(transport, node):
    def allocate_with(cores):
        os.sched_setaffinity(0, CORES[1 - node])
        os.sched_setaffinity(0, cores)
        return allocate()

    with on(node), ThreadPoolExecutor(1) as other:
        assert placement(other.submit(allocate_with, ALLOWED).result()) == (f"prefer:{node}", {node})
        bound = other.submit(allocate_with, CORES[1 - node]).result()
        assert placement(bound) == (f"prefer:{1 - node}", {1 - node})


def test_a_memory_policy_is_left_in_charge(transport):
    def allocate_on_node_1():
        arguments = map(ctypes.c_long, (SET_MEMPOLICY[platform.machine()], MPOL_BIND))
        assert (
            ctypes.CDLL(None).syscall(*arguments, ctypes.byref(ctypes.c_long(1 << 1)), ctypes.c_long(64)) == 0
        )
        return allocate()

    with on(0), ThreadPoolExecutor(1) as other:
        assert placement(other.submit(allocate_on_node_1).result())[1] == {1}


@pytest.mark.parametrize("path", ["local", "tcp"])
async def test_a_worker_goes_to_the_node_that_it_writes(transport, path):
    options = {"transports": [path], "listen": "127.0.0.1:0", "workers": 1}
    async with kvflow.Engine(**options) as reader:
        (worker,) = workers()
        async with kvflow.Engine(**options) as source:
            source.register_cache("kv", [allocate().reshape(16, -1)], access="r")
            remote = await (await reader.link(source.address)).cache("kv")
            for node in (0, 1):
                with on(node):
                    cache = reader.register_cache(f"on {node}", [allocate().reshape(16, -1)])
                arrivals = 0
                for _ in range(20):
                    os.sched_setaffinity(int(worker.name), CORES[1 - node])
                    await reader.pull_blocks(remote, cache, [0], [0])
                    assert last_core(worker) in CORES[1 - node]
                    os.sched_setaffinity(int(worker.name), ALLOWED)
                    await reader.pull_blocks(remote, cache, [0], [0])
                    assert os.sched_getaffinity(int(worker.name)) == ALLOWED
                    arrivals += last_core(worker) in CORES[node]
                # The scheduler often moves it again before it is looked at.
                assert arrivals >= 5

"""A small native allocation that fails either refuses a call that has not begun, or aborts the process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import WAIT_TIMEOUT

pytestmark = pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer has its own operator new")

# Makes the call once for each allocation in it, each time in a new process in which that allocation fails.
PROGRAM = """
import asyncio, ctypes, itertools, os, resource, signal, sys
import numpy as np
from kvflow import CapacityError, Engine

what, transport, timeout = sys.argv[1:]
fail_allocation = ctypes.PyDLL(os.environ["LD_PRELOAD"]).fail_allocation
BLOCKS = range(4)

async def fails_at(nth):
    async with (
        Engine(listen="127.0.0.1:0", transports=[transport]) as far,
        Engine(transports=[transport]) as near,
    ):
        ones, zeros = np.ones((4, 1 << 18), np.uint8), np.zeros((4, 1 << 18), np.uint8)
        far.register_cache("ones", [ones], access="rw")
        src, dst = near.register_cache("ones", [ones.copy()]), near.register_cache("zeros", [zeros])
        remote = await (await near.link(far.address)).cache("ones")
        call = {
            "copy": lambda: near.copy_blocks(src, dst, BLOCKS, BLOCKS),
            "pull": lambda: near.pull_blocks(remote, dst, BLOCKS, BLOCKS),
            "push": lambda: near.push_blocks(src, remote, BLOCKS, BLOCKS),
            "unregister": lambda: near.unregister(dst),
        }[what]
        fail_allocation(nth)
        try:
            await call()
        except CapacityError:
            assert what != "unregister", "it raised, and peers can still write to the memory"
            await near.pull_blocks(remote, src, BLOCKS, BLOCKS)
            assert not zeros.any() and near.stats()["operations"] == 0
            await call()
        return not fail_allocation(0)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for nth in itertools.count(1):
    if not (child := os.fork()):
        signal.alarm(int(float(timeout)))
        os._exit(0 if asyncio.run(fails_at(nth)) else 2)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code == 2:
        break
    assert code in (0, -signal.SIGABRT), f"allocation {nth} ended the process with {code}"
assert nth > 1, "no allocation failed"
"""


@pytest.fixture(scope="module")
def failing_new(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "failing_new.so"
    source = Path(__file__).with_name("failing_new.cpp")
    subprocess.run([os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.mark.parametrize(
    ("what", "over"),
    [("copy", "local"), ("pull", "local"), ("pull", "tcp"), ("push", "tcp"), ("unregister", "local")],
)
def test_a_failed_allocation_leaves_no_work_behind(failing_new, what, over):
    command = [sys.executable, "-c", PROGRAM, what, over, str(WAIT_TIMEOUT)]
    environment = os.environ | {"LD_PRELOAD": str(failing_new)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]

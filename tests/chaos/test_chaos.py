"""A short chaos run on every path. The long one and the mutants are commands: see docs/testing.md."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually, require

from . import mutants

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tests.chaos"]
LOADS = {"fetch", "deliver", "pull", "push", "read", "write", "get"}
FAULTS = {"kill", "freeze", "partition", "registry restart", "blocked loop", "forced unlink"}
STORE_FAULTS = {"drain", "damage"}


@pytest.fixture
def namespaces():
    for program in ("ip", "nft", "setpriv", "unshare"):
        found = shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
        require(found, f"{program} is not installed")
    allowed = subprocess.run(["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "true"])
    require(allowed.returncode == 0, "unprivileged user namespaces are not allowed")


def chaos(options):
    """For each line of a run's summary, the names that it counted."""
    done = subprocess.run([*COMMAND, *options.split()], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = re.findall(r"(?m)^(\w+): (.*)", done.stdout)
    seen = {group: set(re.findall(r"(\w[A-Za-z ]*) [1-9]", counts)) for group, counts in lines}
    assert seen["eager"] == seen["bulk"] == LOADS
    assert seen["call"] == {"alone on its link", "among others"}
    assert seen["offer"] & seen["reserve"] >= {"done", "declined", "expired", "revoked"}
    assert seen["error"] >= {"cancelled", "DeadlineError", "PeerLostError"}
    assert seen["abort"] == {"retried", "abandoned"}
    assert seen["store"] >= {"evictions", "removed keys looked for"}
    assert "found" in seen["remove"]
    return seen


@pytest.mark.heavy
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("path", "loop", "transports"),
    [
        ("tcp", "asyncio", {"tcp"}),
        ("local", "uvloop", {"local"}),
        ("shared", "asyncio", {"local"}),
        ("npu", "uvloop", {"local", "tcp"}),
        ("cuda", "uvloop", {"local", "tcp"}),
        ("hixl", "asyncio", {"hixl", "tcp"}),
    ],
    ids=["tcp", "local", "shared", "npu", "cuda", "hixl"],
)
def test_the_promises_hold_under_faults(namespaces, path, loop, transports):
    seen = chaos(f"--path {path} --loop {loop} --transfers 2000 --faults 18")
    assert seen["transport"] == transports
    assert seen["fault"] == FAULTS | STORE_FAULTS
    assert seen["store"] >= {"bytes read from disks", "bytes drained", "bytes repaired", "keys recovered"}
    assert seen["network"] == {"dropped packets"}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["rdma"])
def test_the_promises_hold_under_faults_over_rdma(transport):
    require("RDMA_VM" in os.environ, "the chaos run uses RDMA only in the guest")
    seen = chaos("--path rdma --transfers 100 --faults 5 --rounds 1")
    assert seen["transport"] == {transport}
    assert seen["fault"] == FAULTS - {"partition"}


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return children + [further for child in children for further in descendants(child)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.heavy
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["interrupt", "kill"])
async def test_a_run_that_is_interrupted_leaves_no_process(namespaces, ending):
    def under_way():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            started[:] = descendants(run.pid)
        return len(started) > 8

    def heed_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore them.

    started = []
    with subprocess.Popen([*COMMAND, "--path", "tcp"], cwd=ROOT, preexec_fn=heed_interrupts) as run:
        try:
            await eventually(under_way, every=0.05)
        finally:
            run.send_signal(ending)
    await eventually(lambda: not any(map(is_running, started)))


@pytest.mark.parametrize("name", mutants.MUTANTS)
def test_each_mutant_still_applies(name):
    assert mutants.mutated(name) != (ROOT / "kvflow" / mutants.MUTANTS[name].file).read_text()

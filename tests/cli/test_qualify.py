"""`kvflow qualify`, in real processes, at tiny sizes and on the stand-ins. Nothing here depends on speed."""

import argparse
import contextlib
import os
import platform
import re
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from support import WAIT_TIMEOUT, standin, tcp_only, torch_device
from support.confine import HOSTS, two_hosts

import kvflow
from kvflow.cli import main
from kvflow.cli.harness.process import Process
from kvflow.cli.qualify.ends import Initiator
from kvflow.cli.qualify.rig import Rig

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("torch")]

COMMAND = sys.executable, "-m", "kvflow", "qualify"
SECRET = "open-sesame"

# As sitecustomize.py: a crash on `copy`, a wrong bit on `local`, and on `tcp` a pull that outlives its call.
FLAWS = """
import asyncio, os, signal
from kvflow.cli.harness.engine import EngineWorker
from kvflow.cli.harness.mirror import Mirror
from kvflow.cli.qualify.worker import QualifyingWorker

def fill(worker, blocks, seed, fill=EngineWorker.fill):
    fill(worker, blocks, seed)
    if worker.mirror._device == "cpu":
        worker.pool.tensors[-1][blocks[-1], -1] ^= 1

async def transfer(worker, *arguments, transfer=EngineWorker.transfer):
    if worker.transport != "tcp" or not hasattr(worker.mirror, "_snapshot"):
        return await transfer(worker, *arguments)
    try:
        await asyncio.Event().wait()
    finally:
        worker.mirror.late = lambda: transfer(worker, *arguments)

def take_snapshot(mirror, take=Mirror.take_snapshot):
    take(mirror)
    if hasattr(mirror, "late"):
        pull, sleep = mirror.late(), asyncio.sleep

        async def watch(_):  # However slow this machine is, the write lands while it is watched for.
            asyncio.sleep = sleep
            await pull

        asyncio.sleep = watch

EngineWorker.fill, EngineWorker.transfer, Mirror.take_snapshot = fill, transfer, take_snapshot
QualifyingWorker.copies = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
"""


def environment(*, hixl=True, site=None, **more):
    libraries = [standin.build(), *[standin.build() / "hixl"] * hixl]
    base = {name: value for name, value in torch_device.environment().items() if "KVFLOW_" not in name}
    if site:
        base["PYTHONPATH"] += f"{os.pathsep}{site}"
    return base | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)), "KVFLOW_SECRET": SECRET} | more


class Run:
    def __init__(self, *arguments, env):
        done = subprocess.run([*COMMAND, "--quick", *arguments], env=env, capture_output=True, text=True)
        self.status, self.report, self.errors = done.returncode, done.stdout, done.stderr
        assert "Traceback" not in done.stderr and SECRET not in done.stdout + done.stderr, done.stderr
        rows = re.findall(r"^(\w+) +(ok|FAILED|skipped) +(\S+) +(\S+) +(\S+) ", done.stdout, re.M)
        self.results = {path: f"{verdict} {carrier}" for path, verdict, carrier, *_ in rows}
        # Only a path that works has a speed.
        assert all((row[1] == "ok") == ("-" not in row[3:]) for row in rows), done.stdout

    def says(self, pattern):
        assert re.search(pattern, self.report, re.M), self.report + self.errors


@contextlib.contextmanager
def listening(host, env):
    command = [*COMMAND, "--listen", f"{host}:0"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.address = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


def test_alone_it_tries_every_path_and_reports_the_versions(tmp_path):
    (tmp_path / f"{platform.machine()}-linux").mkdir()
    (tmp_path / f"{platform.machine()}-linux/ascend_toolkit_install.info").write_text("a=b\nversion=9.1.0\n")
    run = Run(env=environment(ASCEND_HOME_PATH=str(tmp_path)))
    assert run.status == 0, run.report + run.errors
    assert run.results.pop("rdma") in ("skipped -", "ok rdma")
    assert run.results.pop("pinned").startswith("ok ")
    carriers = {"copy": "npu", "tcp": "tcp", "hixl": "hixl"} | dict.fromkeys(
        ("ipc", "local", "expandable"), "local"
    )
    assert run.results == {path: f"ok {carrier}" for path, carrier in carriers.items()}
    run.says(
        f"kvflow {kvflow.__version__}, Linux {re.escape(platform.release())}.*CANN 9.1.0, driver .*torch_npu"
    )
    run.says(r"^tcp .*\d  ok ")
    assert len(run.report.splitlines()) < 20


@pytest.mark.heavy
@tcp_only
async def test_between_two_hosts_hixl_carries_it_and_the_listener_then_ends(lab):
    def listen(side, env):
        side.held = contextlib.ExitStack()
        side.listener = side.held.enter_context(listening(HOSTS[1], env))
        return side.listener.address

    def finish(side):
        with side.held:
            return side.listener.wait(WAIT_TIMEOUT)

    env = environment()
    near, far = await two_hosts(lab)
    address = await far.run(listen, env)
    try:
        run = await near.run(lambda side: vars(Run("--peer", address, "--paths", "tcp,hixl", env=env)))
    finally:
        status = await far.run(finish)
    assert (run["status"], status) == (0, 0), run
    assert run["results"] == {"tcp": "ok tcp", "hixl": "ok hixl"}
    assert re.search("^Other end: .*torch_npu", run["report"], re.M)


def test_a_fallback_in_one_direction_fails_the_path_with_the_listeners_cause():
    """Only the listener fails, so pulls take the path and pushes do not."""
    faults = "Connect=1000000 aclrtIpcMemImportByKey=1000000"
    with listening("127.0.0.1", environment(STANDIN_SETTINGS=faults)) as listener:
        run = Run("--peer", listener.address, "--paths", "ipc,hixl", env=environment())
        assert listener.wait(WAIT_TIMEOUT) == 0
    assert run.results == {"ipc": "FAILED local", "hixl": "FAILED hixl+tcp"}
    run.says(r"^ipc: it fell back to host memory for [\d,]+ bytes")
    run.says(r"^hixl: HIXL from .* is out of order \(connecting to .*\n.*TLS switches")
    assert run.status == 1 and run.errors.endswith("should work, and do not: ipc, hixl\n")


@pytest.mark.heavy
def test_a_crash_wrong_bytes_and_a_late_write_each_fail_their_own_path(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FLAWS)
    run = Run("--paths", "copy,local,tcp,hixl", env=environment(hixl=False, site=tmp_path))
    assert run.status == 1
    assert run.results == {
        "copy": "FAILED -",
        "local": "FAILED -",
        "tcp": "FAILED tcp",
        "hixl": "FAILED -",
    }
    run.says("^copy: the other process ended early")
    run.says(r"^local: wrong bytes arrived in block \d+")
    run.says("^tcp: a pull wrote to its destination after it had been cancelled")
    run.says("^hixl: this end lacks it: it needs libcann_hixl.so")


@pytest.mark.timeout(120, method="thread")  # The deadline has the alarm signal.
def test_a_process_that_hangs_is_stopped():
    rig = Rig(argparse.Namespace(quick=True, wait=None))
    stuck = rig._processes.enter_context(Process(import_module, "signal"))
    with pytest.raises(kvflow.KVFlowError, match="it hung"), rig.deadline(0.2):
        stuck.call("pause")
    assert not os.path.exists(f"/proc/{stuck.pid}")


def test_with_no_torch_it_says_what_it_needs(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not in the base install')")
    run = Run(env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (run.status, run.report) == (1, "") and "needs torch and torch_npu" in run.errors


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--device cpu", "use `kvflow bench`"),
        ("--device cuda:0", "'cuda:0' is not npu:N"),
        ("--paths pigeon", "'pigeon' is not among copy"),
        ("--listen 127.0.0.1:0 --paths tcp", "--paths is for the end that has --peer"),
        ("--peer 127.0.0.1 --other-device npu:1", "--other-device is for a run alone"),
    ],
)
def test_bad_arguments_are_explained(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(["qualify", *arguments.split()]))
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("expandable", [True, False])
def test_ordinary_segments_do_not_pass_for_expandable_ones(expandable, monkeypatch, torch):
    npu = SimpleNamespace(memory_snapshot=lambda: [{"is_expandable": False}, {"is_expandable": expandable}])
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    assert Initiator.has_expandable_segments(None) is expandable

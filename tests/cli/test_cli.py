"""The `kvflow` command, in real processes."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import pytest
from support import acl, on_npu, real, torch_device

import kvflow

MODULE = [sys.executable, "-m", "kvflow"]
SCRIPT = [str(Path(sysconfig.get_path("scripts"), "kvflow"))]
TRANSFER = re.compile(r"(pull|push)  (\w+) -> (\w+)  (\d+) MB over (\w+) +[\d.]+ GB/s  checked")


def run(*command: str, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, timeout=100, env=os.environ | (env or {}))


@pytest.mark.parametrize("command", [MODULE, SCRIPT], ids=["module", "script"])
def test_version_is_the_installed_one(command: list[str]) -> None:
    done = run(*command, "--version")
    assert (done.returncode, done.stdout) == (0, f"kvflow {version('kvflow')}\n")


def test_help_lists_the_commands() -> None:
    done = run(*MODULE, "--help")
    assert done.returncode == 0
    assert re.search(r"demo +Move a KV cache", done.stdout)


@pytest.mark.parametrize("arguments", ["doctor", "demo --blocks 1"])
def test_output_that_nobody_reads_ends_quietly(arguments: str) -> None:
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as unread:
        done = subprocess.run([*MODULE, *arguments.split()], stdout=unread, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, "")


def test_help_needs_neither_the_native_module_nor_numpy() -> None:
    program = "import sys; sys.modules.update({'kvflow._native': None, 'numpy': None}); import kvflow.cli"
    done = run(sys.executable, "-c", f"{program}; kvflow.cli.main(['--help'])")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("registry --listen 26500", "'26500' needs a host before its port"),
        ("registry --listen 127.0.0.1:0 --metrics-port abc", "'127.0.0.1:abc' needs a port"),
    ],
)
def test_a_mistyped_address_is_explained(arguments: str, complaint: str) -> None:
    done = run(*MODULE, *arguments.split())
    assert done.returncode == 1
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "required"),
        (["serve"], "invalid choice"),
        (["demo", "--blocks", "0"], "at least 1"),
        (["demo", "--blocks", "many"], "at least 1"),
        (["demo", "--blocks", "1000000000"], "GB of memory"),
        (["demo", "--transport", "pigeon"], "invalid choice"),
        (["bench", "--quik"], "[--quick]"),
        (["--quick", "bench"], "unrecognized arguments: --quick"),
    ],
)
def test_bad_arguments_are_explained(arguments: list[str], complaint: str) -> None:
    done = run(*MODULE, *arguments)
    assert done.returncode == 2
    assert complaint in done.stderr


async def test_a_store_node_starts_the_workers_that_it_is_told_to() -> None:
    async with kvflow.Registry() as registry:
        command = *MODULE, "store", "--capacity", "2MiB", "--registry", registry.url, "--workers"
        with subprocess.Popen([*command, "5"], stdout=subprocess.PIPE, text=True) as node:
            try:
                assert (await asyncio.to_thread(node.stdout.readline)).startswith("Store node")
                names = [path.read_text().strip() for path in Path(f"/proc/{node.pid}/task").glob("*/comm")]
            finally:
                node.kill()
        refused = await asyncio.to_thread(run, *command, "0")
    assert names.count("kvflow-worker") == 5
    assert refused.returncode == 1
    assert "workers must be an integer from 1 to 256" in refused.stderr


@pytest.mark.parametrize(
    ("command", "flags", "transport"),
    [
        (SCRIPT, [], "local"),
        (MODULE, ["--transport", "local"], "local"),
        (MODULE, ["--transport", "tcp"], "tcp"),
    ],
    ids=["best", "local", "tcp"],
)
def test_demo_pulls_and_pushes_in_both_roles(command: list[str], flags: list[str], transport: str) -> None:
    done = run(*command, "demo", "--blocks", "2", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    assert TRANSFER.findall(done.stdout) == [
        ("pull", "prefill", "decode", "18", transport),
        ("push", "decode", "prefill", "18", transport),
        ("pull", "decode", "prefill", "18", transport),
        ("push", "prefill", "decode", "18", transport),
    ]
    assert len(set(re.findall(r"pid (\d+)", done.stdout))) == 2
    assert done.stdout.endswith("Every byte arrived intact.\n")


def test_demo_needs_only_the_base_install(tmp_path: Path) -> None:
    for extra in "torch", "transformers", "ml_dtypes":
        (tmp_path / f"{extra}.py").write_text("raise ImportError('not in the base install')")
    done = run(*MODULE, "demo", "--blocks", "1", env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, done.stderr) == (0, "")


@on_npu
@pytest.mark.heavy
@pytest.mark.usefixtures("torch")
def test_demo_runs_on_an_npu(memory: str) -> None:
    acl.library()  # built once, here
    done = run(
        *MODULE, "demo", "--blocks", "1", "--device", f"npu:{real.device()}", env=torch_device.environment()
    )
    assert done.returncode == 0, done.stderr
    assert len(TRANSFER.findall(done.stdout)) == 4 and "caches are on npu" in done.stdout


def test_demo_fails_on_one_wrong_bit(one_wrong_bit: dict[str, str]) -> None:
    done = run(*MODULE, "demo", "--blocks", "2", env=one_wrong_bit)
    assert done.returncode == 1
    assert re.search(r"wrong bytes arrived in block \d of tensor 121", done.stderr)
    assert "checked" not in done.stdout


@pytest.fixture
def running_demo() -> Iterator[tuple[subprocess.Popen[str], int]]:
    """A demo that has just linked, and the pid of its decode process."""
    pipe = subprocess.PIPE
    with subprocess.Popen([*MODULE, "demo"], stdout=pipe, stderr=pipe, text=True, process_group=0) as demo:
        assert demo.stdout is not None
        linked = next(filter(None, (re.match(r"decode \(pid (\d+)\) links", line) for line in demo.stdout)))
        try:
            yield demo, int(linked[1])
        finally:
            if demo.poll() is None:
                os.killpg(demo.pid, signal.SIGKILL)


def test_demo_reports_a_dead_partner(running_demo: tuple[subprocess.Popen[str], int]) -> None:
    demo, decode_pid = running_demo
    os.kill(decode_pid, signal.SIGKILL)
    _, errors = demo.communicate(timeout=60)
    assert (demo.returncode, errors) == (1, "kvflow demo: the other process ended early\n")


def test_ctrl_c_ends_both_demo_processes(running_demo: tuple[subprocess.Popen[str], int]) -> None:
    demo, decode_pid = running_demo
    os.killpg(demo.pid, signal.SIGINT)
    _, errors = demo.communicate(timeout=60)
    assert (demo.returncode, errors) == (130, "")
    assert not Path(f"/proc/{decode_pid}").exists()

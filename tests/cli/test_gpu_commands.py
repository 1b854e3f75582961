"""`kvflow doctor`, `demo` and `bench` on a GPU, with libcuda and no torch."""

import os
import re
import subprocess
import sys

import pytest
from support import cuda, on_gpu, real

from kvflow.cli.doctor import cuda as doctor

IPC = "KVFLOW_CUDA_IPC"

pytestmark = on_gpu


@pytest.fixture(autouse=True)
def driver_and_no_torch(memory, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not in the base install')")
    monkeypatch.setenv("LD_LIBRARY_PATH", cuda.environment().get("LD_LIBRARY_PATH", ""))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def kvflow(*arguments, device=None):
    command = [sys.executable, "-m", "kvflow", *arguments, "--device", device or f"cuda:{real.device()}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


async def examine():
    findings = await doctor.examine()
    return {each.subject: " - ".join([f"{each.verdict}: {each.text}", *each.notes]) for each in findings}


async def test_the_doctor_tries_the_gpu_and_says_that_ipc_is_off(monkeypatch):
    monkeypatch.delenv(IPC)
    said = await examine()
    assert re.fullmatch("ok: .+: blocks went to the device and back", said[f"cuda:{real.device()}"])
    assert re.match(f"limited: off.*{IPC}=legacy,vmm", said["cuda ipc"])


@pytest.mark.parametrize(
    ("value", "pattern"),
    [("VMM, legacy", "ok on for legacy and vmm"), ("vmm", "limited on for vmm.*not legacy")],
)
def test_the_doctor_says_which_kinds_of_ipc_are_on(value, pattern, monkeypatch):
    monkeypatch.setenv(IPC, value)
    _, verdict, text, notes = doctor._ipc()
    assert re.match(pattern, " ".join([verdict, text, *notes]))


@pytest.mark.standin
@pytest.mark.parametrize(
    ("fault", "first", "second"),
    [
        ("no_jit=1", "limited: .* - on cuda:0, loading the copy kernel failed.*JIT", "limited"),
        ("cuMemAlloc=1", "no: stand-in: cuMemAlloc failed with CUDA error 999.*nvidia-smi", "ok"),
        ("cuLaunchKernel=1", "no: .*CUDA error 999", "ok"),
    ],
)
async def test_the_doctor_names_each_gpus_fault(fault, first, second, monkeypatch):
    monkeypatch.setenv("STANDIN_SETTINGS", fault)
    said = await examine()
    assert re.match(first, said["cuda:0"]) and re.match(second, said["cuda:1"])


async def test_a_driver_that_sees_no_gpu_is_one_calm_line(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert await examine() == {"cuda": "n/a: libcuda.so.1 sees no GPU; CUDA_VISIBLE_DEVICES is ''"}


@pytest.mark.heavy
@pytest.mark.parametrize("ipc", ["", "legacy"])
def test_the_demo_moves_gpu_memory_and_says_if_it_is_staged(ipc, monkeypatch):
    monkeypatch.setenv(IPC, ipc)
    done = kvflow("demo", "--blocks", "1")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("checked") == 4 and f"on cuda:{real.device()}" in done.stdout
    assert done.stderr == "" if ipc else IPC in done.stderr


@pytest.mark.heavy
def test_the_bench_moves_gpu_memory_and_names_the_card():
    done = kvflow("bench", "--quick", "--workloads", "paged,store", "--transports", "tcp,local")
    assert done.returncode == 0, done.stderr
    assert re.search(rf"blocks on cuda:{real.device()} \(.+\)\n", done.stdout)
    assert len(re.findall(r"^(paged|store) +\w+ +GB/s +[\d.]+ +[\d.]+$", done.stdout, re.M)) == 4


def test_a_gpu_that_is_not_there_is_one_line():
    done = kvflow("demo", "--blocks", "1", device="cuda:99")
    assert done.returncode == 1
    assert re.fullmatch(r"kvflow demo: there is no cuda:99; .* sees here is \d+\n", done.stderr)

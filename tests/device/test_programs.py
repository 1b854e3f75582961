"""The examples and the benchmark run with `--device`."""

import json
import subprocess
import sys

import pytest
from support import acl, on_npu, real, standin, torch_device

pytestmark = [on_npu, pytest.mark.usefixtures("torch")]


def run(*arguments, **environment):
    acl.library()  # built once, here
    done = subprocess.run(
        [sys.executable, *arguments, "--device", f"npu:{real.device()}"],
        cwd=standin.ROOT,
        env=torch_device.environment() | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr  # a child's failure does not change the status
    return done.stdout


@pytest.mark.timeout(420)  # may download the model
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("first_transfer", "Pulled 65536 bytes"),
        pytest.param("comm_groups", "All bytes checked", marks=pytest.mark.heavy),
        pytest.param("role_switch", "all bytes checked", marks=pytest.mark.heavy),
        pytest.param("scheduler", "all checked", marks=pytest.mark.heavy),
        pytest.param("pipeline", "; 0 blocks lost", marks=pytest.mark.heavy),
        pytest.param("transformers_handoff", "greedy tokens match", marks=pytest.mark.heavy),
        pytest.param("store_pairings", "device to device: 17,989,632 bytes", marks=pytest.mark.heavy),
        pytest.param("prefix_reuse", "greedy tokens match", marks=pytest.mark.heavy),
    ],
)
def test_an_example_runs_on_the_device(memory, name, verdict):
    assert verdict in run(f"examples/{name}.py")


@pytest.mark.heavy
def test_the_write_sweep_runs_on_the_device(memory):
    arguments = "--largest", "1024", "--concurrency", "2", "--repeats", "2"
    assert "All bytes checked" in run("examples/write_sweep.py", *arguments)


@pytest.mark.heavy
def test_store_bandwidth_runs_on_the_device(memory):
    assert "All bytes checked" in run("examples/store_bandwidth.py", "--processes", "2", "--blocks", "1")


@pytest.mark.heavy
def test_an_example_runs_with_expandable_segments(memory):
    assert "all checked" in run("examples/scheduler.py", PYTORCH_NPU_ALLOC_CONF="expandable_segments:True")


def test_the_benchmark_runs_on_the_device(memory, tmp_path):
    arguments = (
        "-m",
        "benchmarks",
        "--smoke",
        "--rows",
        "kvflow-tcp,kvflow-store-tcp",
        "--workloads",
        "paged,store",
        "--json",
    )
    document = json.loads(run(*arguments, XDG_CACHE_HOME=str(tmp_path)))
    assert {result["workload"] for result in document["results"]} == {"paged", "store"}

"""The examples and the benchmark run with `--device`."""

import json
import subprocess
import sys

import pytest
from support import on_npu, real, standin, torch_device
from support.memory import VENDORS

pytestmark = pytest.mark.usefixtures("torch")

VERDICTS = {
    "first_transfer": "Pulled 65536 bytes",
    "comm_groups": "All bytes checked",
    "role_switch": "all bytes checked",
    "scheduler": "all checked",
    "pipeline": "; 0 blocks lost",
    "store_pairings": "device to device: 17,989,632 bytes",
    "transformers_handoff": "greedy tokens match",
    "prefix_reuse": "greedy tokens match",
}
NEED_A_MODEL = ("transformers_handoff", "prefix_reuse")
# The examples have no code for either device, so the stand-in GPU repeats only one of each sort.
ON_A_GPU = (
    [name for name in VERDICTS if name not in NEED_A_MODEL]
    if real.is_real()
    else ["first_transfer", "pipeline", "store_pairings"]
)
also_on_a_real_gpu = pytest.mark.parametrize("memory", ["npu", "cuda"] if real.is_real() else ["npu"])


def run(*arguments, kind="npu", **environment):
    VENDORS[kind].library()  # built once, here
    done = subprocess.run(
        [sys.executable, *arguments, "--device", f"{kind}:{real.device()}"],
        cwd=standin.ROOT,
        env=torch_device.environment(kind) | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr  # a child's failure does not change the status
    return done.stdout


@pytest.mark.timeout(420)  # may download the model
@pytest.mark.parametrize(
    ("memory", "name"),
    [
        pytest.param(kind, name, marks=[pytest.mark.heavy] * ((kind, name) != ("npu", "first_transfer")))
        for kind, names in {"npu": VERDICTS, "cuda": ON_A_GPU}.items()
        for name in names
    ],
)
def test_an_example_runs_on_the_device(memory, name):
    assert VERDICTS[name] in run(f"examples/{name}.py", kind=memory)


@pytest.mark.heavy
@also_on_a_real_gpu
def test_the_write_sweep_runs_on_the_device(memory):
    arguments = "--largest", "1024", "--concurrency", "2", "--repeats", "2"
    assert "All bytes checked" in run("examples/write_sweep.py", *arguments, kind=memory)


@pytest.mark.heavy
@also_on_a_real_gpu
def test_store_bandwidth_runs_on_the_device(memory):
    arguments = "--processes", "2", "--blocks", "1"
    assert "All bytes checked" in run("examples/store_bandwidth.py", *arguments, kind=memory)


@pytest.mark.heavy
@also_on_a_real_gpu
def test_an_example_runs_with_expandable_segments(memory):
    setting = {f"PYTORCH_{memory.upper()}_ALLOC_CONF": "expandable_segments:True"}
    assert "all checked" in run("examples/scheduler.py", kind=memory, **setting)


@on_npu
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

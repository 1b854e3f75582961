"""The benchmark's cuda suite runs and checks its bytes. Nothing here depends on speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import cuda, on_gpu, real

sys.path.insert(0, str(ROOT := Path(__file__).parents[2]))  # the benchmarks are not installed

from benchmarks import page, targets
from benchmarks.results import Result

# Just what the matrix product uses. It insists on a stream of the product's own.
TORCH = """
import contextlib, threading, time, types

__version__, bfloat16, _thread = "0", None, threading.local()

@contextlib.contextmanager
def _stream(stream):
    _thread.stream = stream
    yield
    del _thread.stream

def randn(*shape, dtype, device):
    return _thread.stream

def matmul(left, right, out):
    assert _thread.stream is out

cuda = types.SimpleNamespace(
    is_available=lambda: {available},
    is_initialized=lambda: False,
    Stream=lambda device: types.SimpleNamespace(synchronize=lambda: time.sleep(0.01)),
    stream=_stream,
)
"""
# The baselines then leave out their last run.
ONE_RUN_SHORT = """
from kvflow.cli.harness.pool import BlockPool

def starts(pool, blocks, base, starts=BlockPool.starts):
    found = starts(pool, blocks, base)
    found[-1, -1] = found[-1, 0]
    return found

BlockPool.starts = starts
"""


def run_suite(folder, *arguments):
    """Modules in `folder` come before the environment's own."""
    command = [sys.executable, "-m", "benchmarks", "--smoke", "--json", "--device", f"cuda:{real.device()}"]
    environment = cuda.environment() | {
        "XDG_CACHE_HOME": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "KVFLOW_CUDA_IPC": "",  # the rows that need it must turn it on themselves
    }
    done = subprocess.run(
        [*command, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout)


@on_gpu
@pytest.mark.heavy
@pytest.mark.timeout(220)
def test_every_target_gets_a_ratio(memory, tmp_path):
    if not real.is_real():
        (tmp_path / "torch.py").write_text(TORCH.format(available=True))
    (tmp_path / "nixl.py").write_text("raise ImportError('not installed')")
    done, document = run_suite(tmp_path)
    assert done.returncode == 0, done.stderr
    judged = [check["work"] for check in document["targets"] if check["verdict"] in ("met", "missed")]
    assert judged == [target.work for target in targets.of_cuda([])]
    figures = {(each["row"], each["case"]): each["figures"] for each in document["results"]}
    assert "not installed" in figures["nixl-ipc", "not run"]["reason"]
    tasks = [figures[row, "small to device"]["tasks"] for row in ("kvflow-cuda", "cuda-flat", "cuda-batch")]
    assert tasks == [1, 1, 1]
    assert f": {document['machine']['gpu']}\n" in done.stderr and "KVFLOW_CUDA_IPC=legacy,vmm" in done.stderr
    assert ("That was no GPU" in done.stderr) != real.is_real()


@on_gpu
@pytest.mark.heavy
def test_a_torch_without_cuda_leaves_the_product_not_run(memory, tmp_path):
    (tmp_path / "torch.py").write_text(TORCH.format(available=False))
    done, document = run_suite(tmp_path, "--workloads", "product")
    [result] = document["results"]
    assert (done.returncode, result["case"], document["targets"]) == (0, "not run", [])
    assert "needs CUDA in torch" in result["figures"]["reason"]


@on_gpu
@pytest.mark.heavy
def test_staging_and_wrong_bytes_give_no_figure(memory, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ONE_RUN_SHORT)
    rows = "kvflow-cuda-ipc,cuda-ipc,cuda-batch"
    done, document = run_suite(tmp_path, "--rows", rows, "--workloads", "paged,offload", "--option", "ipc=")
    staged, *short = (result["figures"]["error"] for result in document["results"])
    assert done.returncode == 1 and "not by CUDA IPC" in staged
    assert ["wrong bytes arrived" in error for error in short] == [True, True]


@pytest.mark.parametrize(
    ("rivals", "verdicts"),
    [
        ({"cuda-ipc": 10.0}, {"cuda-ipc": "met"}),
        ({"cuda-ipc": 10.0, "nixl-ipc": 20.0}, {"nixl-ipc": "missed", "cuda-ipc": "no target"}),
    ],
)
def test_plain_copies_are_the_target_only_where_nixl_did_not_run(rivals, verdicts):
    rates = {"kvflow-cuda-ipc": 60.0, **rivals}
    checks = targets.evaluate(Result(row, "paged", "pull", {"gb_s": rate}) for row, rate in rates.items())
    assert {check.baseline_row: check.verdict for check in checks} == verdicts


def test_the_pages_take_no_figures_from_the_stand_in(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PAGES", ())
    document = {"smoke": False, "machine": {"gpu": "stand-in"}, "results": []}
    (results := tmp_path / "results.json").write_text(json.dumps(document))
    with pytest.raises(SystemExit, match="stand-in"):
        page.main([str(results)])

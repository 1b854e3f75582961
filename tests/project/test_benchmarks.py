"""The benchmark runs, notices wrong bytes and judges targets correctly. Nothing here depends on speed."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))  # the benchmarks are not installed

from benchmarks import measure, report, targets, traces
from benchmarks.conditions.cpu import cpu_cgroup
from benchmarks.record import Record
from benchmarks.results import Result, medians
from benchmarks.rounds import repeat
from benchmarks.rows import ROWS
from benchmarks.sizes import SMOKE
from benchmarks.tables import TABLES
from benchmarks.tickers import worst_gap
from kvflow.cli.harness import worker
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pool import BlockPool
from kvflow.cli.harness.timing import Timing, lateness

ROOT = Path(__file__).parents[2]
MAX_RUN = 500  # seconds: one row's workloads start dozens of processes, one after another

pytestmark = pytest.mark.timeout(MAX_RUN + 20)


def run_benchmarks(cache: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", "--smoke", *arguments],
        cwd=ROOT,
        env=os.environ | {"XDG_CACHE_HOME": str(cache)},
        capture_output=True,
        text=True,
        timeout=MAX_RUN,
    )


@pytest.mark.parametrize("row", ["kvflow-tcp", "kvflow-local", "kvflow-shared"])
def test_a_kvflow_row_gives_a_figure_for_every_target(row: str, tmp_path: Path) -> None:
    # `scale` starts eight processes, and its code is the same for every row.
    workloads = set(ROWS[row].workloads) - {"faults"} - (set() if row == "kvflow-local" else {"scale"})
    done = run_benchmarks(tmp_path, "--rows", row, "--workloads", ",".join(workloads), "--json")
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    assert {result["workload"] for result in document["results"]} == workloads
    ours = [target for target in targets.every_target([]) if target.figure[0] == row]
    expected = [target.work for target in ours if target.figure[1] in workloads]
    assert [check["work"] for check in document["targets"]] == expected
    assert not (tmp_path / "kvflow-peers" / "venv").exists()


def test_the_rows_that_move_no_blocks_give_their_figures(tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", "kvflow-group,kvflow-chain,kvflow-package", "--json")
    assert done.returncode == 0, done.stderr
    workloads = {result["workload"] for result in json.loads(done.stdout)["results"]}
    assert workloads == {"barrier", "requests", "import"}


@pytest.fixture
def trace(tmp_path: Path) -> Path:
    """Of its 5,000 tokens, three leading whole blocks come back: the first's 3 is not whole."""
    requests = (1500, [1, 2, 3]), (100, [9]), (1600, [1, 2, 3, 4]), (1800, [1, 5, 6, 7])
    path = tmp_path / "conversation_trace.jsonl"
    path.write_text("\n".join(json.dumps({"input_length": n, "hash_ids": ids}) for n, ids in requests))
    return path


def test_the_store_rows_fill_their_tables(trace: Path, tmp_path: Path) -> None:
    (disk := tmp_path / "disk").mkdir()
    rows = "kvflow-store-tcp,kvflow-fleet"
    done = run_benchmarks(tmp_path, "--rows", rows, "--trace", str(trace), "--disk", str(disk), "--json")
    assert done.returncode == 0, done.stderr
    assert list(disk.iterdir()) == []
    record = Record([json.loads(done.stdout)])
    workloads = {"store", "lookups", "idle", "writing", "cold", "keys", "spread", "replay"}
    assert {result.workload for result in record.results} == workloads
    # Temporary files may lie in memory, and a disk may finish these few bytes before a get does.
    assert {result.workload for result in record.results if result.case == "not run"} <= {"cold", "writing"}
    assert len(TABLES["fleet"](record=record).splitlines()) == 2 + 1
    lines = TABLES["replay"](record=record).splitlines()[2:]
    assert [line.split(" | ")[0] for line in lines] == ["| `seeded`"] * 3 + ["| `conversation_trace`"] * 3
    assert all("| 30.7 | 30.7 |" in line for line in lines[3:])


@pytest.mark.parametrize(("row", "table"), [("kvflow-vllm", "steps"), ("kvflow-sglang", "polls")])
def test_a_schedulers_steps_fill_their_table(tmp_path: Path, row: str, table: str) -> None:
    done = run_benchmarks(tmp_path, "--rows", row, "--json")
    assert done.returncode == 0, done.stderr
    assert len(TABLES[table](record=Record([json.loads(done.stdout)])).splitlines()) == 2 + 1


def test_a_get_from_files_in_memory_is_not_called_cold(tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", "kvflow-store-tcp", "--workloads", "cold", "--disk", "/dev/shm")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "not run" in done.stdout
    assert "gb_s" not in done.stdout


@pytest.mark.parametrize(("blocks", "found"), [(0, 0), (1, 2), (2, 3)])
def test_the_lru_model_keeps_a_prompts_head_longest(blocks: int, found: int, trace: Path) -> None:
    assert traces.lru_percent(traces.read(trace), blocks) == pytest.approx(100 * found * 512 / 5000)


def test_a_cold_get_is_judged_against_each_rivals_best_row() -> None:
    rates = {"kvflow-store-local": 1.8, "mooncake-store": 0.5, "lmcache-buffered": 1.0, "lmcache-direct": 1.9}
    rates |= {"fio-aio": 1.0, "fio-threads": 2.0}
    checks = targets.evaluate(Result(row, "cold", "get", {"gb_s": rate}) for row, rate in rates.items())
    assert [(check.baseline_row, check.verdict) for check in checks] == [
        ("fio-threads", "incomplete"),
        ("mooncake-store", "met"),
        ("lmcache-direct", "missed"),
    ]


@pytest.mark.parametrize(
    ("name", "verdicts"), [("conversation_trace", ["met", "missed"]), ("another", ["missed"])]
)
def test_every_trace_is_judged_against_lru(name: str, verdicts: list[str]) -> None:
    result = Result("kvflow-fleet", "replay", f"{name}, small memory", {"percent": 9.0, "over_lru": -1.1})
    assert [check.verdict for check in targets.evaluate([result])] == verdicts


def test_mooncakes_engine_driver_runs_on_the_compatible_layer(tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", "kvflow-mooncake", "--workloads", "paged", "--json")
    assert done.returncode == 0, done.stderr
    assert [check["bound"] for check in json.loads(done.stdout)["targets"]] == [3.0, 0.9] * 2
    assert not (tmp_path / "kvflow-peers" / "venv").exists()


def test_the_overheads_suite_gives_a_figure_for_every_target(tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--suite", "overheads", "--rows", "kvflow", "--json")
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    judged = {(check["row"], check["work"]) for check in document["targets"]}
    assert judged >= {(target.figure[0], target.work) for target in targets.of_overheads()}
    held = [result["figures"] for result in document["results"] if result["workload"] == "lock"]
    assert all(ms >= 0 for figures in held for ms in figures.values())
    assert all(figures["receiver_ms_per_gb"] > 0 for figures in held)


def test_the_drivers_base_imports_with_only_numpy() -> None:
    """As it must in the peers' environment."""
    absent = ["kvflow._native", "aiohttp", "httptools", "msgpack", "msgspec", "uvloop", "xxhash"]
    modules = "kvflow.cli.harness.process, benchmarks.drivers.nixl_ucx, benchmarks.drivers.mooncake_store"
    program = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_mooncakes_store_driver_runs_on_the_compatible_layer(tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", "kvflow-mooncake-store", "--workloads", "store", "--json")
    assert done.returncode == 0, done.stderr
    assert [check["bound"] for check in json.loads(done.stdout)["targets"]] == [3.0, 3.0, 0.9, 0.9]


def test_the_proxy_rows_give_a_figure_for_every_target(tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", "kvflow-proxy,kvflow-bootstrap,least-calls", "--json")
    assert done.returncode == 0, done.stderr
    checks, results = (json.loads(done.stdout)[key] for key in ("targets", "results"))
    assert len(checks) == 13
    assert [each["figures"]["percent"] > 0 for each in results if "tokens/s" in each["case"]] == [True] * 4
    assert [check["measured"] for check in checks if check["work"] == "streams lost"] == [0, 0]


def test_runs_are_merged_into_one_table(tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", "kvflow-tcp", "--workloads", "small", "--runs", "2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("gb_s=") == 6  # pull and push: two runs, then the medians
    assert done.stdout.count("no baseline") == 4  # against the peers, and against C


def test_a_failed_measurement_fails_the_command(tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", "kvflow-tcp", "--workloads", "small", "--option", "path=pigeon")
    assert done.returncode == 1
    assert "FAILED" in done.stdout
    assert "pigeon" in done.stdout


def test_any_fault_of_a_workload_is_a_failed_result(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(measure, "log_path", lambda row: tmp_path / "log")
    monkeypatch.setattr(measure, "ALONE", {"keys": lambda *_: 1 / 0, "spread": lambda *_: [("next", {})]})
    failed, following = measure.measure(SimpleNamespace(rows=[ROWS["kvflow-fleet"]], sizes=SMOKE))
    assert (failed.failed, following.case) == (True, "next")
    assert "ZeroDivisionError" in (tmp_path / "log").read_text()


def test_an_interrupted_run_leaves_its_results_so_far(tmp_path: Path) -> None:
    output = tmp_path / "results.json"
    arguments = f"-m benchmarks --smoke --rows kvflow-package --runs 1000 --output {output}".split()
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE
    ) as run:
        next(line for line in run.stdout if b"beyond NumPy" in line)
        run.send_signal(signal.SIGTERM)
    assert run.returncode != 0
    assert (
        Record([json.loads(output.read_text())]).figures["kvflow-package", "import", "beyond NumPy", "ms"] > 0
    )


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--rows", "kvflow-udp"], "'kvflow-udp' is not among"),
        (["--workloads", "paged,"], "not among paged"),
        (["--suite", "proxy", "--workloads", "store"], "none of those rows"),
        (["--rows", "cuda-flat"], "cuda-flat needs --device cuda:N"),
        (["--rows", "gloo", "--device", "cuda"], "only kvflow's rows"),
        (["--runs", "0"], "at least 1"),
        (["--option", "thp"], "NAME=VALUE"),
        (["--trace", "absent.jsonl"], "No such file"),
        (["--trace", "README.md"], "line 1 is not JSON"),
        (["--disk", "README.md"], "not a folder"),
        (["--page"], "no figures for --page"),
        (["--output", "absent/results.json"], "not a folder"),
        (["--output", "docs"], "is a folder"),
    ],
)
def test_bad_arguments_are_explained(arguments: list[str], complaint: str, tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", "kvflow", *arguments)
    assert done.returncode == 2
    assert complaint in done.stderr


def test_the_byte_check_notices_stale_swapped_and_flipped_blocks() -> None:
    geometry = SMOKE.paged
    pool = BlockPool(np.empty(sum(geometry.block_nbytes) * geometry.blocks, np.uint8), geometry)
    pool.fill([3, 1, 7], seed=5)
    pool.verify([3, 1, 7], seed=5)
    with pytest.raises(MeasurementError, match="tensor 0"):
        pool.verify([3, 1, 7], seed=6)
    with pytest.raises(MeasurementError, match="tensor 0"):
        pool.verify([7, 1, 3], seed=5)
    pool.tensors[3][7, -1] ^= 1
    with pytest.raises(MeasurementError, match="tensor 3"):
        pool.verify([3, 1, 7], seed=5)


def test_a_stall_counts_for_every_step_that_it_delays() -> None:
    ticks = [0.0, 0.0011, 0.0045]
    assert lateness(ticks) == pytest.approx([0.0001, 0.0025, 0.0015, 0.0005])
    assert worst_gap(ticks) == pytest.approx(0.0034)


def test_a_request_finishes_by_the_clock_that_all_started_on(monkeypatch: pytest.MonkeyPatch) -> None:
    clock = SimpleNamespace(now=100.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(worker, "time", clock)

    async def block_the_loop(*_: object) -> None:
        clock.now += 1

    pool = BlockPool(np.empty(SMOKE.small.pool_nbytes, np.uint8), SMOKE.small)
    timing = asyncio.run(worker.Worker(pool).all_at_once("pull", [([0], [0])] * 3, block_the_loop))
    assert (timing.seconds, timing.mean_finish) == (3, 2)


def test_medians_are_taken_case_by_case() -> None:
    runs = [Result("gloo", "paged", "pull", {"gb_s": rate}) for rate in (9.0, 1.0, 2.0)]
    failure = Result("gloo", "small", "FAILED", {"error": "the process died"})
    assert medians([*runs, failure, failure]) == [Result("gloo", "paged", "pull", {"gb_s": 2.0}), failure]


@pytest.mark.parametrize(
    ("peers", "ratio", "verdict"),
    [
        ({"nixl-tcp": 1.0, "mooncake-tcp": 0.5, "gloo": 2.4}, 2.5, "met"),
        ({"nixl-tcp": 1.0, "mooncake-tcp": 4.0, "gloo": 3.0}, 1.5, "missed"),
        ({"nixl-tcp": 1.0}, 6.0, "incomplete"),
        ({"nixl-tcp": 4.0}, 1.5, "missed"),
        ({"nixl-shm": 1.0}, None, "no baseline"),
    ],
)
def test_a_rate_is_judged_against_the_best_peer(
    peers: dict[str, float], ratio: float | None, verdict: str
) -> None:
    rates = {"kvflow-tcp": 6.0, **peers}
    check, _ = targets.evaluate(Result(row, "paged", "pull", {"gb_s": rate}) for row, rate in rates.items())
    assert (check.value, check.verdict) == (ratio, verdict)
    assert verdict in report.table([check]).splitlines()[-1]


@pytest.mark.parametrize(("micros", "verdict"), [(9.0, "met"), (10.0, "met"), (11.0, "missed")])
def test_latency_is_judged_against_the_quickest_peer(micros: float, verdict: str) -> None:
    times = {"kvflow-local": micros, "nixl-shm": 20.0, "nixl-tcp": 40.0, "mooncake-tcp": 70.0, "gloo": 80.0}
    results = [Result(row, "latency", "read 4 KiB", {"p50_us": time}) for row, time in times.items()]
    (check,) = targets.evaluate(results)
    assert (check.baseline_row, check.verdict) == ("nixl-shm", verdict)


def test_concurrent_work_is_judged_on_its_own_paged_rate_and_on_lateness() -> None:
    rate, late = targets.evaluate(
        [
            Result("kvflow-tcp", "concurrent", "push on the loop", {"gb_s": 4.5, "late_p99_ms": 2.1}),
            Result("kvflow-tcp", "paged", "push", {"gb_s": 5.0}),
        ]
    )[2:]
    assert (rate.value, rate.verdict) == (0.9, "met")
    assert (late.value, late.verdict) == (2.1, "missed")


def test_the_datadist_rows_are_judged_against_the_native_ones(tmp_path: Path) -> None:
    rows = "kvflow-datadist-tcp,kvflow-datadist-local,kvflow-tcp"
    done = run_benchmarks(tmp_path, "--rows", rows, "--workloads", "paged", "--json")
    assert done.returncode == 0, done.stderr
    checks = [check for check in json.loads(done.stdout)["targets"] if "datadist" in check["row"]]
    assert [check["baseline_row"] for check in checks] == ["kvflow-tcp", "kvflow-tcp", None, None]


def test_plain_c_is_the_baseline_of_each_path(tmp_path: Path) -> None:
    done = run_benchmarks(
        tmp_path, "--rows", "kvflow-tcp,limits", "--workloads", "small,sweep,latency", "--json"
    )
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    rates = {
        result["case"]: result["figures"]["gb_s"]
        for result in document["results"]
        if (result["row"], result["workload"]) == ("limits", "small") and result["case"].startswith("tcp")
    }
    baselines = [check["baseline"] for check in document["targets"] if check["work"].endswith("against C")]
    assert baselines == [max(rates.values())] * 2
    assert document["each_run"] == [document["results"]]


@pytest.mark.parametrize("condition", ["small-pages", "one-core", "quota", "veth", "delay"])
def test_a_row_runs_under_a_condition_or_says_why_not(condition: str, tmp_path: Path) -> None:
    done = run_benchmarks(tmp_path, "--rows", f"kvflow-tcp@{condition}", "--workloads", "latency", "--json")
    assert done.returncode == 0, done.stderr
    first = json.loads(done.stdout)["results"][0]
    if first["case"] == "not run":
        assert condition in ("quota", "veth", "delay")  # which need rights
        assert first["figures"]["reason"]
    else:
        assert first["figures"]["p50_us"] > (1000 if condition == "delay" else 0)


@pytest.mark.parametrize(
    ("memberships", "directory"),
    [("2:cpuset:/other\n1:cpu,cpuacct:/pod/job\n0::/", "v1/cpu/job"), ("0::/user/job", "v2/user/job")],
)
def test_the_cgroup_that_rules_the_cpu_is_found(memberships: str, directory: str, tmp_path: Path) -> None:
    (tmp_path / "v1/cpu/job").mkdir(parents=True)
    (tmp_path / "v1/cpu/job/cpu.cfs_quota_us").touch()
    (tmp_path / "cgroup").write_text(memberships)
    (tmp_path / "mountinfo").write_text(
        f"1 0 0:1 / {tmp_path}/v2 rw - cgroup2 cgroup2 rw\n"
        f"2 0 0:2 / {tmp_path}/v1/cpuset rw - cgroup cgroup rw,cpuset\n"
        f"3 0 0:3 /pod {tmp_path}/v1/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct"
    )
    assert cpu_cgroup(tmp_path) == tmp_path / directory


@pytest.mark.parametrize(("seconds", "count"), [(0.01, 7), (0.15, 3), (5.0, 2)])
def test_slow_rounds_are_fewer(seconds: float, count: int) -> None:
    assert len(repeat(7, lambda: Timing(1, seconds, 0, []))) == count

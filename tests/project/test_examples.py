"""Every example runs as a user would run it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name: str, timeout: float = 100) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr  # a child's failure does not change the status
    return done


def test_every_example_has_a_test() -> None:
    tests = [name for name in globals() if name.startswith("test_")]
    for example in EXAMPLES.glob("*.py"):
        assert any(test.startswith(f"test_{example.stem}_") for test in tests), example.name


def test_first_transfer_pulls_two_blocks() -> None:
    done = run_example("first_transfer.py")
    assert re.fullmatch(rf"Pulled {4 * 2 * 16 * 128 * 4} bytes over (local|tcp)\n", done.stdout)
    assert done.stderr == ""


def test_scheduler_serves_every_request() -> None:
    done = run_example("scheduler.py")
    assert re.fullmatch(r"Served 200 requests from 128 blocks: \d+ MB, all checked\n", done.stdout)
    assert done.stderr == ""


@pytest.mark.timeout(420)  # may download the model
def test_transformers_handoff_decodes_the_tokens_of_one_process() -> None:
    sizes, *answers, verdict = run_example("transformers_handoff.py", timeout=400).stdout.splitlines()
    assert sizes.endswith("from blocks of 16 to blocks of 24")
    fetched, delivered, alone = (answer.partition(":")[2].strip() for answer in answers)
    assert fetched == delivered == alone
    assert "Paris" in fetched  # decode can know the question only from the cache
    assert re.fullmatch(r"All \d+ greedy tokens match\.", verdict)


@pytest.mark.timeout(420)
def test_prefix_reuse_gives_the_same_tokens_from_the_store() -> None:
    stored, cold, warm, verdict = run_example("prefix_reuse.py", timeout=400).stdout.splitlines()
    blocks = int(re.match(r"Stored (\d+) blocks", stored)[1])
    assert "reused 0 " in cold and f"reused {16 * blocks} " in warm and blocks > 20
    assert re.fullmatch(r"All \d+ greedy tokens match\.", verdict)


def test_pipeline_loses_no_block_to_aborts_or_a_restart() -> None:
    done = run_example("pipeline.py")
    served, aborted, retried, lost = map(int, re.findall(r"\d+", done.stdout))
    assert (served + aborted, lost) == (300, 0)
    assert served >= 200 and aborted > 0 and retried > 0


def help_of(example) -> str:
    done = subprocess.run([sys.executable, EXAMPLES / example, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return " ".join(done.stdout.split())


def test_vllm_stack_explains_itself_before_it_installs_anything() -> None:
    """`make test-vllm` runs it, as the stack of tests/integrations/vllm/live."""
    assert "installs vLLM" in help_of("vllm_stack.py")


def test_sglang_stack_explains_itself_before_it_installs_anything() -> None:
    """`make test-sglang` runs it."""
    assert "installs SGLang" in help_of("sglang_stack.py")


def test_comm_groups_gathers_in_every_group() -> None:
    groups, buffer, verdict = run_example("comm_groups.py").stdout.splitlines()
    assert groups == "tensor [0, 1], data [0, 2], expert [0, 1, 2, 3], ends [0, 3]"
    assert " 489 MiB" in buffer and verdict == "All bytes checked"


def test_store_bandwidth_reports_each_process_in_both_forms() -> None:
    *rates, verdict = run_example("store_bandwidth.py").stdout.splitlines()
    assert [line.partition(":")[0] for line in rates] == [
        f"Process {rank}, {form}" for rank in range(3) for form in ("by layers", "flat")
    ]
    assert verdict == "All bytes checked"


def test_store_pairings_checks_all_four() -> None:
    found = re.findall(r"From (\w+) to (\w+): .* all checked", run_example("store_pairings.py").stdout)
    assert found == [(source, target) for source in ("host", "device") for target in ("host", "device")]


def test_role_switch_pulls_and_then_pushes_back() -> None:
    done = run_example("role_switch.py")
    assert done.stdout.endswith("all bytes checked\n") and done.stderr == ""


def test_write_sweep_checks_every_size_singly_and_in_batches() -> None:
    arguments = "--largest", "256", "--concurrency", "3", "--repeats", "2"
    done = subprocess.run(
        [sys.executable, EXAMPLES / "write_sweep.py", *arguments], capture_output=True, text=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, "")
    _, _, *rows, verdict = done.stdout.splitlines()
    cases = [tuple(map(int, row.split()[:2])) for row in rows]
    assert cases == [(size, pieces) for size in (32, 64, 128, 256) for pieces in (1, 32)]
    assert verdict == "All bytes checked"

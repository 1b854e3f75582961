"""Boots a real kernel with Soft-RoCE, once, and runs the rdma cases of the suite in it."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import standin

ROOT = Path(__file__).parents[3]
LIMIT = 1500
# These take too long under emulation. `make test-rdma` runs them too.
ON_DEMAND = [
    "asyncio-",
    "torch",
    "test_memory.py",  # it imports torch
    "test_bad_",
    "test_forgeries.py",
    "test_messages.py",
    "test_addresses.py",
    "test_shortages.py",
    "test_handoff_interleavings.py",
    "random_layouts",
    "end_on_the_spot",
    "join_and_die",
    "come_and_go",
    "as_soon_as_it_returns",
    "under_64_mib",
    "thousands_of",
    "gibibyte",
    "same-order",
    "(rdma-npu and not named_blocks and not fetch_links)",
    "(at_full_speed and not cancel- and not unregister)",
]
# The other tests run in one case each.
EVERY_CASE = [
    "tests/backends/",
    "tests/device/test_paths.py::test_a_transfer_between_devices_names_its_wire",
    "tests/engine/test_fences.py",
    "tests/engine/test_transfers.py::test_the_named_blocks_move_and_no_others",
]


def collect(suite):
    listed = subprocess.check_output([*suite, "--collect-only"], cwd=ROOT, text=True)
    return [line for line in listed.splitlines() if "::" in line]


@pytest.mark.heavy
@pytest.mark.timeout(LIMIT + 300)
def test_the_suite_passes_over_rdma():
    # The guest is emulated, and would spend a minute on each of these: building, compiling and collecting.
    standin.build()
    subprocess.run(
        [sys.executable, "-m", "compileall", "-q", "kvflow", "tests", "benchmarks"], cwd=ROOT, check=True
    )
    suite = [sys.executable, "-m", "pytest", "--rdma", "-q", "-k", f"not ({' or '.join(ON_DEMAND)})"]
    suite += ["--sample=guest", *(f"--spare={tests}" for tests in EVERY_CASE)]
    cases = collect(suite)
    assert len(cases) > 130
    files = sorted({case.partition("::")[0] for case in cases})
    command = [ROOT / "tests/backends/rdma/vm", "--mem", "4096", "--timeout", str(LIMIT), *suite, *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = done.stdout.splitlines()[-1]
    assert summary.startswith(f"{len(cases)} passed") and "skipped" not in summary, summary

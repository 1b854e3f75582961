"""Runs pytest so that a sanitizer's report in any process fails the run, even in one that a test kills."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from native.builds import COMPILERS, FIXED_ADDRESSES, ROOT, build
from support import standin

HERE = Path(__file__).parent
RUNTIMES = {"address": f"libclang_rt.asan-{platform.machine()}.so", "thread": "libtsan.so"}


def environment(name, reports):
    find = [COMPILERS[name], f"-print-file-name={RUNTIMES[name]}"]
    paths = [HERE / "site", ROOT, ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    shared = f"log_path={reports}/report:allocator_may_return_null=1:handle_abort=1"
    return os.environ | {
        "LD_PRELOAD": subprocess.run(find, capture_output=True, text=True, check=True).stdout.strip(),
        "KVFLOW_TEST_EXTENSION": str(build(name, "extension") / "binding.so"),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        # Python frees little at exit. The harness counts native objects, and the C++ tests look for leaks.
        "ASAN_OPTIONS": f"{shared}:detect_leaks=0:detect_stack_use_after_return=1",
        "UBSAN_OPTIONS": f"{shared}:print_stacktrace=1",
        "TSAN_OPTIONS": shared,
        # ThreadSanitizer cannot follow a fork of a process that has threads, and children are forked.
        "OPENBLAS_NUM_THREADS": "1",
    }


def run(name, arguments):
    """Gives pytest's exit code, and every report."""
    standin.build()  # Now, or its compiler would run with the runtime preloaded.
    with tempfile.TemporaryDirectory() as reports:
        os.chmod(reports, 0o777)  # Some children give up root.
        settings = (
            f"{key}={value}" for key, value in environment(name, reports).items() - os.environ.items()
        )
        command = [*FIXED_ADDRESSES, "env", *settings, sys.executable, "-m", "pytest", *arguments]
        code = subprocess.run(command, cwd=ROOT).returncode
        return code, [path.read_text(errors="replace") for path in sorted(Path(reports).iterdir())]

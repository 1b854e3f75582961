"""vLLM 0.27.1, which vllm-ascend is built on. On PYTHONPATH, it takes the place of the installed one."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from support import require

VERSION = "0.27.1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "kvflow")


def python_path():
    """The wheel's Python files, downloaded on first use."""
    if not (unpacked := CACHE / f"vllm-{VERSION}").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
            done = subprocess.run(
                [*download, "-d", scratch, f"vllm=={VERSION}"], capture_output=True, text=True
            )
            require(done.returncode == 0, f"vLLM {VERSION} could not be downloaded: {done.stderr}")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(
                    f"{scratch}/files", [name for name in wheel.namelist() if name.endswith(".py")]
                )
            Path(scratch, "files").rename(unpacked)
    return str(unpacked)

"""Other projects' wheels, to read or to compare with. They are fetched once, and never installed."""

import fcntl
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from .waiting import require

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "kvflow", "wheels")


def unpacked(project, version, wanted=lambda name: True):
    """A folder with the wheel's `wanted` files. Of tests that ask at the same time, one downloads."""
    folder = CACHE / f"{project}-{version}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                _unpack(_download(f"{project}=={version}", scratch), wanted, Path(scratch, "files"))
                Path(scratch, "files").rename(folder)
    return folder


def vllm_ascend():
    """Its package's folder, with the Python files and the one library that is linked against HIXL."""
    return (
        unpacked("vllm-ascend", "0.35.0rc1", lambda name: name.endswith((".py", "hixl.so"))) / "vllm_ascend"
    )


def _download(requirement, into):
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"]
    done = subprocess.run([*download, "-d", into, requirement], capture_output=True, text=True)
    require(done.returncode == 0, f"{requirement} could not be downloaded: {done.stderr}")
    return next(Path(into).glob("*.whl"))


def _unpack(path, wanted, into):
    with zipfile.ZipFile(path) as wheel:
        for entry in wheel.infolist():
            if wanted(entry.filename):
                file = wheel.extract(entry, into)
                if entry.external_attr >> 16 & 0o100:  # zipfile drops the permission to run
                    os.chmod(file, 0o755)

"""Where the benchmark runs: the peers' virtual environment, logs and the network."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from benchmarks.rows import Row

PACKAGE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvflow-peers"
_VENV = CACHE / "venv"


def interpreter(row: Row) -> str:
    return str(_VENV / "bin" / "python") if row.third_party else sys.executable


def caching_bytecode() -> dict[str, str]:
    """The environment, but with Python keeping what it compiles: torch takes seconds to compile."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def log_path(row: Row) -> Path:
    return CACHE / f"{row.name}.log"


@contextmanager
def disk_folder(row: Row) -> Iterator[Path]:
    """A new folder on the disk that is measured."""
    with TemporaryDirectory(prefix=f"{row.name}-", dir=row.options.get("disk", CACHE)) as folder:
        yield Path(folder)


def install_peers() -> None:
    """Make the peers' environment, unless it already matches requirements.txt."""
    requirements, stamp = PACKAGE / "requirements.txt", _VENV / "requirements.txt"
    if stamp.exists() and stamp.read_text() == requirements.read_text():
        return
    print(f"Installing the peers into {_VENV}", file=sys.stderr, flush=True)
    pip = [str(_VENV / "bin" / "pip"), "install", "--quiet", "--no-deps", "--no-compile"]
    for command in [sys.executable, "-m", "venv", "--clear", str(_VENV)], [*pip, "-r", str(requirements)]:
        if subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit("The peers could not be installed; --rows kvflow runs without them.")
    stamp.write_text(requirements.read_text())


def restart_on_loopback() -> NoReturn:
    """Start over in a network that has only loopback: some peers listen on every interface regardless."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    script = 'PATH=$PATH:/usr/sbin ip link set lo up; exec "$@"'
    command = ["unshare", *user, "--net", "sh", "-ec", script, "sh"]
    try:
        os.execvp(command[0], [*command, sys.executable, "-m", "benchmarks", *sys.argv[1:], "--isolated"])
    except FileNotFoundError:
        sys.exit("The peers need unshare (util-linux); --rows kvflow runs without it.")

"""Runs one function against an original library or against our layer, each in a process of its own.

The function is a module's own, and imports the library by its original name when it is called. Its
arguments and its result are pickled. Processes that it starts with multiprocessing's fork inherit all this.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from support import require, wheels

import kvflow.compat

# By import name: the project on PyPI and its version.
WHEELS = {
    "memcache_hybrid": ("memcache-hybrid", "1.3.0"),
    "memfabric_hybrid": ("memfabric-hybrid", "1.3.0"),
    "mooncake": ("mooncake-transfer-engine-non-cuda", "0.3.13.post1"),
}
_NEEDS = {"memcache_hybrid": ["memfabric_hybrid"]}

# Mooncake listens on every interface, whatever it is told.
_ONLY_LOOPBACK = [
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-ec", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up; exec "$@"', "sh"),
]


def folder(library):
    """Where the original's wheel is unpacked. The first call downloads it."""
    return wheels.unpacked(*WHEELS[library])


def on_original(library, function, *args):
    """`function(*args)` with the real wheel, in a network that has only loopback."""
    probe = subprocess.run([*_ONLY_LOOPBACK, "true"], capture_output=True, text=True)
    require(probe.returncode == 0, f"no network namespace can be made: {probe.stderr}")
    folders = [folder(each) for each in (library, *_NEEDS.get(library, ()))]
    return _run(_ONLY_LOOPBACK, folders, False, function, args)


def on_kvflow(function, *args):
    """`function(*args)` after `kvflow.compat.install()`."""
    return _run([], [], True, function, args)


def _run(prefix, folders, install, function, args):
    path = os.pathsep.join(map(str, [*folders, Path(__file__).parents[1]]))
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "output"), "w+b") as output:
        exchange = Path(scratch, "exchange")
        exchange.write_bytes(pickle.dumps((install, pickle.dumps((function, args)))))
        with subprocess.Popen(
            [*prefix, sys.executable, "-m", __name__, exchange],
            env=os.environ | {"PYTHONPATH": path},
            cwd=scratch,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as child:
            try:
                child.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # with whatever it started
        output.seek(0)
        assert child.returncode == 0, output.read().decode(errors="replace")[-8000:]
        return pickle.loads(exchange.read_bytes())


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    install, call = pickle.loads(exchange.read_bytes())
    if install:
        kvflow.compat.install()
    function, args = pickle.loads(call)
    exchange.write_bytes(pickle.dumps(function(*args)))
    os._exit(0)  # The originals may hang or crash in their destructors.

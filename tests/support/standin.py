"""Builds the stand-in for libascendcl, and works its controls. They act on the calling process."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests" / "device" / "standin"
FLAGS = ["-std=c++17", "-g1", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra", "-Werror"]
NAME = "libascendcl.so"

RESOURCES = ("contexts", "streams", "events", "imports", "exports", "pinned_nbytes")
# The one rule that a link which is cut, or whose peer is frozen, cannot keep.
EXPORTER_FIRST = "exporter closed before its importer"

_library = None


@functools.cache
def build():
    """A directory with the library, and in `old/` one that lacks the calls of recent CANN versions."""
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources) + repr(FLAGS).encode())
    built = ROOT / "build" / "standin" / digest.hexdigest()[:16]
    if not (built / NAME).exists():
        (built / "old").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built) as scratch, ThreadPoolExecutor(4) as builders:

            def gxx(name, *arguments):
                subprocess.run(["g++", *FLAGS, *arguments, "-o", output := Path(scratch, name)], check=True)
                return output

            units = [path for path in sources if path.suffix == ".cpp"]
            objects = list(builders.map(lambda path: gxx(f"{path.stem}.o", "-c", path), units))
            old = [path for path in objects if path.stem != "recent"]
            # Renamed into place, since another run may be building or loading them too.
            for directory, parts in [(built / "old", old), (built, objects)]:
                gxx(NAME, "-shared", f"-Wl,-soname,{NAME}", *parts).rename(directory / NAME)
    return built


def load(*, old=False):
    """Load it for good. From then on it is what `dlopen` finds under the real library's name."""
    global _library
    if not _library:
        _library = ctypes.CDLL(build() / ("old" if old else "") / NAME, ctypes.RTLD_GLOBAL)
        _library.standin_gauge.restype = ctypes.c_int64
        _library.standin_take_calls.restype = _library.standin_take_violations.restype = ctypes.c_char_p
    return _library


def load_old():
    """For `Lab.process(prepare=)`."""
    load(old=True)


def _set(**settings):
    for name, value in settings.items():
        load().standin_set(name.encode(), ctypes.c_int64(value))


def pause():
    """Hold the asynchronous copies on every stream until `resume`."""
    _set(paused=1)


def resume():
    """Undo `pause` and `hang_next_copy`."""
    _set(paused=0, hanging=0)


def fail_next_copy():
    """It is accepted and moves nothing. Events pass it, and only a stream synchronize reports it."""
    _set(copies_to_fail=1)


def hang_next_copy(*, abort_works=True):
    _set(hanging=1, copies_to_hang=1, aclrtStreamAbort=0 if abort_works else 1 << 60)


def refuse(function, times=1 << 60):
    """Fail the next calls of an ACL function with 507899."""
    _set(**{function: times})


def block(function, blocked=True):
    """Keep calls of an ACL function from returning, for up to 20 s."""
    _set(**{f"block_{function}": blocked})


def switch_off(*features):
    """Any of "batch", "2d" and "peer_access"."""
    _set(**{f"no_{feature}": 1 for feature in features})


def gauge(name):
    """One of RESOURCES, "peak_pinned_nbytes", "blocked_calls", "queued_copies" or "finished_copies"."""
    return load().standin_gauge(name.encode())


def take_calls():
    """How often each function was called since this was last asked."""
    lines = load().standin_take_calls().decode().splitlines()
    return Counter({name: int(count) for name, count in map(str.split, lines)})


def take_violations():
    """The rules broken since this was last asked, each with the function that broke it."""
    return sorted(set(_library.standin_take_violations().decode().splitlines())) if _library else []


def holdings():
    return {name: gauge(name) for name in RESOURCES} if _library else {}


def reset():
    """Undo every control, so that what a test left paused can close."""
    if _library:
        _library.standin_clear_settings()
        _library.standin_restart_peak()
        _library.standin_forget_context()

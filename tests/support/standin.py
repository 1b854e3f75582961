"""Builds the stand-in for libascendcl, and works its controls. They act on the calling process."""

import ctypes
import fcntl
import functools
import hashlib
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "tests" / "device" / "standin"
FLAGS = ["-std=c++17", "-g1", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra", "-Werror"]
NAME = "libascendcl.so"

RESOURCES = (
    "contexts",
    "streams",
    "events",
    "imports",
    "exports",
    "pinned_nbytes",
    "hixl_engines",
    "hixl_links",
)
# The one rule that a link which is cut, or whose peer is frozen, cannot keep.
EXPORTER_FIRST = "exporter closed before its importer"

_library = None


@functools.cache
def build():
    """A directory with the library. `old/` has one without recent CANN's calls, and `hixl/` has HIXL's."""
    sources = sorted([*SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources) + repr(FLAGS).encode())
    built = ROOT / "build" / "standin" / digest.hexdigest()[:16]
    built.mkdir(parents=True, exist_ok=True)
    with open(built / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (built / "done").exists():
            _build(built, [path for path in sources if path.suffix == ".cpp"])
            (built / "done").touch()
    return built


def _build(built, units):
    def gxx(output, *arguments):
        output.parent.mkdir(exist_ok=True)
        subprocess.run(["g++", *FLAGS, *arguments, "-o", output], check=True)
        return output

    def link(name, parts, *libraries):
        return gxx(
            built / name, "-shared", f"-Wl,-soname,{Path(name).name}", *map(objects.get, parts), *libraries
        )

    with ThreadPoolExecutor(4) as builders:
        compiled = builders.map(lambda path: gxx(built / f"{path.stem}.o", "-c", path), units)
        objects = {path.stem: path for path in compiled}
    acl = [path.stem for path in units if path.parent == SOURCES]
    link(f"old/{NAME}", [part for part in acl if part != "recent"])
    link("hixl/libmetadef.so", ["string"])  # As the real one may be, HIXL's is not linked against it.
    link("hixl/libcann_hixl.so", objects.keys() - {*acl, "string"}, link(NAME, acl))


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


def configure(**settings):
    for name, value in settings.items():
        load().standin_set(name.encode(), ctypes.c_int64(value))


def pause():
    """Hold every device task until `resume`."""
    configure(paused=1)


def resume():
    """Undo `pause` and `hang_next_copy`."""
    configure(paused=0, hanging=0)


def fail_next_copy():
    """It is accepted and moves nothing. Events pass it, and only a stream synchronize reports it."""
    configure(copies_to_fail=1)


def hang_next_copy(*, abort_works=True):
    configure(hanging=1, copies_to_hang=1, aclrtStreamAbort=0 if abort_works else 1 << 60)


def refuse(function, times=1 << 60):
    """Fail the next calls of an ACL function with 507899, or of a method of HIXL's with 503900."""
    configure(**{function: times})


def block(function, blocked=True):
    """Keep calls of a function from returning, for up to 20 s."""
    configure(**{f"block_{function}": blocked})


def switch_off(*features):
    """Any of "batch", "2d" and "peer_access"."""
    configure(**{f"no_{feature}": 1 for feature in features})


def gauge(name):
    """One of RESOURCES, or any other count that the stand-in's source keeps, such as "device_tasks"."""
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

"""Builds the stand-ins for the vendors' libraries, and works their controls, which act on this process.

A program takes its settings from STANDIN_SETTINGS. A broken rule is recorded, and fails the test when its lab
closes, unless `Lab.excuse` names it. Each stand-in has two devices, and allocations that touch one another.

- ACL's has the calls that kvflow makes and those that it must not make. Contexts are per thread, and IPC
  keys work between processes. The kernel cannot pin its pinned memory.
- HIXL's READs land late, backwards and newest first, and go on after a failure or a `Disconnect`. One from
  a dead source waits for ever. Copying or freeing a buffer whose READ was not seen to complete breaks a
  rule, as does any WRITE.
- CUDA's follows CUDA_VISIBLE_DEVICES, and has the rules of graph capture, legacy IPC and VMM. A bad access
  is a fault that lasts. Imported memory outlives its exporter, which only a real GPU can confirm.
"""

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
NATIVE = ROOT / "kvflow" / "_native"
KERNEL = NATIVE / "device" / "cuda" / "kernel.h"
FLAGS = ["-std=c++17", "-g1", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra", "-Werror"]
NAME = "libascendcl.so"
_ENGINE = "libstandin.so"

RESOURCES = (
    "contexts",
    "streams",
    "events",
    "imports",
    "exports",
    "handles",
    "reservations",
    "pinned_nbytes",
    "hixl_engines",
    "hixl_links",
)
# The one rule that a link which is cut, or whose peer is frozen, cannot keep.
EXPORTER_FIRST = "exporter closed before its importer"

_engine = _acl = None


@functools.cache
def build():
    """A folder with libascendcl, one without recent CANN's calls in `old/`, and `hixl/` and `cuda/`."""
    sources = sorted([KERNEL, *SOURCES.rglob("*.h"), *SOURCES.rglob("*.cpp")])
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

    def compiled(path):
        speed = ["-O2", f"-I{NATIVE}"] if path.stem == "kernels" else []  # It touches every word.
        return gxx(built / "objects" / f"{path.parent.name}-{path.stem}.o", *speed, "-c", path)

    def link(name, folder, *libraries, only=lambda stem: True):
        parts = [objects[path] for path in units if path.parent == SOURCES / folder and only(path.stem)]
        return gxx(built / name, "-shared", f"-Wl,-soname,{Path(name).name}", *parts, *libraries)

    with ThreadPoolExecutor(4) as builders:
        objects = dict(zip(units, builders.map(compiled, units), strict=True))
    shared = link(_ENGINE, ""), "-Wl,-rpath,$ORIGIN:$ORIGIN/.."
    link("cuda/libcuda.so.1", "cuda", *shared, "-ldl")
    link(f"old/{NAME}", "acl", *shared, only=lambda stem: stem != "recent")
    # As the real one may be, HIXL's is not linked against libmetadef.
    link("hixl/libmetadef.so", "hixl", only=lambda stem: stem == "string")
    link(
        "hixl/libcann_hixl.so",
        "hixl",
        link(NAME, "acl", *shared),
        *shared,
        only=lambda stem: stem != "string",
    )


def engine():
    """The library that all the stand-ins share, which has the controls."""
    global _engine
    if not _engine:
        _engine = ctypes.CDLL(build() / _ENGINE)
        _engine.standin_gauge.restype = ctypes.c_int64
        _engine.standin_take_calls.restype = _engine.standin_take_violations.restype = ctypes.c_char_p
    return _engine


def load(*, old=False):
    """Load ACL's for good. From then on it is what `dlopen` finds under the real library's name."""
    global _acl
    if not _acl:
        engine()
        _acl = ctypes.CDLL(build() / ("old" if old else "") / NAME, ctypes.RTLD_GLOBAL)
    return _acl


def load_old():
    """For `Lab.process(prepare=)`."""
    load(old=True)


def configure(**settings):
    for name, value in settings.items():
        engine().standin_set(name.encode(), ctypes.c_int64(value))


def hold(stream, held=True):
    """Keep what is queued on a stream from running."""
    engine().standin_hold(ctypes.c_void_p(stream), held)


def pause():
    """Hold every device task until `resume`."""
    configure(paused=1)


def resume():
    """Undo `pause` and `hang_next_copy`."""
    configure(paused=0, hanging=0)


def fail_next_copy():
    """It is accepted and moves nothing. On a GPU that lasts. On an NPU, only a stream synchronize says so."""
    configure(copies_to_fail=1)


def hang_next_copy(*, abort_works=True):
    configure(hanging=1, copies_to_hang=1, aclrtStreamAbort=0 if abort_works else 1 << 60)


def refuse(function, times=1 << 60):
    """Fail the next calls of a function: ACL's with 507899, HIXL's with 503900, and CUDA's with 999."""
    configure(**{function: times})


def block(function, blocked=True):
    """Keep calls of a function from returning, for up to 20 s."""
    configure(**{f"block_{function}": blocked})


def switch_off(*features):
    """Any of "peer_access", ACL's "batch" and "2d", and CUDA's "jit" and "host_pointer"."""
    configure(**{f"no_{feature}": 1 for feature in features})


def gauge(name):
    """One of RESOURCES, or any other count that the stand-in's source keeps, such as "device_tasks"."""
    return engine().standin_gauge(name.encode())


def take_calls():
    """How often each function was called since this was last asked."""
    lines = engine().standin_take_calls().decode().splitlines()
    return Counter({name: int(count) for name, count in map(str.split, lines)})


def take_violations():
    """The rules broken since this was last asked, each with the function that broke it."""
    return sorted(set(_engine.standin_take_violations().decode().splitlines())) if _engine else []


def holdings():
    return {name: gauge(name) for name in RESOURCES} if _engine else {}


def reset():
    """Undo every control, so that what a test left paused can close."""
    if _engine:
        _engine.standin_clear_settings()
        _engine.standin_restart_peak()
    if _acl:
        _acl.standin_forget_context()

"""What a process holds, to compare before and after a test."""

import asyncio
import contextlib
import gc
import os
import re
import threading
import time
from collections import Counter
from pathlib import Path

import kvflow._native

from . import real, standin


def descriptors():
    found = []
    for entry in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
            found.append(os.readlink(entry))
    return found


def thread_names():
    found = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found.append((task / "comm").read_text().strip())
    return found


def mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split(maxsplit=5)[5] for line in lines if "memfd:kvflow" in line]


def holdings():
    """Count this process's resources. Must be called from a task, which is itself left out."""
    held = Counter({"native object": kvflow._native.live_objects()})
    # Without inode numbers: uvloop replaces its wake-up sockets each time it starts running.
    if not real.is_real():  # A real driver opens descriptors as it goes, and keeps them.
        held.update("descriptor " + re.sub(r":\[\d+\]", "", target) for target in descriptors())
    held.update(f"mapping {name}" for name in mappings())
    # Other libraries (torch, libuv) start native pools that they never stop.
    held.update(f"thread {name}" for name in thread_names() if name.startswith("kvflow"))
    held.update(f"Python thread {thread.name}" for thread in threading.enumerate())
    held.update(f"task {task.get_coro()!r}" for task in asyncio.all_tasks() - {asyncio.current_task()})
    held.update({f"device {name}": count for name, count in standin.holdings().items()})
    # A buffer that a READ may still land in must not be freed.
    held["descriptor /memfd:device-memory (deleted)"] -= (
        standin.gauge("abandoned_buffers") if standin.holdings() else 0
    )
    return held


async def leaked_since(before, *, grace=2):
    """List what is held now and was not `before`. Closing a socket takes the loop a turn or two."""
    deadline = time.monotonic() + grace
    await asyncio.sleep(0)
    while holdings() - before and time.monotonic() < deadline:
        gc.collect()
        await asyncio.sleep(0.002)
    return sorted(f"{name} ({count})" for name, count in (holdings() - before).items())


class Audit:
    """Notes what the process holds when made, and from then on any loop error or broken device rule."""

    def __init__(self):
        self._before = holdings()
        self._errors = []
        standin.take_violations()
        asyncio.get_running_loop().set_exception_handler(self._note)

    def _note(self, loop, context):
        self._errors.append(f"unhandled: {context['message']}: {context.get('exception')!r}")

    async def findings(self):
        await asyncio.get_running_loop().shutdown_default_executor()  # host names are resolved there
        leaks = await leaked_since(self._before)
        return leaks + self._errors + [f"device rule: {rule}" for rule in standin.take_violations()]

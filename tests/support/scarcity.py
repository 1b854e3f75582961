"""A process that is short of memory or descriptors, for a while."""

import contextlib
import os
import re
import resource
from pathlib import Path

MIB = 1 << 20
# RLIMIT_AS does not reach into the heap that a thread has reserved already. RLIMIT_DATA does.
CAPS = {"address-space": (resource.RLIMIT_AS, "VmSize"), "data": (resource.RLIMIT_DATA, "VmData")}


def status_nbytes(side, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def cap_memory(side, spare, cap="data"):
    """Leave `spare` more bytes, until `lift_caps`."""
    limit, field = CAPS[cap]
    resource.setrlimit(limit, (status_nbytes(side, field) + spare, resource.getrlimit(limit)[1]))


def lift_caps(side=None):
    for limit, _ in CAPS.values():
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)


@contextlib.contextmanager
def spare_memory(nbytes, cap="data"):
    cap_memory(None, nbytes, cap)
    try:
        yield
    finally:
        lift_caps()


def allow_descriptors(side=None):
    """As many as the hard limit allows."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@contextlib.contextmanager
def spare_descriptors(count):
    before, hoard = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(hoard.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
        for descriptor in hoard:
            os.close(descriptor)

"""Asks the kernel what it allows this process."""

import ctypes
import errno
import os
from pathlib import Path

_REFUSALS = (errno.EPERM, errno.EACCES, errno.ENOSYS)


def setting(path: str | Path) -> str:
    """A file of /proc or /sys, or nothing if this kernel or container lacks it."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def field(path: str, name: str) -> str:
    """The first word after `name:` in such a file."""
    found = (line.split()[1] for line in setting(path).splitlines() if line.startswith(f"{name}:"))
    return next(found, "")


def refusal_of(call: str) -> str | None:
    """Why a system call is closed to this process, if it is. It is made with nothing to do."""
    libc, nothing = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong(0)
    if getattr(libc, call)(*[nothing] * 6) >= 0 or ctypes.get_errno() not in _REFUSALS:
        return None
    reason = os.strerror(ctypes.get_errno())
    if field("/proc/self/status", "Seccomp") in ("", "0"):
        return f"this kernel refuses {call} ({reason})"
    return f"a seccomp filter forbids {call} ({reason}); allow it in the container's or the service's profile"

"""Fails unless it runs as an ordinary user, on an installed kvflow, with no torch, verbs or CANN."""

import ctypes
import importlib.util
import os
import sys

import kvflow

assert os.geteuid() != 0
assert kvflow.__file__.startswith(sys.prefix), kvflow.__file__
assert not importlib.util.find_spec("torch")
for library in ("libibverbs.so.1", "libascendcl.so"):
    try:
        ctypes.CDLL(library)
    except OSError:
        continue
    sys.exit(f"{library} is present")

"""Gives another process torch's `npu` device. Registering it cannot be undone, so never this one."""

import gc
import importlib
import os
import sys

from . import real
from .standin import ROOT

SITE = ROOT / "tests" / "device" / "site"


def import_torch_npu():
    """For `Lab.process(prepare=)`."""
    if not real.is_real():
        sys.path.insert(0, str(SITE))
    importlib.import_module("torch_npu").npu.set_device(real.device())
    gc.freeze()  # or the leak check would walk all of torch's objects


def environment():
    """For a program that imports torch_npu."""
    paths = [] if real.is_real() else [SITE, ROOT / "tests"]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

"""Gives another process torch's `npu` or `cuda` device. That cannot be undone, so never this one."""

import gc
import importlib
import os
import sys

from . import real
from .standin import ROOT

SITE = ROOT / "tests" / "device" / "site"
_STAND_INS = {"npu": [SITE], "cuda": [SITE / "cuda", SITE]}


def _paths(kind):
    return [] if real.is_real() else [*map(str, _STAND_INS[kind]), str(ROOT / "tests")]


def import_torch_npu():
    """For `Lab.process(prepare=)`."""
    sys.path[:0] = _paths("npu")
    importlib.import_module("torch_npu").npu.set_device(real.device())
    gc.freeze()  # or the leak check would walk all of torch's objects


def import_torch_cuda():
    """For `Lab.process(prepare=)`."""
    sys.path[:0] = _paths("cuda")
    torch = importlib.import_module("torch")
    torch.cuda.set_device(real.device())
    # CUDA's threads and descriptors last as long as the process, and are no leak of a test's.
    torch.ones(1, device=f"cuda:{real.device()}").cpu()
    gc.freeze()


IMPORTS = {"npu": import_torch_npu, "cuda": import_torch_cuda}


def environment(kind="npu"):
    """For a program that imports torch_npu, or for "cuda" only torch."""
    paths = [*_paths(kind), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

"""A stand-in for the two calls of CANN's Python module with which programs choose their device."""

from types import SimpleNamespace

from torch_npu import npu


def init():
    return 0


rt = SimpleNamespace(set_device=lambda device: npu.set_device(device) or 0)

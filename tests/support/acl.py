"""The harness's own calls to libascendcl, the same for the stand-in and for a real one."""

import contextlib
import ctypes
import functools
import weakref
from ctypes import byref, c_void_p

from . import standin
from .calls import calls_into
from .real import is_real

KIND = "npu"
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
REPEATED_INIT = 100002


@functools.cache
def library():
    loaded = ctypes.CDLL(standin.NAME, ctypes.RTLD_GLOBAL) if is_real() else standin.load()
    loaded.aclGetRecentErrMsg.restype = ctypes.c_char_p
    assert loaded.aclInit(None) in (0, REPEATED_INIT), loaded.aclGetRecentErrMsg()
    return loaded


attempt, call, create = calls_into(library, lambda: library().aclGetRecentErrMsg())


def current_context():
    attempt("aclrtGetCurrentContext", byref(context := c_void_p()))
    return context.value


@contextlib.contextmanager
def on(index):
    """Enter a device's context, and leave the thread as it was, so that kvflow has to set its own."""
    before = current_context()
    call("aclrtSetDevice", index)
    try:
        yield
    finally:
        if before:
            call("aclrtSetCurrentContext", before)
        elif not is_real():
            library().standin_forget_context()


def copy(dst, src, nbytes, *, to_device):
    call("aclrtMemcpy", dst, nbytes, src, nbytes, TO_DEVICE if to_device else TO_HOST)


def copy_column(dst, src, pitch, width, height, *, to_device):
    call("aclrtMemcpy2d", dst, pitch, src, pitch, width, height, TO_DEVICE if to_device else TO_HOST)


class Stream:
    """A caller's. Its methods are called on its device, and only the stand-in's can be held."""

    def __init__(self):
        self.handle = create("aclrtCreateStream")

    def hold(self):
        standin.hold(self.handle)

    def release(self):
        if not is_real():
            standin.hold(self.handle, False)

    def copy(self, dst, src, nbytes):
        call("aclrtMemcpyAsync", dst, nbytes, src, nbytes, ON_DEVICE, self.handle)

    def synchronize(self):
        call("aclrtSynchronizeStream", self.handle)

    def close(self):
        self.release()
        call("aclrtDestroyStream", self.handle)


def _free(index, function, address):
    with on(index):
        call(function, address)


class Allocation:
    """It is freed with its last reference. Its kind is "plain", "expandable", "keyless" or "pinned"."""

    def __init__(self, nbytes, index, kind="plain"):
        self.nbytes, self.index = nbytes, index
        with on(index):
            if kind == "pinned":
                self.address = create("aclrtMallocHost", nbytes)
            else:
                self.address = create(
                    "aclrtMalloc" if kind == "plain" else f"standin_malloc_{kind}", nbytes, 0
                )
        free = "aclrtFreeHost" if kind == "pinned" else "aclrtFree"
        weakref.finalize(self, _free, index, free, self.address).atexit = False

    @property
    def __array_interface__(self):
        return {"data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1", "version": 3}

"""The harness's own calls to libcuda, the same for the stand-in and for a real one. They mirror acl.py's."""

import contextlib
import ctypes
import functools
import os
import struct
import weakref
from ctypes import byref, c_int

from . import standin
from .calls import calls_into
from .real import device, is_real
from .waiting import require

KIND = "cuda"
NAME = "libcuda.so.1"
GRANULE = 2 << 20
NON_BLOCKING = FILE_DESCRIPTOR = 1
PORTABLE_AND_MAPPED = 3
_RELAXED = 2


def load():
    """Load the library, and do not start it."""
    if is_real():
        return ctypes.CDLL(NAME)
    standin.engine()
    loaded = ctypes.CDLL(standin.build() / "cuda" / NAME)
    require(ctypes.CDLL(NAME)._handle == loaded._handle, "this process has loaded NVIDIA's own libcuda")
    return loaded


@functools.cache
def library():
    loaded = load()
    assert (code := loaded.cuInit(0)) == 0, f"cuInit gave {code}"
    return loaded


def environment():
    """For a program that looks for the library by its name."""
    if is_real():
        return dict(os.environ)
    paths = [str(standin.build() / "cuda"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(paths)}


attempt, call, create = calls_into(library)


def current_context():
    return create("cuCtxGetCurrent")


@functools.cache
def _primary_context(index):
    call("cuDeviceGet", byref(handle := c_int()), index)
    return create("cuDevicePrimaryCtxRetain", handle.value)


@contextlib.contextmanager
def on(index):
    """Enter a device's context, and leave the thread as it was, so that kvflow has to set its own."""
    call("cuCtxPushCurrent_v2", _primary_context(index))
    call("cuThreadExchangeStreamCaptureMode", byref(mode := c_int(_RELAXED)))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        create("cuCtxPopCurrent_v2")


def copy(dst, src, nbytes, *, to_device):
    call("cuMemcpy", dst, src, nbytes)
    if to_device and is_real():  # From pageable memory, it returns once the driver has taken the bytes.
        call("cuStreamSynchronize", 0)


def copy_column(dst, src, pitch, width, height, *, to_device):
    def side(address, on_device):
        return struct.pack("NNiPPPN", 0, 0, 1 + on_device, address, address, 0, pitch)

    what = side(src, not to_device) + side(dst, to_device) + struct.pack("NN", width, height)
    call("cuMemcpy2DUnaligned_v2", what)
    if to_device and is_real():
        call("cuStreamSynchronize", 0)


class Stream:
    """A caller's. Its methods are called on its device."""

    def __init__(self, flags=NON_BLOCKING, default=False):
        self.handle = 0 if default else create("cuStreamCreate", flags)
        self._gate = Allocation(4, device(), "pinned")
        self._opened, self._holds = ctypes.c_uint32.from_address(self._gate.address), 0
        self.release()

    def hold(self):
        self._holds += 1
        call("cuStreamWaitValue32_v2", self.handle, self._gate.address, self._holds, 0)

    def release(self):
        self._opened.value = self._holds

    def copy(self, dst, src, nbytes):
        call("cuMemcpyAsync", dst, src, nbytes, self.handle)

    def synchronize(self):
        call("cuStreamSynchronize", self.handle)

    def close(self):
        self.release()
        attempt("cuStreamSynchronize", self.handle)  # A test may have made the context fail.
        if self.handle:
            call("cuStreamDestroy_v2", self.handle)
        del self._gate


def _map(nbytes, index, handle_types):
    """As torch's expandable segments: a reserved range, with a mapping for each granule."""
    location = struct.pack("ii", 1, index)
    address = create("cuMemAddressReserve", nbytes, 0, 0, 0)
    for at in range(address, address + nbytes, GRANULE):
        handle = create("cuMemCreate", GRANULE, struct.pack("ii", 1, handle_types) + location + bytes(16), 0)
        call("cuMemMap", at, GRANULE, 0, handle, 0)
        call("cuMemRelease", handle)
    call("cuMemSetAccess", address, nbytes, location + struct.pack("i", 3), 1)
    return address


def _free(index, kind, address, nbytes):
    with on(index):
        if kind in ("plain", "pinned"):
            return call("cuMemFreeHost" if kind == "pinned" else "cuMemFree_v2", address)
        for at in range(address, address + nbytes, GRANULE):
            call("cuMemUnmap", at, GRANULE)
        call("cuMemAddressFree", address, nbytes)


class Allocation:
    """It is freed with its last reference. Its kind is "plain", "vmm", "keyless" or "pinned"."""

    def __init__(self, nbytes, index, kind="plain"):
        self.nbytes, self.index, whole = nbytes, index, -(-nbytes // GRANULE) * GRANULE
        with on(index):
            if kind == "pinned":
                self.address = create("cuMemHostAlloc", nbytes, PORTABLE_AND_MAPPED)
            elif kind == "plain":
                self.address = create("cuMemAlloc_v2", nbytes)
            else:
                self.address = _map(whole, index, {"vmm": FILE_DESCRIPTOR, "keyless": 0}[kind])
        self.free = weakref.finalize(self, _free, index, kind, self.address, whole)
        self.free.atexit = False

    @property
    def __array_interface__(self):
        return {"data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1", "version": 3}

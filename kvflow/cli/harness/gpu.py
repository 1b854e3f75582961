"""The few calls to NVIDIA's driver that the commands make themselves, so that they need no torch."""

import ctypes
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

from kvflow.errors import DeviceError

LIBRARY = "libcuda.so.1"
_NO_DEVICE = 100
_PORTABLE_AND_MAPPED = 3


@functools.cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise DeviceError(
            f"a GPU needs {LIBRARY} ({error}); install NVIDIA's driver, or give this container the GPU"
        ) from error


def check(code: int, doing: str) -> None:
    if code:
        library().cuGetErrorName(code, byref(name := c_char_p()))
        raise DeviceError(f"{doing} failed with CUDA error {code} ({(name.value or b'unknown').decode()})")


def call(symbol: str, *arguments: object) -> None:
    """An int is passed as a whole register, where ctypes would cut an address down to 32 bits."""
    widened = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
    check(getattr(library(), symbol)(*widened), symbol.removesuffix("_v2"))


def create(symbol: str, *arguments: object) -> int:
    """For a call whose first argument receives a handle or an address."""
    call(symbol, byref(made := c_void_p()), *arguments)
    return made.value or 0


def count() -> int:
    """Starts the driver."""
    if (code := library().cuInit(0)) == _NO_DEVICE:
        return 0
    check(code, "starting CUDA")
    call("cuDeviceGetCount", byref(found := c_int()))
    return found.value


class Gpu:
    """`device` is "cuda:N". Its context, which costs GPU memory, is made only once it is needed."""

    def __init__(self, device: str) -> None:
        self.index = int(device.removeprefix("cuda:"))
        if self.index >= (visible := count()):
            raise DeviceError(f"there is no {device}; the number of GPUs that CUDA sees here is {visible}")
        self._handle = c_int()
        call("cuDeviceGet", byref(self._handle), self.index)

    @property
    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), self._handle)
        return name.value.decode(errors="replace")

    @functools.cached_property
    def _context(self) -> int:
        return create("cuDevicePrimaryCtxRetain", self._handle)

    def make_current(self) -> None:
        call("cuCtxPushCurrent_v2", self._context)

    @contextmanager
    def current(self) -> Iterator[None]:
        self.make_current()
        try:
            yield
        finally:
            library().cuCtxPopCurrent_v2(byref(c_void_p()))

    def copy(self, dst: int, src: int, nbytes: int) -> None:
        with self.current():
            call("cuMemcpy", dst, src, nbytes)
            # From pageable memory, or within a device, that call may return before the bytes have arrived.
            call("cuStreamSynchronize", 0)


class Allocation:
    """Memory on a GPU, or `pinned` on the host. It is freed with its last reference."""

    def __init__(self, gpu: Gpu, nbytes: int, *, pinned: bool = False) -> None:
        with gpu.current():
            if pinned:
                self.address = create("cuMemHostAlloc", nbytes, _PORTABLE_AND_MAPPED)
            else:
                self.address = create("cuMemAlloc_v2", nbytes)
        self.free = weakref.finalize(
            self, _free, gpu, "cuMemFreeHost" if pinned else "cuMemFree_v2", self.address
        )
        self.free.atexit = False  # An engine may still be using it.


def _free(gpu: Gpu, symbol: str, address: int) -> None:
    # A context that has failed refuses this too, and its failure has been reported already.
    with suppress(DeviceError), gpu.current():
        call(symbol, address)

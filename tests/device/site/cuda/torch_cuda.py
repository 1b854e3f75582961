"""A stand-in for a CUDA build of torch: its `cuda` device, over the stand-in libcuda.

Put this directory, its parent and `tests/` on PYTHONPATH. `import torch` then calls `install`, through the
entry point beside this file. standin_device.py says what tensors can do. Name the device as "cuda:0".
"""

import ctypes
import threading
import weakref
from pathlib import Path

import torch
from standin_device import Operators, Streams, check_index
from support import cuda

QUEUE_DEPTH = 512  # The stand-in's streams take 1024 tasks, and kvflow's events count too.
_CUDA, _META = 1, 14  # In `c10::DeviceType`.

_lock = threading.RLock()
_started = threading.Event()


class ExternalStream:
    device = torch.device("cuda:0")

    def __init__(self, stream_ptr, device=None):
        check_index(device)
        self.cuda_stream, self._in_use, self._count = stream_ptr, [], 0

    def synchronize(self):
        with _lock, cuda.on(0):
            cuda.call("cuStreamSynchronize", self.cuda_stream)
            self._in_use, self._count = [], 0
            _streams.used.discard(self)

    def enqueue(self, copies, dst, src):
        """Queue (dst, src, nbytes) copies, and keep both tensors until they are known to be over."""
        with _lock, cuda.on(0):
            for copy in copies:
                if self._count == QUEUE_DEPTH:
                    self.synchronize()
                cuda.call("cuMemcpyAsync", *copy, self.cuda_stream)
                self._count += 1
            self._in_use.append((dst, src))
            _streams.used.add(self)


def _destroy(handle):
    with cuda.on(0):
        cuda.call("cuStreamDestroy_v2", handle)


class Stream(ExternalStream):
    def __init__(self, device=None):
        _lazy_init()
        with cuda.on(0):
            super().__init__(cuda.create("cuStreamCreate", cuda.NON_BLOCKING), device)
        weakref.finalize(self, _destroy, self.cuda_stream).atexit = False


def _lazy_init():
    cuda.library()
    _started.set()


_streams = Streams(ExternalStream(0), _lazy_init)
current_stream, stream, synchronize = _streams.current_stream, _streams.stream, _streams.synchronize


def is_initialized():
    return _started.is_set()


def current_device():
    return 0


def set_device(device):
    check_index(device)


class _Wrapper(torch.Tensor):
    """Only a subclass can be made on a device that torch was built without."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


class _CudaOperators(Operators):
    DEVICE, KEY, PINNED = "cuda:0", "CUDA", "cuda_pinned"

    def allocation(self, nbytes):
        return cuda.Allocation(nbytes, 0)

    def blank(self, dtype):
        wrapper = torch.Tensor._make_wrapper_subclass(_Wrapper, (0,), dtype=dtype, device=self.DEVICE)
        with torch._C._DisableTorchDispatch():
            return torch.Tensor._make_subclass(torch.Tensor, wrapper)

    def current_stream(self):
        return current_stream()


def _lend_device_guard():
    """Indexing needs a guard for the device, and Python cannot register one. The meta device's does nothing.

    It also makes `to("cuda")` give a tensor with no values, where the CPU's would quietly stay on the host.
    """
    c10 = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10.so")
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA] = guards[_META]


def install():
    assert not torch.backends.cuda.is_built(), "the stand-in needs a CPU build of torch"
    cuda.load()  # As the real one may, long before it starts the driver.
    _lend_device_guard()
    _CudaOperators().register()
    functions = _lazy_init, current_device, current_stream, is_initialized, set_device, stream, synchronize
    for each in (ExternalStream, Stream, *functions):
        setattr(torch.cuda, each.__name__, each)

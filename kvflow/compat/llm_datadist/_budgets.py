"""Memory for the caches that the manager allocates."""

import sys
import threading
from dataclasses import dataclass

import numpy

from ...errors import CapacityError, DeviceError
from ...memory import ascend, cuda
from ._caches import CacheDesc, Placement

_ALIGNMENT = 512  # What the NPU's operators expect of a tensor.


@dataclass(eq=False)
class Allocation:
    budget: "MemoryBudget"
    nbytes: int
    addresses: list[int]
    memory: object


class MemoryBudget:
    """Stands for the original's pool. Memory is taken only as caches need it, so it cannot fragment."""

    def __init__(self, placement: Placement, nbytes: int, device: int | None) -> None:
        self._placement = placement
        self._device = device
        self._free = nbytes
        self._lock = threading.Lock()

    def allocate(self, desc: CacheDesc) -> Allocation:
        nbytes, pitch = desc.num_tensors * desc.size, -(-desc.size // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            if nbytes > self._free:
                left = f"{self._free:,} bytes left"
                raise CapacityError(f"the {self._placement.name} pool has {left}, not {nbytes:,}")
            memory, start = self._take(desc.num_tensors * pitch + _ALIGNMENT)
            self._free -= nbytes
        start += -start % _ALIGNMENT
        return Allocation(self, nbytes, [start + i * pitch for i in range(desc.num_tensors)], memory)

    def free(self, allocation: Allocation) -> None:
        allocation.memory = None
        with self._lock:
            self._free += allocation.nbytes

    def _take(self, nbytes: int) -> tuple[object, int]:
        if self._placement is Placement.DEVICE:
            if "torch_npu" in sys.modules and sys.modules["torch"].npu.is_available():
                return self._take_from("npu", nbytes)
            if "torch_npu" not in sys.modules and ascend.is_started():
                raise DeviceError("kvflow allocates NPU memory through torch_npu; import it first")
            # A program that has not used a GPU by now may well be one for the host.
            if cuda.started_torch():
                return self._take_from("cuda", nbytes)
        try:
            array = numpy.zeros(nbytes, numpy.uint8)
        except (MemoryError, ValueError) as error:
            raise CapacityError(f"cannot allocate {nbytes:,} bytes: {error}") from None
        return array, array.ctypes.data

    def _take_from(self, kind: str, nbytes: int) -> tuple[object, int]:
        torch = sys.modules["torch"]
        runtime = getattr(torch, kind)
        device = runtime.current_device() if self._device is None else self._device
        try:
            tensor = torch.empty(nbytes, dtype=torch.uint8, device=f"{kind}:{device}")
        except RuntimeError as error:
            raise CapacityError(f"cannot allocate {nbytes:,} bytes on {kind}:{device}: {error}") from None
        # torch reuses memory that its stream has yet to finish with, and a peer's push waits for no stream.
        runtime.current_stream(device).synchronize()
        return tensor, tensor.data_ptr()

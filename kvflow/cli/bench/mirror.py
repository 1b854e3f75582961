"""A pool's twin on an NPU. Patterns are made and checked on the host, off the clock."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvflow


class Mirror:
    """With the device "cpu" it is the pool itself."""

    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        self._memory, self._device = memory, device
        if device != "cpu":
            torch = import_module("torch")
            import_module("torch_npu")

            self._host = torch.from_numpy(memory)
            self._twin = torch.empty(len(memory), dtype=torch.uint8, device=device)
            self.upload()

    def of(self, part: NDArray[Any]) -> object:
        """What to register in the place of a contiguous part of the pool."""
        if self._device == "cpu":
            return part
        address = self._twin.data_ptr() + part.ctypes.data - self._memory.ctypes.data
        return kvflow.Pointer(address, part.shape, part.dtype, device=self._device)

    def upload(self) -> None:
        if self._device != "cpu":
            self._twin.copy_(self._host)

    def download(self) -> None:
        if self._device != "cpu":
            self._host.copy_(self._twin.cpu())

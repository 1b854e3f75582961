"""A copy of a pool on a device. Patterns are made and checked on the host, off the clock."""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvflow


class Mirror:
    """With the device "cpu" there is no copy, and the pool itself is registered."""

    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        self._memory, self._device = memory, device
        if device != "cpu":
            try:
                torch = import_module("torch")
                import_module("torch_npu")
                self._torch, self._host = torch, torch.from_numpy(memory)
                self._on_device = torch.empty(len(memory), dtype=torch.uint8, device=device)
            except ImportError as error:
                raise kvflow.DeviceError(
                    f"--device needs torch and torch_npu (the npu extra): {error}"
                ) from error
            except RuntimeError as error:
                raise kvflow.DeviceError(f"cannot use {device}: {error}") from error
            self.upload()

    def of(self, part: NDArray[Any]) -> object:
        """What to register in the place of a contiguous part of the pool."""
        if self._device == "cpu":
            return part
        address = self._on_device.data_ptr() + part.ctypes.data - self._memory.ctypes.data
        return kvflow.Pointer(address, part.shape, part.dtype, device=self._device)

    def upload(self) -> None:
        if self._device != "cpu":
            self._on_device.copy_(self._host)

    def download(self) -> None:
        if self._device != "cpu":
            self._host.copy_(self._on_device.cpu())

    def prepare_snapshot(self) -> None:
        """Allocate now, so that `take_snapshot` is only one copy on the device."""
        self._snapshot = self._torch.empty(len(self._memory), dtype=self._torch.uint8, device=self._device)

    def take_snapshot(self) -> None:
        self._snapshot.copy_(self._on_device)
        self._torch.npu.synchronize(self._device)

    def matches_snapshot(self) -> bool:
        self.download()
        return bool(self._torch.equal(self._host, self._snapshot.cpu()))

"""A copy of a pool on a device. Patterns are made and checked on the host, off the clock."""

import argparse
import re
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvflow
from kvflow.cli.harness.gpu import Allocation, Gpu
from kvflow.cli.harness.worker import Worker

DEVICES = "cpu, cuda:N or npu:N"


def parse_device(text: str) -> str:
    """For a `--device` option."""
    if not re.fullmatch(r"cpu|(cuda|npu)(:[0-9]+)?", text := text.strip().lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not {DEVICES}")
    return f"{text}:0" if text in ("cuda", "npu") else text


class _OnGpu:
    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        self._memory, self._gpu = memory, Gpu(device)
        self._allocation = Allocation(self._gpu, memory.nbytes)
        self.address = self._allocation.address

    def upload(self) -> None:
        self._gpu.copy(self.address, self._memory.ctypes.data, self._memory.nbytes)

    def download(self) -> None:
        self._gpu.copy(self._memory.ctypes.data, self.address, self._memory.nbytes)


class _OnNpu:
    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        try:
            torch = import_module("torch")
            import_module("torch_npu")
            self.torch, self.host = torch, torch.from_numpy(memory)
            self.tensor = torch.empty(len(memory), dtype=torch.uint8, device=device)
        except ImportError as error:
            raise kvflow.DeviceError(
                f"--device needs torch and torch_npu (the npu extra): {error}"
            ) from error
        except RuntimeError as error:
            raise kvflow.DeviceError(f"cannot use {device}: {error}") from error
        self.address: int = self.tensor.data_ptr()

    def upload(self) -> None:
        self.tensor.copy_(self.host)

    def download(self) -> None:
        self.host.copy_(self.tensor.cpu())


class Mirror:
    """With the device "cpu" there is no copy, and the pool itself is registered."""

    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        self._memory, self._device = memory, device
        self._copy: _OnGpu | _OnNpu | None = None
        if device != "cpu":
            self._copy = _OnGpu(memory, device) if device.startswith("cuda") else _OnNpu(memory, device)
        self.address = self._copy.address if self._copy else memory.ctypes.data
        self.upload()

    def of(self, part: NDArray[Any]) -> object:
        """What to register in the place of a contiguous part of the pool."""
        if not self._copy:
            return part
        address = self.address + part.ctypes.data - self._memory.ctypes.data
        return kvflow.Pointer(address, part.shape, part.dtype, device=self._device)

    def upload(self) -> None:
        if self._copy:
            self._copy.upload()

    def download(self) -> None:
        if self._copy:
            self._copy.download()

    def prepare_snapshot(self) -> None:
        """Allocate now, so that `take_snapshot` is only one copy on the device."""
        torch = self._npu.torch
        self._snapshot = torch.empty(len(self._memory), dtype=torch.uint8, device=self._device)

    def take_snapshot(self) -> None:
        self._snapshot.copy_(self._npu.tensor)
        self._npu.torch.npu.synchronize(self._device)

    def matches_snapshot(self) -> bool:
        self.download()
        return bool(self._npu.torch.equal(self._npu.host, self._snapshot.cpu()))

    @property
    def _npu(self) -> _OnNpu:
        assert isinstance(self._copy, _OnNpu), "snapshots are for `kvflow qualify`, which takes only NPUs"
        return self._copy


class MirroredWorker(Worker):
    """Once it has a `mirror`, that is what it fills and checks."""

    mirror: Mirror | None = None

    def fill(self, blocks: list[int], seed: int) -> None:
        super().fill(blocks, seed)
        if self.mirror:
            self.mirror.upload()

    def verify(self, blocks: list[int], seed: int) -> None:
        if self.mirror:
            self.mirror.download()
        super().verify(blocks, seed)

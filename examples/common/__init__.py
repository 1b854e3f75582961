"""What the examples share: the `--device` flag, and a pool of blocks on that device."""

import argparse
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import kvflow


def device_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu, or with torch cuda:N or npu:N")
    return parser


def parse_device(description: str | None) -> str:
    return device_parser(description).parse_args().device


def torch_for(device: str) -> Any:
    """torch, with the extension that adds the device if it is not built in, such as torch_npu."""
    torch, kind = importlib.import_module("torch"), device.partition(":")[0]
    if not hasattr(torch, kind):
        importlib.import_module(f"torch_{kind}")
    return torch


class PagedMemory:
    """`layers` of shape (blocks, ...), which are read and written as NumPy arrays."""

    def __init__(self, shape: Sequence[int], dtype: str, device: str) -> None:
        self._on_host = device == "cpu"
        if self._on_host:
            self.layers: list[Any] = list(kvflow.empty(shape, dtype))
            return
        torch = torch_for(device)
        self.layers = [
            torch.empty(shape[1:], dtype=getattr(torch, dtype), device=device) for _ in range(shape[0])
        ]
        self._from_numpy = torch.from_numpy

    def store(self, blocks: Sequence[int], values: np.ndarray) -> None:
        for layer, layer_values in zip(self.layers, values, strict=True):
            for block, value in zip(blocks, layer_values, strict=True):
                if self._on_host:
                    layer[block] = value
                else:
                    layer[block].copy_(self._from_numpy(value))

    def load(self, blocks: Sequence[int]) -> np.ndarray:
        found = [[layer[block] for block in blocks] for layer in self.layers]
        return np.array(found if self._on_host else [[block.cpu().numpy() for block in row] for row in found])

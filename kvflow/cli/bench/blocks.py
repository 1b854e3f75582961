"""One end's blocks, registered with its engine."""

import numpy as np

import kvflow
from kvflow.cli.bench.method.pool import Pool, ordinary_memory
from kvflow.cli.bench.method.sizes import Shape
from kvflow.cli.bench.mirror import Mirror

CACHE = "pool"


class Blocks:
    def __init__(self, engine: kvflow.Engine, shape: Shape, *, shared: bool, device: str) -> None:
        nbytes = shape.pool_nbytes
        self.pool = Pool(kvflow.empty(nbytes, np.uint8) if shared else ordinary_memory(nbytes), shape)
        self._mirror = Mirror(self.pool.memory, device)
        self.cache = engine.register_cache(CACHE, list(map(self._mirror.of, self.pool.tensors)), access="rw")

    def fill(self, blocks: list[int], seed: int) -> None:
        self.pool.fill(blocks, seed)
        self._mirror.upload()

    def verify(self, blocks: list[int], seed: int) -> None:
        self._mirror.download()
        self.pool.verify(blocks, seed)


def check_device(device: str) -> None:
    try:
        Mirror(np.zeros(8, np.uint8), device)
    except ImportError as error:
        raise kvflow.DeviceError(f"--device needs torch and torch_npu (the npu extra): {error}") from error
    except RuntimeError as error:
        raise kvflow.DeviceError(f"cannot use {device}: {error}") from error

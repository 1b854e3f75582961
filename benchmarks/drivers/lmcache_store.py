"""LMCache's disk back end, which has no server: the initiator holds it. Each block is one chunk.

`batched_get_blocking` reads the chunks, and NumPy copies them into the blocks, under the clock.
"""

import asyncio
import os
import threading
from typing import Any

import numpy as np

from benchmarks.drivers.base import BaseDriver


class Driver(BaseDriver):
    async def open(self) -> None:
        if self.role == "target":
            return
        os.environ["LMCACHE_TRACK_USAGE"] = "false"
        import torch
        from lmcache.inprocess.v1.config import LMCacheEngineConfig
        from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
        from lmcache.inprocess.v1.storage_backend.local_disk_backend import LocalDiskBackend
        from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator

        config = LMCacheEngineConfig.from_defaults(
            local_cpu=False,
            local_disk=self.options["folder"],
            max_local_disk_size=int(self.options["disk_capacity"]) / 2**30,
            extra_config={"use_odirect": self.options["path"] == "direct"},
        )
        # Touched and aligned to pages, as its pinned memory would be beside a GPU.
        staging = torch.from_numpy(self.allocate(2 * self.nbytes, self.options)).zero_()
        self.memory = LocalCPUBackend(config, None, "cpu", memory_allocator=TensorMemoryAllocator(staging))
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        self.disk = LocalDiskBackend(config, loop, self.memory, "cpu")

    async def connect(self, remote: None) -> None:
        pass

    def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        import torch

        keys, ends = _keys(remote), np.cumsum(self.pool.block_nbytes)
        if op == "push":
            chunks = [self.memory.allocate(torch.Size([ends[-1]]), torch.uint8) for _ in keys]
        else:
            chunks = self.disk.batched_get_blocking(keys)
        for block, chunk in zip(local, chunks, strict=True):
            pieces = np.split(chunk.tensor.numpy(), ends[:-1])
            for tensor, piece in zip(self.pool.tensors, pieces, strict=True):
                np.copyto(*((piece, tensor[block]) if op == "push" else (tensor[block], piece)))
        if op == "push":
            self.disk.batched_submit_put_task(keys, chunks)
        for chunk in chunks:
            chunk.ref_count_down()

    def is_written(self, keys: list[int]) -> bool:
        return self.role == "target" or all(map(self.disk.contains, _keys(keys)))


def _keys(numbers: list[int]) -> list[Any]:
    import torch
    from lmcache.utils import CacheEngineKey

    return [CacheEngineKey("benchmark", 1, 0, number, torch.uint8) for number in numbers]

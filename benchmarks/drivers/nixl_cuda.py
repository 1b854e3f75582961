"""NIXL between GPU pools. It must match this machine's CUDA, so it is this environment's, if it has one."""

from benchmarks.conditions.stage import UnavailableError
from benchmarks.drivers import nixl_ucx
from benchmarks.drivers.cuda_base import GpuDriver


class Driver(GpuDriver, nixl_ucx.Driver):
    package, memory_type = "nixl", "VRAM"

    async def open(self) -> tuple[bytes, int]:
        self.device_index = self.gpu.index
        try:
            return await super().open()
        except Exception as error:  # NIXL's errors have no root of their own.
            raise UnavailableError(f"NIXL cannot take GPU memory here: {error!r}") from None

"""kvflow's `copy_blocks` between pinned host memory and a GPU, alone and beside a model's work."""

import asyncio
import time

import kvflow
from benchmarks.conditions.stage import UnavailableError
from benchmarks.drivers.offload import TO_DEVICE, BaseOffload

_PRODUCTS = 100


class Offload(BaseOffload):
    async def open(self) -> None:
        self._engine = await kvflow.Engine(transports=["tcp"]).start()
        self._caches = (
            self._engine.register_cache("host", self.host.pool.tensors),
            self._engine.register_cache("device", list(map(self.device.mirror.of, self.device.pool.tensors))),
        )

    async def copy(self, way: str, src: list[int], dst: list[int]) -> None:
        await self._engine.copy_blocks(*(self._caches if way == TO_DEVICE else self._caches[::-1]), src, dst)

    def tasks(self) -> int:
        return self._engine.stats()["cuda_tasks"]

    def make_matrices(self, side: int) -> None:
        try:
            import torch
        except ImportError as error:
            raise UnavailableError(f"the matrix product needs torch: {error}") from None
        if not torch.cuda.is_available():
            raise UnavailableError(
                f"the matrix product needs CUDA in torch, and {torch.__version__} has none"
            )
        # On the loop's current stream, the products would hold up each copy, which comes after that stream.
        self._torch, self._stream = torch, torch.cuda.Stream(self.options["device"])
        with torch.cuda.stream(self._stream):
            self._matrices = [
                torch.randn(side, side, dtype=torch.bfloat16, device=self.options["device"]) for _ in range(3)
            ]
        self._flops = 2 * side**3 * _PRODUCTS

    async def multiply(self, way: str | None) -> dict[str, float]:
        """The products' rate. Given a way, copies follow each other for as long as the products run."""
        if way is None:
            return {"tflop_s": await asyncio.to_thread(self._multiply)}
        with self.checked(way) as blocks:
            products = asyncio.get_running_loop().run_in_executor(None, self._multiply)
            copies, start = 0, time.perf_counter()
            while not (copies and products.done()):
                await self.copy(way, *blocks)
                copies += 1
            gb_s = copies * self.geometry.moved_nbytes / (time.perf_counter() - start) / 1e9
        return {"tflop_s": products.result(), "gb_s": gb_s}

    def _multiply(self) -> float:
        left, right, out = self._matrices
        with self._torch.cuda.stream(self._stream):
            start = time.perf_counter()
            for _ in range(_PRODUCTS):
                self._torch.matmul(left, right, out=out)
            self._stream.synchronize()
        return self._flops / (time.perf_counter() - start) / 1e12

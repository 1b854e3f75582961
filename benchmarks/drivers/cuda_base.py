"""For a library other than kvflow whose pool lies on a GPU."""

from benchmarks.drivers.base import BaseDriver, Options
from kvflow.cli.harness.gpu import Gpu
from kvflow.cli.harness.mirror import Mirror, MirroredWorker
from kvflow.cli.harness.sizes import Geometry


class GpuDriver(MirroredWorker, BaseDriver):
    """`address` is on the GPU, whose context stays current. The pool cannot be reshaped."""

    def __init__(self, role: str, geometry: Geometry, options: Options) -> None:
        super().__init__(role, geometry, options)
        self.gpu, self.mirror = Gpu(options["device"]), Mirror(self.pool.memory, options["device"])
        self.address = self.mirror.address
        self.gpu.make_current()

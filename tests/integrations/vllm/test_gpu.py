"""The connector's two halves in processes of their own, with CUDA tensors as vLLM's GPU worker makes them."""

import asyncio
import contextlib
import math
import sys
import time

import pytest
from support import any_transport, both_wires, cuda, on_gpu, real
from support.streams import Stream
from support.torch_device import import_torch_cuda

from .rig import Server

pytestmark = [on_gpu, pytest.mark.heavy, pytest.mark.usefixtures("torch")]

PROMPT = range(100, 175)


class GpuServer(Server):
    """`memory` mirrors the device. `layout` is one of vLLM's orders of layer, block, head, token and dim."""

    def __init__(self, layout, **options):
        self._layout, self._mirrored = layout, []
        super().__init__(**options)
        self.start()

    def registered(self, tensors):
        """Each layer is a (block, head, token, dim) view of one buffer of bytes, whatever the order."""
        torch, first = sys.modules["torch"], next(iter(tensors.values()))
        sizes = dict(zip("LBHNC", (len(tensors), *first.view("int8").shape), strict=True))
        raw = torch.zeros(math.prod(sizes.values()), dtype=torch.int8, device=f"cuda:{real.device()}")
        views = raw.view([sizes[axis] for axis in self._layout]).permute(*map(self._layout.index, "LBHNC"))
        on_device = {name: views[index].view(torch.int32) for index, name in enumerate(tensors)}
        self._mirrored += [(torch.from_numpy(tensors[name]), view) for name, view in on_device.items()]
        return on_device

    def compute(self, prompt, params=None):
        """Its KV reaches the device only with `upload`."""
        self.computed, params = self.prefill(prompt, params)
        return params

    def upload(self):
        for mirror, view in self._mirrored:
            view.copy_(mirror)

    def receives(self, prompt, params, tokens):
        waiting = self.queue(prompt, params)
        assert self.admit(waiting) == tokens and self.load(waiting)
        for mirror, view in self._mirrored:
            mirror.copy_(view)
        return self.holds(waiting, range(tokens)) and self.untouched([0, *self.free])


async def serving(lab, stack, layout, **options):
    def start(side):
        side.server = GpuServer(layout, transports=transports, **options)

    def stop(side):
        vars(side).pop("server").close()

    transports = ["tcp"] if lab.transport == "tcp" else None
    child = await lab.process(prepare=import_torch_cuda)
    await child.run(start)
    stack.push_async_callback(child.run, stop)
    return lambda function, *args: child.run(lambda side: function(side.server, *args))


def offer(server, prompt):
    params = server.compute(prompt)
    server.upload()
    server.step()
    return params


def release(server):
    server.release(server.computed)


@both_wires
async def test_a_hand_off_is_resharded_between_layouts_also_after_vllm_has_borrowed_the_memory(lab):
    def lend(server):
        for call in "unregister", "restore":
            for worker in server.workers:
                getattr(worker, call)()

    async with contextlib.AsyncExitStack() as stack:
        prefill, decode = await asyncio.gather(
            serving(lab, stack, "LBNHC", tp=2, heads=4), serving(lab, stack, "BLHNC", heads=4, block_size=32)
        )
        for prompt in PROMPT, PROMPT[5:]:
            params = await prefill(offer, prompt)
            assert await decode(GpuServer.receives, prompt, params, len(prompt) - 1)
            await prefill(release)
            await asyncio.gather(prefill(lend), decode(lend))


@any_transport
async def test_a_save_waits_for_the_models_stream_and_another_server_loads_it(fleet):
    def save(server):
        torch = sys.modules["torch"]
        server.compute(PROMPT, {})
        server.upload()
        with contextlib.closing(Stream(cuda)) as held:
            held.hold()
            with torch.cuda.stream(torch.cuda.ExternalStream(held.handle, f"cuda:{real.device()}")):
                server.step()
            time.sleep(0.2)  # Long enough for a save that does not wait to end.
            server.step()
            assert not server.released
            held.release()
            release(server)

    options = {"store": True, "registry": fleet.url, "lookup_timeout": 20}
    async with contextlib.AsyncExitStack() as stack:
        first = await serving(fleet.lab, stack, "LBNHC", store_capacity="1MiB", **options)
        second = await serving(fleet.lab, stack, "LBHNC", **options)
        await first(save)
        assert await second(GpuServer.receives, PROMPT, None, 64)

"""Write pieces of 32 KiB to 16 MiB into another process, singly and in batches of 32, and time it.

Latency is each call's own, so it stays a latency at any concurrency. Concurrent calls write the same
bytes to the same place. Each case writes bytes that no earlier one did, and the receiver checks them all.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from typing import Any

import numpy as np
from common import device_parser, torch_for

import kvflow

KIB, BATCH = 1024, 32
SIZES = [32 * KIB << step for step in range(10)]
SHIFT = 4 * KIB  # Each case reads the source this much further on.


def words(offset: int, nbytes: int) -> np.ndarray:
    """What the source holds there. No two of its 64-bit words are the same."""
    first = offset // 8 + 1
    return (np.arange(first, first + nbytes // 8, dtype=np.uint64) * 0x9E3779B97F4A7C15).view(np.uint8)


def chunks(nbytes: int) -> list[tuple[int, int]]:
    return [(offset, min(SIZES[-1], nbytes - offset)) for offset in range(0, nbytes, SIZES[-1])]


class Buffer:
    def __init__(self, nbytes: int, device: str) -> None:
        self._on_host = device == "cpu"
        if self._on_host:
            self.memory: Any = kvflow.empty(nbytes, "uint8")
            return
        torch = torch_for(device)
        self.memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._from_numpy = torch.from_numpy

    def fill(self) -> None:
        for offset, nbytes in chunks(len(self.memory)):
            if self._on_host:
                self.memory[offset : offset + nbytes] = words(offset, nbytes)
            else:
                self.memory[offset : offset + nbytes].copy_(self._from_numpy(words(offset, nbytes)))

    def holds(self, start: int, total: int) -> bool:
        for offset, nbytes in chunks(total):
            part = self.memory[offset : offset + nbytes]
            if not np.array_equal(
                part if self._on_host else part.cpu().numpy(), words(start + offset, nbytes)
            ):
                return False
        return True


async def receive(address: str, nbytes: int, device: str) -> None:
    inbox = Buffer(nbytes, device)
    async with kvflow.Engine("receiver") as engine:
        engine.register_region("inbox", inbox.memory, access="rw")
        sender = await engine.link(address)
        await engine.send(sender, "ready")
        while case := (await engine.receive(timeout=600))[1]:
            await engine.send(sender, inbox.holds(*case))
        await sender.closed()


def run_receiver(address: str, nbytes: int, device: str) -> None:
    asyncio.run(receive(address, nbytes, device))


async def sweep(engine: kvflow.Engine, sizes: list[int], options: argparse.Namespace) -> None:
    cases = [(size, count) for size in sizes for count in (1, BATCH)]
    source = Buffer(BATCH * sizes[-1] + SHIFT * len(cases), options.device)
    source.fill()
    ours = engine.register_region("source", source.memory)
    receiver, _ = await engine.receive(timeout=120)
    theirs = await receiver.region("inbox")

    async def write(spans: list[tuple[int, int, int]]) -> list[float]:
        latencies = []
        for _ in range(options.repeats):
            began = time.perf_counter()
            await engine.write(ours, theirs, spans, timeout=120)
            latencies.append(time.perf_counter() - began)
        return latencies

    print(f"Over {receiver.transport}, with {options.concurrency} at a time")
    print(f"{'KiB':>6} {'pieces':>6} {'median us':>10} {'GB/s':>7}")
    for number, (size, count) in enumerate(cases):
        await engine.write(ours, theirs, [(0, 0, size * count)], timeout=120)  # Warms the pages.
        start = SHIFT * (number + 1)
        spans = [(start + piece * size, piece * size, size) for piece in range(count)]
        began = time.perf_counter()
        writers = await asyncio.gather(*(write(spans) for _ in range(options.concurrency)))
        seconds = time.perf_counter() - began

        await engine.send(receiver, [start, size * count])
        assert (await engine.receive(timeout=120))[1], f"wrong bytes after {count} × {size}"
        latencies = [latency for writer in writers for latency in writer]
        rate = len(latencies) * count * size / seconds / 1e9
        print(f"{size // KIB:>6} {count:>6} {statistics.median(latencies) * 1e6:>10.1f} {rate:>7.2f}")
    await engine.send(receiver, None)
    await engine.unlink(receiver)
    print("All bytes checked")


async def main(options: argparse.Namespace) -> None:
    sizes = [size for size in SIZES if size <= options.largest * KIB]
    async with kvflow.Engine("sender", listen="127.0.0.1:0") as engine:
        arguments = engine.address, BATCH * sizes[-1], options.device
        process = multiprocessing.get_context("spawn").Process(
            target=run_receiver, args=arguments, daemon=True
        )
        process.start()
        await sweep(engine, sizes, options)
    process.join()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


if __name__ == "__main__":
    parser = device_parser(__doc__)
    parser.add_argument("--concurrency", type=positive, default=1, help="calls in flight (default: 1)")
    parser.add_argument(
        "--repeats", type=positive, default=20, help="calls of each writer in a case (default: 20)"
    )
    choices = [size // KIB for size in SIZES]
    parser.add_argument(
        "--largest",
        type=int,
        default=choices[-1],
        choices=choices,
        metavar="KIB",
        help="stop at this size (default: 16384)",
    )
    asyncio.run(main(parser.parse_args()))

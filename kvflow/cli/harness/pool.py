"""The memory that is moved, and the patterns that prove it arrived."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.sizes import KIB, Geometry

Words = NDArray[np.uint64]

_CHUNK_NBYTES = 256 * KIB  # keeps the patterns' temporaries out of the memory workload's figure


def ordinary_memory(nbytes: int, *, huge_pages: bool = True) -> NDArray[np.uint8]:
    buffer = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel without transparent huge pages
        buffer.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(buffer, np.uint8)


class BlockPool:
    """One pre-faulted buffer cut into `tensors`, each a uint8 array of [blocks, bytes in a block]."""

    def __init__(self, memory: NDArray[np.uint8], geometry: Geometry) -> None:
        memory.fill(0)
        self.memory, self.blocks = memory, geometry.blocks
        self.block_nbytes = np.array(geometry.block_nbytes, np.int64)
        self.offsets = (np.cumsum(self.block_nbytes) - self.block_nbytes) * self.blocks
        self.tensors = [part.reshape(self.blocks, -1) for part in np.split(memory, self.offsets[1:])]

    def starts(self, blocks: Sequence[int], base: int) -> NDArray[np.int64]:
        """Where `blocks` start, as [tensors, blocks], in a pool like this one at `base`."""
        within = self.block_nbytes[:, None] * np.array(blocks, np.int64)
        starts: NDArray[np.int64] = (self.offsets + base)[:, None] + within
        return starts

    def fill(self, blocks: list[int], seed: int) -> None:
        for _, words, chunk, expected in self._pattern(blocks, seed):
            words[chunk] = expected

    def verify(self, blocks: list[int], seed: int) -> None:
        for index, words, chunk, expected in self._pattern(blocks, seed):
            if not np.array_equal(words[chunk], expected):
                block = chunk[(words[chunk] != expected).any(axis=1).argmax()]
                raise MeasurementError(f"wrong bytes arrived in block {block} of tensor {index}")

    def _pattern(self, blocks: list[int], seed: int) -> Iterator[tuple[int, Words, list[int], Words]]:
        """Words that depend on the seed, the tensor, the place in `blocks` and the offset."""
        rng = np.random.default_rng(seed)
        ramp = rng.integers(1 << 64, size=self.block_nbytes.max() // 8, dtype=np.uint64)
        for index, tensor in enumerate(self.tensors):
            words = tensor.view(np.uint64)
            salts = rng.integers(1 << 64, size=(len(blocks), 1), dtype=np.uint64)
            step = max(1, _CHUNK_NBYTES // tensor.shape[1])
            for at in range(0, len(blocks), step):
                yield index, words, blocks[at : at + step], ramp[: words.shape[1]] + salts[at : at + step]

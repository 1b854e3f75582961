"""Paged caches whose every word says where it came from."""

import contextlib
import ctypes
import zlib

import numpy as np

from .memory import new_memory

# Seeds: the test's own process, its child, and blocks that have gone to another request.
NEAR, FAR, REUSED = 1, 2, 3
TORN = "torn"

_PROCESS = ctypes.CDLL(None)


@contextlib.contextmanager
def racing_on_purpose():
    """Have ThreadSanitizer, if it is loaded, overlook what this thread touches meanwhile."""
    if not hasattr(_PROCESS, "__tsan_init"):
        yield
        return
    _PROCESS.AnnotateIgnoreReadsBegin(None, 0)
    try:
        yield
    finally:
        _PROCESS.AnnotateIgnoreReadsEnd(None, 0)


GUARD_WORDS = 512
GUARD = 0xA5A5_A5A5_A5A5_A5A5

# A word is (seed | layer << 8 | block << 16 | position << 40) times an odd number. That spreads the
# seed over all eight bytes, and can be undone.
_SPREAD = 0x9E37_79B9_7F4A_7C15
_GATHER = np.uint64(pow(_SPREAD, -1, 2**64))


def noise(seed, nbytes):
    """Random bytes that any process can make again from the seed."""
    return np.random.default_rng(seed).integers(0, 256, nbytes, dtype=np.uint8)


def moved(seed, src_blocks, dst_blocks):
    """What `Pool.received` gives after those blocks came from a pool with that seed."""
    return {int(dst): (seed, int(src)) for src, dst in zip(src_blocks, dst_blocks, strict=True)}


class Pool:
    """`layers` tensors of shape (blocks, block_nbytes), with guard bytes around each."""

    def __init__(self, seed, *, layers=2, blocks=16, block_nbytes=1024, memory="ordinary"):
        words = block_nbytes // 8
        self.memory = new_memory((layers, blocks * words + 2 * GUARD_WORDS), np.uint64, memory)
        self._rows = self.memory.array
        self._rows[:, :GUARD_WORDS] = self._rows[:, -GUARD_WORDS:] = GUARD
        self._words = [row[GUARD_WORDS:-GUARD_WORDS].reshape(blocks, words) for row in self._rows]
        self._positions = (np.arange(words, dtype=np.uint64) << np.uint64(40)) * np.uint64(_SPREAD)
        self.arrays = [layer.view(np.uint8) for layer in self._words]
        self.layers = [self.memory.tensor(array) for array in self.arrays]
        self.blocks = range(blocks)
        self.fill(seed)

    def fill(self, seed):
        """Overwrite every block, as the next request to own them would."""
        self.seed = seed
        for index, layer in enumerate(self._words):
            np.add(self._first_words(index)[:, None], self._positions, out=layer)
        self.memory.upload()

    def origins(self, layer):
        """Map each changed block of a layer to the (seed, layer, block) it now holds, or to TORN."""
        self.memory.download(self._rows[layer])
        guards = self._rows[layer, :GUARD_WORDS], self._rows[layer, -GUARD_WORDS:]
        assert all((guard == GUARD).all() for guard in guards), f"a write strayed outside layer {layer}"
        words = self._words[layer]
        whole = (words - self._positions == words[:, :1]).all(axis=1)
        changed = np.flatnonzero(~whole | (words[:, 0] != self._first_words(layer)))
        labels = (words[changed, 0] * _GATHER).tolist()
        return {
            block: (label & 0xFF, label >> 8 & 0xFF, label >> 16) if whole[block] else TORN
            for block, label in zip(changed.tolist(), labels, strict=True)
        }

    def received(self):
        """Map each changed block to the (seed, block) that all its layers now hold, or to TORN."""
        layers = [self.origins(index) for index in range(len(self.layers))]
        found = {}
        for block in sorted(set().union(*layers)):
            first = layers[0].get(block, TORN)
            whole = first != TORN and all(
                origins.get(block) == (first[0], index, first[2]) for index, origins in enumerate(layers)
            )
            found[block] = (first[0], first[2]) if whole else TORN
        return found

    @racing_on_purpose()
    def touched(self):
        """Whether anything has begun to land. Quick enough to catch a transfer in flight."""
        firsts = (self.memory.download(layer[:, 0]) for layer in self._words)
        return any((words != self._first_words(i)).any() for i, words in enumerate(firsts))

    def sample(self):
        """A checksum of one word in every 16 KiB, taken faster than a running copy could finish."""
        return zlib.crc32(b"".join(self.memory.download(row[::2048]).tobytes() for row in self._rows))

    def _first_words(self, layer):
        blocks = np.arange(len(self.blocks), dtype=np.uint64)
        return (blocks << np.uint64(16) | np.uint64(layer << 8 | self.seed)) * np.uint64(_SPREAD)

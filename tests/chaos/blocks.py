"""Blocks that hold either a request's bytes or a canary."""

import contextlib
import secrets
from collections import deque
from typing import NamedTuple

import numpy as np

from ..support.memory import new_memory
from .findings import Finding

LAYERS = 2
_SPREAD = 0x9E37_79B9_7F4A_7C15


class Size(NamedTuple):
    layer_nbytes: int
    blocks: int
    most: int  # Blocks in one transfer.
    weight: int
    keys: int  # In the store.


SIZES = {
    "small": Size(1 << 10, 2048, 4, 80, 1024),  # 2 to 8 KiB
    "medium": Size(16 << 10, 256, 4, 18, 256),  # 32, 64, 96 and 128 KiB
    "large": Size(256 << 10, 48, 6, 2, 24),  # 0.5 to 3 MiB, so several slices
}


class NoRoom(Exception):
    pass


class Blocks:
    """A cache, whose free blocks rest for as long as they can before their canaries are checked."""

    def __init__(self, engine, size, memory):
        shape = SIZES[size]
        self.size = size
        self.block_nbytes = LAYERS * shape.layer_nbytes
        self._memory = new_memory((shape.blocks, LAYERS, shape.layer_nbytes // 8), np.uint64, memory)
        self._words = self._memory.array
        self._positions = np.arange(self._words[0].size, dtype=np.uint64).reshape(LAYERS, -1) * np.uint64(
            _SPREAD
        )
        # Each process has its own, or one freed block could land in another unnoticed.
        self._canary = np.uint64(secrets.randbits(64))
        self._words[:] = self._canary
        self._memory.upload()
        self._free = deque(range(shape.blocks))
        self._last_uses = ["nothing"] * shape.blocks
        octets = self._words.view(np.uint8)
        self.layers = [self._memory.tensor(octets[:, layer]) for layer in range(LAYERS)]
        self.flat = self._memory.tensor(octets.reshape(-1))
        self.cache = engine.register_cache(size, self.layers)
        self.region = engine.register_region(f"all {size}", self.flat)

    @property
    def taken(self):
        return len(self._words) - len(self._free)

    @property
    def canary(self):
        return int(self._canary)

    @contextlib.contextmanager
    def take(self, count, use):
        """They are overwritten on the way out, with no wait in between."""
        if count > len(self._free):
            raise NoRoom
        blocks = [self._free.popleft() for _ in range(count)]
        self._check_canaries(blocks)
        try:
            yield blocks
        finally:
            for block in reversed(blocks):  # Against the direction of a copy that is still running.
                self._words[block] = self._canary
                self._memory.upload(self._words[block])
                self._last_uses[block] = use
            self._free += blocks

    def fill(self, blocks, label):
        """A block's words depend on their places, and on its own label. Those count up from `label`."""
        for own, block in enumerate(blocks, label):
            self._memory.upload(np.add(self._positions, np.uint64(own), out=self._words[block]))

    def check(self, blocks, label, use):
        for own, block in enumerate(blocks, label):
            if wrong := self._differing(block, self._positions + np.uint64(own)):
                raise Finding(
                    f"wrong bytes: {use} succeeded with {wrong:,} wrong words in a {self.size} block"
                )

    def check_lacks(self, blocks, canary, use):
        """`canary` is what a sender wrote to its source once its call had ended."""
        for block in blocks:
            if late := self._words[block].size - self._differing(block, np.uint64(canary)):
                raise Finding(
                    f"late read: {late:,} words of a {self.size} block were read from "
                    f"the source of a {use} that had ended"
                )

    def spans(self, src_blocks, dst_blocks):
        nbytes = self.block_nbytes
        return [(src * nbytes, dst * nbytes, nbytes) for src, dst in zip(src_blocks, dst_blocks, strict=True)]

    def check_free(self):
        self._check_canaries(self._free)

    def _check_canaries(self, blocks):
        for block in blocks:
            if wrong := self._differing(block, self._canary):
                raise Finding(
                    f"late write: {wrong:,} words of a free {self.size} block have changed "
                    f"since its {self._last_uses[block]} ended"
                )

    def _differing(self, block, expected):
        return np.count_nonzero(self._memory.download(self._words[block]) != expected)

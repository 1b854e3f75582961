"""One rank's paged share of a model, in which each element says where in the request it belongs."""

import zlib
from dataclasses import dataclass

import numpy as np

import kvflow

from .memory import new_memory

SENTINEL = 0xDEAD_BEEF
CANONICAL = ("kv", "block", "token", "head", "dim")
TOKEN_MAJOR, HEAD_MAJOR = "kv block token head dim", "kv block head token dim"


def reference(layer, tokens, heads, dim):
    """The unsharded request's (kv, token, head, dim) values. It shares no code with the planner."""
    kv, token, head, at = np.ix_(range(2), tokens, heads, range(dim))
    return ((kv + 2 * (head + 64 * (at + 256 * token))) ^ zlib.crc32(repr(layer).encode())).astype(np.uint32)


@dataclass(frozen=True)
class Spec:
    """One side of a deployment. `stages` lists each pipeline stage's layers."""

    tp: int = 1
    heads: int = 8
    block_size: int = 16
    axes: str = TOKEN_MAJOR
    stages: tuple = ((0, 1),)
    dim: int = 8
    tokens: range = range(64)
    tag: str = ""

    def ranks(self, engine, memory="ordinary", name="kv"):
        return [
            Rank(engine, f"{name}-{stage}-{rank}", self, layers, rank, memory)
            for stage, layers in enumerate(self.stages)
            for rank in range(self.tp)
        ]


class Rank:
    """A registered cache full of sentinels, with shuffled blocks for `spec.tokens` and two to spare."""

    def __init__(self, engine, name, spec, layers, rank=0, memory="ordinary"):
        self.spec, self.layers, size = spec, layers, spec.block_size
        first = rank * spec.heads // spec.tp
        self.heads = range(first, first + max(1, spec.heads // spec.tp))
        self._first_block = spec.tokens.start // size
        count = -(-spec.tokens.stop // size) - self._first_block
        self.blocks = np.random.default_rng(zlib.crc32(name.encode())).permutation(count + 2)[:count]
        sizes = dict(zip(CANONICAL, (2, count + 2, size, len(self.heads), spec.dim), strict=True))
        axes = spec.axes.split()
        self._memory = new_memory((len(layers), *(sizes[axis] for axis in axes)), np.uint32, memory)
        stored = self._memory.array
        stored[:] = SENTINEL
        self._memory.upload()
        self._values = stored.transpose(0, *(1 + axes.index(axis) for axis in CANONICAL))
        shard = kvflow.Shard(rank, spec.tp, spec.heads)
        by_key = dict(zip(layers, map(self._memory.tensor, stored), strict=True))
        self.cache = engine.register_cache(name, by_key, axes=spec.axes, shard=shard, tag=spec.tag)

    def select(self, tokens=None, layers=None):
        tokens = self.spec.tokens if tokens is None else tokens
        blocks = self.blocks[tokens.start // self.spec.block_size - self._first_block :]
        return self.cache.select(blocks, tokens=tokens, layers=layers)

    def compute(self):
        self._write(self._values, self.spec.tokens, self.layers)
        self._memory.upload()
        return self

    def holds(self, tokens=None, layers=None):
        """Whether exactly these tokens and layers are there, with sentinels everywhere else."""
        self._memory.download()
        expected = np.full_like(self._values, SENTINEL)
        self._write(
            expected,
            self.spec.tokens if tokens is None else tokens,
            self.layers if layers is None else layers,
        )
        return np.array_equal(self._values, expected)

    def untouched(self):
        return self.holds(layers=())

    def _write(self, values, tokens, layers):
        blocks, offsets = np.divmod(np.array(tokens, int), self.spec.block_size)
        for key in layers:
            where = np.s_[:, self.blocks[blocks - self._first_block], offsets]
            values[self.layers.index(key)][where] = reference(key, tokens, self.heads, self.spec.dim)

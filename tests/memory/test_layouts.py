"""Random layouts and block lists, compared with NumPy indexing."""

import hashlib
import math

import numpy as np
import pytest
from support import every_path, noise
from support.memory import new_memory

AXES = ["block", "kv", "token", "head", "dim"]
CASES = 40


class Scattered:
    """A cache whose layers are padded, stepped and reversed views of noise, in a random axis order.

    Built from a seed, so each process can make its own copy of either side.
    """

    def __init__(self, seed, sizes, dtype, layers, axes, memory="ordinary"):
        rng = np.random.default_rng(seed)
        self.axes = axes
        self.memory, self.layers, self.tensors = [], [], []
        for _ in range(layers):
            stored = list(rng.permutation(AXES)) if rng.random() < 0.5 else axes
            steps = rng.choice([1, 2, -1], len(AXES), p=[0.8, 0.1, 0.1])
            pads = rng.choice([0, 1], len(AXES), p=[0.8, 0.2])
            shape = [
                sizes[axis] * abs(step) + pad for axis, step, pad in zip(stored, steps, pads, strict=True)
            ]
            # One spare byte lets the elements start at an odd address.
            nbytes, offset = math.prod(shape) * np.dtype(dtype).itemsize, rng.integers(2)
            self.memory.append(made := new_memory(nbytes + 1, np.uint8, memory))
            raw = made.array
            raw[:] = noise(rng.integers(2**32), nbytes + 1)
            made.upload()
            view = raw[offset : offset + nbytes].view(dtype).reshape(shape)
            view = view[tuple(slice(pad, None) for pad in pads)][tuple(slice(None, None, s) for s in steps)]
            self.layers.append(view.transpose([stored.index(axis) for axis in axes]))
            self.tensors.append(made.tensor(self.layers[-1]))

    def by_block(self, layer):
        return self.layers[layer].transpose([self.axes.index(axis) for axis in AXES])

    def digest(self):
        return [hashlib.sha256(each.download()).hexdigest() for each in self.memory]


def draw(seed, same_order):
    """Arguments for a source and a destination, and the block ids for each."""
    rng = np.random.default_rng(seed)
    dims = rng.choice([1, 2]), rng.choice([1, 3, 16]), rng.choice([1, 2, 5]), rng.choice([1, 7, 64, 128])
    sizes = dict(zip(AXES[1:], dims, strict=True))
    dtype, layers = rng.choice(["uint8", "uint16", "uint32", "uint64"]), rng.integers(1, 4)
    orders = [rng.permutation(AXES).tolist() if rng.random() < 0.7 else AXES for _ in range(2)]
    blocks = rng.integers(1, 25, 2)
    count = rng.integers(1, blocks[1] + 1)
    if rng.random() < 0.3:  # runs of neighbours, which the engine merges
        ids = np.arange(count) % blocks[0], np.arange(blocks[1] - count, blocks[1])
    else:
        ids = rng.integers(0, blocks[0], count), rng.permutation(blocks[1])[:count]
    src = ([seed, 0], sizes | {"block": blocks[0]}, dtype, layers, orders[0])
    dst = ([seed, 1], sizes | {"block": blocks[1]}, dtype, layers, orders[0 if same_order else 1])
    return src, dst, ids


def predict(src, dst, ids):
    src, dst = Scattered(*src), Scattered(*dst)
    for layer in range(len(src.layers)):
        dst.by_block(layer)[ids[1]] = src.by_block(layer)[ids[0]]
    return dst.digest()


def register(side, name, arguments):
    made = side.pools[name] = Scattered(*arguments, side.shape["memory"])
    return side.engine.register_cache(name, made.tensors, axes=" ".join(made.axes), access="rw")


@every_path
@pytest.mark.parametrize("same_order", [True, False], ids=["same-order", "any-order"])
@pytest.mark.parametrize(("way", "first_seed"), [("pull", 0), ("push", 1000), ("copy", 2000)])
async def test_transfers_agree_with_numpy_indexing(pair, way, first_seed, same_order):
    for seed in range(first_seed, first_seed + CASES):
        src, dst, ids = draw(seed, same_order)
        name = f"seed-{seed}"
        if way == "copy":
            caches = register(pair.near, f"{name}-src", src), register(pair.near, name, dst)
            await pair.engine.copy_blocks(*caches, *ids)
        elif way == "pull":
            await pair.far.do(register, name, src)
            await pair.engine.pull_blocks(await pair.peer.cache(name), register(pair.near, name, dst), *ids)
        else:
            await pair.far.do(register, name, dst)
            await pair.engine.push_blocks(register(pair.near, name, src), await pair.peer.cache(name), *ids)

        def digest(side, name=name):
            # Word of a push comes by way of another process. ThreadSanitizer sees only the engine's lock.
            side.engine.stats()
            return side.pools.pop(name).digest()

        found = await pair.far.run(digest) if way == "push" else digest(pair.near)
        assert found == predict(src, dst, ids), f"seed {seed}: {src} to {dst}"

"""The folders of the store's nodes, and what is done to their files while a node is dead."""

import tempfile
from pathlib import Path

# How often each kind of file is harmed. The header is left alone more, since it holds the node's identity.
_CHANCES = {".data": 0.5, ".index": 0.25, ".notes": 0.25, ".header": 0.05}
_FLIPS = 64


def folder_of(name):
    """It lies in the sandbox's own file system, and goes with that."""
    return Path(tempfile.gettempdir(), f"disk-{name}")


def damage(name, rng, tally):
    for file in sorted(folder_of(name).iterdir()):
        if rng.random() < _CHANCES[file.suffix] and (data := bytearray(file.read_bytes())):
            harm = rng.choice([_cut, _zeroed, _flipped])
            harm(data, rng)
            file.write_bytes(data)
            tally["files", harm.__name__.lstrip("_")] += 1


def _cut(data, rng):
    del data[rng.randrange(len(data)) :]


def _zeroed(data, rng):
    start = rng.randrange(len(data))
    end = rng.randint(start + 1, len(data))
    data[start:end] = bytes(end - start)


def _flipped(data, rng):
    for _ in range(rng.randint(1, _FLIPS)):
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)

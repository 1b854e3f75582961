"""Makes a Python target a libFuzzer program: `python -m tests.fuzz.python_target NAME FLAG...`."""

import contextlib
import importlib
import random
import sys
from pathlib import Path

import atheris

from .variants import some_variant


def mutate(data, most, seed):
    """Half of the time, keep the message well formed. Bytes alone seldom get past its nested lengths."""
    chance = random.Random(seed)
    if chance.random() < 0.5:
        with contextlib.suppress(ValueError, OverflowError, RecursionError):
            variant = some_variant(data[1:], chance, lambda old: atheris.Mutate(old, len(old) + 16))
            return (data[:1] + variant)[:most]
    return atheris.Mutate(data, most)


def main():
    name, last = sys.argv.pop(1), sys.argv[-1]
    seeding = last.startswith("--seeds=")
    with contextlib.nullcontext() if seeding else atheris.instrument_imports(include=["kvflow"]):
        target = importlib.import_module(f"{__package__}.{name}").TARGET
    with target.running():
        if not seeding:
            atheris.Setup(sys.argv, target.play, custom_mutator=mutate)
            return atheris.Fuzz()
        for case in target.cases:
            for number, seed in enumerate(target.seeds(case)):
                Path(last.removeprefix("--seeds="), f"{case.__name__}-{number}").write_bytes(seed)


main()

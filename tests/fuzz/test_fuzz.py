"""Keeps the fuzzers working. `make fuzz` is what looks for faults."""

import pytest

from . import messages, texts
from .runner import NATIVE, PYTHON, fuzz
from .variants import every_variant

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("target", [*NATIVE, *PYTHON])
def test_a_target_accepts_its_seeds_and_finds_more_from_them(target, tmp_path):
    result = fuzz(target, 2, tmp_path, "-seed=1")
    assert result.edges > result.seeded_edges


@pytest.mark.parametrize("target", [messages.TARGET, texts.TARGET], ids=PYTHON)
def test_one_wrong_value_anywhere_in_a_message_gives_a_documented_error(target):
    with target.running():
        for seed in [seed for case in target.cases for seed in target.seeds(case)]:
            for variant in every_variant(seed[1:]):
                target.play(seed[:1] + variant)

"""How often a round is repeated."""

from collections.abc import Callable

from kvflow.cli.harness.timing import Timing

_ENOUGH_SECONDS = 0.4
_FEWEST = 2


def repeat(count: int, one_round: Callable[[], Timing]) -> list[Timing]:
    """One round to warm up, then `count` that are returned: fewer if they are slow."""
    one_round()
    timings: list[Timing] = []
    while len(timings) < count:
        timings.append(one_round())
        if len(timings) >= _FEWEST and sum(timing.seconds for timing in timings) >= _ENOUGH_SECONDS:
            break
    return timings

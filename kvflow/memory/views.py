"""Whether strided views of memory have a byte in common. It works on addresses, and reads none of them."""

import itertools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

Step = tuple[int, int]  # A count and a stride in bytes.

# The exact question is NP-complete. Views that NumPy cannot settle in this many steps count as overlapping.
_MAX_WORK: Any = 100_000  # NumPy's stubs allow only -1 and 0, though it takes any number.


class View(NamedTuple):
    """Runs of bytes from `start` up to `stop`. Its steps go up through memory, the longest first."""

    start: int
    stop: int
    run: int
    steps: tuple[Step, ...] = ()


def view_of(address: int, run: int, steps: Iterable[Step]) -> View:
    """The bytes of a tensor that is not empty, whatever the order and direction of its axes."""
    reach, outer = 0, list[Step]()
    for count, stride in sorted(steps, key=lambda step: abs(step[1])):
        address += min(0, (count - 1) * stride)
        if not outer and abs(stride) == run:
            run *= count
        elif count > 1:
            outer.insert(0, (count, abs(stride)))
            reach += (count - 1) * abs(stride)
    return View(address, address + reach + run, run, tuple(outer))


def any_overlap(views: Sequence[View]) -> bool:
    """Whether a byte lies in two of the views, or twice in one."""
    shapes = {(view.run, view.steps) for view in views if view.steps}
    return any(itertools.starmap(_repeats, shapes)) or any(
        meet(views[one], views[other]) for one, other in near_pairs(views)
    )


def meet(one: View, other: View) -> bool:
    origin = min(one.start, other.start) - 1  # NumPy takes no address of 0.
    try:
        return numpy.shares_memory(_array(one, origin), _array(other, origin), max_work=_MAX_WORK)
    except (numpy.exceptions.TooHardError, OverflowError, ValueError):
        return True


def near_pairs(views: Sequence[View]) -> Iterator[tuple[int, int]]:
    """The indices of all views that may meet, found without trying every pair."""
    for group in _groups(sorted(zip(views, itertools.count()))):
        yield from itertools.combinations(group, 2)


def _groups(ordered: list[tuple[View, int]]) -> Iterator[list[int]]:
    """Split views wherever all the earlier ones have ended, and then those that interleave."""
    reached = list(itertools.accumulate((view.stop for view, _ in ordered), max))
    cuts = [at for at in range(1, len(ordered)) if ordered[at][0].start >= reached[at - 1]]
    for first, last in itertools.pairwise([0, *cuts, len(ordered)]):
        if last - first > 1:
            group = ordered[first:last]
            yield from _groups(folded) if (folded := _folded(group)) else [[index for _, index in group]]


def _folded(group: list[tuple[View, int]]) -> list[tuple[View, int]] | None:
    """The views modulo their longest stride, if each fits. Columns apart in one row are apart in all."""
    period = max((view.steps[0][1] for view, _ in group if view.steps), default=0)
    if not period:
        return None
    base, folded = group[0][0].start, []
    for view, index in group:
        steps = (step for step in view.steps if step[1] % period)
        folded.append((view_of((view.start - base) % period, view.run, steps), index))
    return sorted(folded) if all(view.stop <= period for view, _ in folded) else None


def _repeats(run: int, steps: tuple[Step, ...]) -> bool:
    """Whether a view has a byte twice.

    Two such elements first differ along some axis. Shifting both along it puts one at index 0, so it is
    enough to compare that index with the later ones.
    """
    for at, (count, stride) in enumerate(steps):
        inner = steps[at + 1 :]
        first = view_of(0, run, inner)
        if first.stop > stride and meet(first, view_of(stride, run, [(count - 1, stride), *inner])):
            return True
    return False


def _array(view: View, origin: int) -> numpy.ndarray[Any, Any]:
    """It has no memory behind it, so it must never be read or printed."""
    shape, strides = zip(*view.steps, (view.run, 1), strict=True)
    interface = {
        "version": 3,
        "data": (view.start - origin, True),
        "shape": shape,
        "strides": strides,
        "typestr": "|u1",
    }
    return numpy.asarray(types.SimpleNamespace(__array_interface__=interface))

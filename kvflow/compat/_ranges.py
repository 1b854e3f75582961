"""The two stores' calls that write and read values in ranges, as an engine does layer by layer."""

import operator
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ..errors import InvalidArgumentError
from ..store.catalogue import MAX_NAMES, PutOptions
from ..store.drafts import DraftResult
from ..store.holds import Holds
from ..store.long_loans import RangeResult
from ._addresses.ranges import BEYOND_ANY_SIZE
from ._addresses.values import Pieces, check_destinations
from ._objects import Keys, StoreClient, check_replicas, names_of, warn_of

T = TypeVar("T")

_CAUSES = {
    "full": "no node has room",
    "failed": "its node failed, or another writer gave up",
    "open": "this member is writing it already",
    "not open": "it was never started, has ended, or has run out of time",
    "out of range": "a range ends beyond its value",
}


class RangeClient(StoreClient):
    """A key gets a result that its library has a code for, or else the code of the whole call's failure."""

    def start_writing(
        self, keys: Keys, sizes: Sequence[int], options: PutOptions, ttl: float, *, shared: bool
    ) -> list[DraftResult | int]:
        def start() -> Iterator[DraftResult]:
            names, member, nbytes = names_of(keys), self._member(), list(map(operator.index, sizes))
            check_replicas(options)
            check_sizes(names, nbytes)
            for rows in _slices(names):
                yield from member.runner.run(
                    member.drafts.start(names[rows], nbytes[rows], options, ttl, shared)
                )

        return reported("starting a write", self._collect("starting a write", keys, start()))

    def write_ranges(self, keys: Keys, pieces: Pieces) -> list[RangeResult | int]:
        def write() -> Iterator[RangeResult]:
            member = self._member()
            for names, batch in self._batches(member, keys, pieces, writing=False):
                yield from member.runner.run(member.drafts.write(names, batch))

        return self._collect("writing ranges", keys, write())

    def finish_writing(self, keys: Keys, wanted: list[bool]) -> list[DraftResult | int]:
        def finish() -> Iterator[DraftResult]:
            names, member = names_of(keys), self._member()
            for rows in _slices(names):
                yield from member.runner.run(member.drafts.finish(names[rows], wanted[rows]))

        return self._collect("finishing a write", keys, finish())

    def hold(self, keys: Keys, ttl: float, handles: list[bytes] | None = None) -> list[int]:
        """Each value's size, or a code."""
        return self._held(keys, lambda holds, names, rows: holds.start(names, ttl, handles and handles[rows]))

    def renew(self, keys: Keys, ttl: float) -> list[int]:
        """As `hold`, in the place of earlier holds."""
        return self._held(keys, lambda holds, names, _: holds.renew(names, ttl))

    def read_ranges(self, keys: Keys, into: Pieces, *, only_held: bool) -> list[RangeResult | int]:
        """Unless `only_held`, values that this member does not hold are found as for a get."""

        def read() -> Iterator[RangeResult]:
            member = self._member()
            for names, batch in check_destinations(self._batches(member, keys, into, writing=True)):
                if only_held or all(name in member.holds for name in names):
                    yield from member.runner.run(member.holds.read(names, batch))
                    continue
                sizes = member.runner.run(member.catalogue.get_into(names, batch))
                for nbytes, reach in zip(sizes, batch.sizes.tolist(), strict=True):
                    yield "not open" if nbytes < 0 else "out of range" if nbytes < reach else "moved"

        return reported("reading ranges", self._collect("reading ranges", keys, read()))

    def release(self, keys: Keys) -> int:
        return self._status(
            "releasing values", lambda member: member.runner.run(member.holds.end(names_of(keys)))
        )

    def _held(
        self, keys: Keys, work: Callable[[Holds, list[bytes], slice], Coroutine[Any, Any, list[int]]]
    ) -> list[int]:
        def sizes() -> Iterator[int]:
            names, member = names_of(keys), self._member()
            for rows in _slices(names):
                for nbytes in member.runner.run(work(member.holds, names[rows], rows)):
                    yield nbytes if nbytes >= 0 else self._codes.missing

        return self._collect("holding values", keys, sizes())


def check_sizes(names: list[bytes], sizes: list[int]) -> None:
    if len(sizes) != len(names) or not all(names) or not all(0 < each < BEYOND_ANY_SIZE for each in sizes):
        raise InvalidArgumentError("each key must have some text, and one size that is above 0")


def reported(call: str, results: list[T]) -> list[T]:
    """Log why keys failed, which their codes cannot carry."""
    for result, why in _CAUSES.items():
        warn_of(call, sum(each == result for each in results), why)
    return results


def coded(codes: Mapping[str, int]) -> Callable[[Sequence[str | int]], list[int]]:
    """Turns results into one library's codes."""
    return lambda results: [got if isinstance(got, int) else codes[got] for got in results]


def _slices(names: list[bytes]) -> Iterator[slice]:
    return (slice(at, at + MAX_NAMES) for at in range(0, len(names), MAX_NAMES))

"""A store's values that are known only by addresses and sizes. Their pieces are handled as arrays."""

import array
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from ...engine.lowlevel import Grant, LowLevel, Pattern, Plan, record_events
from ...errors import InvalidArgumentError
from ...store.loans import Ranges, runs_from, totals
from ...store.values import FIRST_BLOCK, MAX_PIECES, Portion, Values
from ...store.wire import Array
from .buffers import RegisteredBuffers
from .grants import grant_pieces
from .ranges import BEYOND_ANY_ADDRESS, BEYOND_ANY_SIZE, Column, check_apart, overlap
from .streams import followed

Lists = Sequence[Sequence[int]]


class Pieces(NamedTuple):
    """For each key, its buffers' addresses and sizes. With no `offsets`, they lie end to end in its value."""

    addresses: Lists
    sizes: Lists
    offsets: Lists | None = None  # Where each lies in the value.

    @classmethod
    def flat(cls, addresses: Sequence[int], sizes: Sequence[int]) -> "Pieces":
        return cls([[address] for address in addresses], [[nbytes] for nbytes in sizes])

    @property
    def lists(self) -> list[Lists]:
        return [each for each in self if each is not None]


class Addresses(Values):
    """One value's pieces may lie on the host and on several devices.

    With offsets, a value's size here is how far its pieces reach, and any that is no smaller is taken.
    """

    def __init__(
        self, pieces: Pieces, registered: RegisteredBuffers, protocol: str, writing: bool, takes_smaller: bool
    ) -> None:
        counts = list(map(len, pieces.addresses))
        if any(counts != list(map(len, each)) for each in pieces.lists[1:]):
            raise InvalidArgumentError("a key's lists of addresses, sizes or offsets differ in length")
        if sum(counts) > MAX_PIECES:
            raise InvalidArgumentError(f"a value has at most {MAX_PIECES:,} pieces")
        starts, runs = _flat(pieces.addresses, BEYOND_ANY_ADDRESS), _flat(pieces.sizes, BEYOND_ANY_SIZE)
        filled = runs > 0
        self._registered, self._writing, self._takes_smaller = registered, writing, takes_smaller
        self._starts, self._runs = starts[filled], runs[filled]
        if not self._starts.all():
            raise InvalidArgumentError("a buffer's address is 0")
        self._bounds = totals(filled)[totals(numpy.array(counts, numpy.int64))]  # Of each value's pieces.
        self._rows = numpy.arange(len(counts)).repeat(counts)[filled]  # Of each piece.
        self._ranged = pieces.offsets is not None
        if pieces.offsets is None:
            before = totals(self._runs)
            edges = before[self._bounds]
            self._offsets, self.sizes = before[:-1] - edges[self._rows], edges[1:] - edges[:-1]
        else:
            self._offsets = _flat(pieces.offsets, BEYOND_ANY_SIZE)[filled]
            self.sizes = numpy.zeros(len(counts), numpy.int64)
            numpy.maximum.at(self.sizes, self._rows, self._offsets + self._runs)
        devices, self._numbers = registered.devices_of(self._starts)
        used = numpy.bincount(self._numbers).nonzero()[0].tolist()
        self._devices = {number: devices[number] for number in used}
        self.events = record_events(followed(self._devices.values(), protocol), None)

    @contextlib.asynccontextmanager
    async def granted(self, lowlevel: LowLevel) -> AsyncIterator[None]:
        self._grants: dict[int, Grant] = {}
        self._places = numpy.empty(
            (2, len(self._starts)), numpy.int64
        )  # Each piece's tensor, and its offset.
        async with contextlib.AsyncExitStack() as stack:
            for number, device in self._devices.items():
                own = self._numbers == number if len(self._devices) > 1 else slice(None)
                starts, runs = self._starts[own], self._runs[own]
                granted = await stack.enter_async_context(
                    self._registered.granted(lowlevel, device, starts, self._writing)
                )
                if granted and (places := granted.locate(starts, runs)):
                    grant = granted.grant
                else:
                    grant, places = await grant_pieces(
                        stack, lowlevel, starts, runs, device, writing=self._writing
                    )
                self._grants[number] = grant
                self._places[0, own], self._places[1, own] = places
            yield

    def takes(self, row: int, nbytes: int) -> bool:
        room = int(self.sizes[row])
        return nbytes > room if self._ranged else self._takes_smaller and nbytes < room

    def portions(self, rows: Array, sizes: Array) -> list[Portion]:
        firsts = self._bounds[rows]
        counts = self._bounds[rows + 1] - firsts
        pieces = runs_from(firsts, counts)
        offsets = self._offsets[pieces]
        lengths = numpy.minimum(self._runs[pieces], sizes.repeat(counts) - offsets)
        several, portions = len(self._grants) > 1, []
        for number, grant in self._grants.items():
            own = (lengths > 0) & (self._numbers[pieces] == number) if several else lengths > 0
            if not (own_lengths := lengths[own].tolist()):
                continue
            columns = *self._places.take(pieces[own], axis=1).tolist(), own_lengths
            unstrided: Iterator[Iterable[Any]] = map(itertools.repeat, (0, 0, ()))
            end = grant, Plan().add(Pattern(zip(*columns, *unstrided, strict=False), 1), FIRST_BLOCK)
            if several or self._ranged:
                values = numpy.arange(len(rows)).repeat(counts)
                portions.append(Portion(end, Ranges(values[own], offsets[own], lengths[own])))
            else:
                portions.append(Portion(end))
        return portions


def check_destinations(batches: list[tuple[list[bytes], Any]]) -> list[tuple[list[bytes], Any]]:
    """Take keys with their `Addresses`. Only a key named twice, with the same buffers, may land on itself."""
    if len(batches) > 1 or any(overlap(into._starts, into._runs) for _, into in batches):
        numbers: dict[bytes, int] = {}
        pieces = []
        for names, into in batches:
            # A number for each piece's source: its key, and its offset in that key's value.
            keys = numpy.array([numbers.setdefault(name, len(numbers)) for name in names])
            pieces.append((keys[into._rows] * BEYOND_ANY_SIZE + into._offsets, into._starts, into._runs))
        check_apart(*map(numpy.concatenate, zip(*pieces, strict=True)))
    return batches


def _flat(lists: Lists, beyond: int) -> Column:
    """Unlike NumPy, `array` raises TypeError for what is not an integer."""
    flat = array.array("Q")
    with contextlib.suppress(OverflowError):
        for numbers in lists:
            flat.fromlist(numbers if isinstance(numbers, list) else list(numbers))
        if (found := numpy.frombuffer(flat, numpy.uint64)).max(initial=0) < beyond:
            return found.view(numpy.int64)
    raise InvalidArgumentError("an address, a size or an offset is negative, or beyond any memory")

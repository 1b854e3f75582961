"""Hands out a node's bytes. A value may lie in several extents, so free space is never stranded."""

GRANULE = 256

# Offset and length, offset and length, and so on.
Extents = tuple[int, ...]


def rounded(nbytes: int) -> int:
    return max(-(-nbytes // GRANULE), 1) * GRANULE


class Arena:
    def __init__(self, nbytes: int) -> None:
        self.free_nbytes = 0
        self._starts: dict[int, int] = {}  # Of free extents, by their ends.
        self._bins: list[dict[int, int]] = [{} for _ in range(64)]  # Start to end, by the length's bits.
        self._ends: dict[int, int] = {}
        self.free((0, nbytes // GRANULE * GRANULE))

    def allocate(self, nbytes: int) -> Extents:
        """`nbytes` is a multiple of GRANULE, and no more than is free."""
        self.free_nbytes -= nbytes
        taken: list[int] = []
        while nbytes:
            start, end = self._best_fit(nbytes)
            self._unlist(start, end)
            length = min(nbytes, end - start)
            if start + length < end:
                self._list(start + length, end)
            taken += start, length
            nbytes -= length
        return tuple(taken)

    def free(self, extents: Extents) -> None:
        for start, length in zip(extents[::2], extents[1::2], strict=True):
            self.free_nbytes += length
            end = start + length
            if (before := self._starts.get(start)) is not None:
                self._unlist(before, start)
                start = before
            if (after := self._ends.get(end)) is not None:
                self._unlist(end, after)
                end = after
            self._list(start, end)

    def _best_fit(self, nbytes: int) -> tuple[int, int]:
        """A small extent that holds it all, else one of the largest."""
        bits = nbytes.bit_length()
        for extents in self._bins[bits:]:
            if extents and (newest := next(reversed(extents.items())))[1] - newest[0] >= nbytes:
                return newest
        return next(reversed(next(filter(None, self._bins[bits::-1])).items()))

    def _list(self, start: int, end: int) -> None:
        self._bins[(end - start).bit_length()][start] = self._ends[start] = end
        self._starts[end] = start

    def _unlist(self, start: int, end: int) -> None:
        del self._bins[(end - start).bit_length()][start], self._ends[start], self._starts[end]

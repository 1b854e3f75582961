"""Global addresses: numbers that stand for a place in a value, and mean the same in every process.

An address is a hash of its key, with the offset in its low bits. vllm-ascend's scheduler hands addresses to
workers that never see the keys, so the store also keeps an entry for each address, whose value is its key.
Where two keys hash alike, the entry says whose the address is, and the other key takes its next hash.
"""

import time
from collections.abc import Sequence

import xxhash

from ...errors import NotFoundError
from ...store.catalogue import PutOptions
from .._addresses.memory import unsigned
from .._addresses.values import Pieces
from .._objects import views_of
from .._ranges import RangeClient

# An address has 63 bits, since callers keep it in signed arrays. The top six say how many the offset has.
_WIDTH_AT = 57
_LEAST_WIDTH = 12
_HASHES = 8
# No text begins with these bytes.
ENTRY = b"\xffaddress "
WRITING, READING = b"\xffwriting ", b"\xffreading "
# An entry is remembered for the layers of one step. Once it has been evicted, another key may take it.
_SECONDS_REMEMBERED = 1


class GlobalAddresses:
    """Any thread may call."""

    def __init__(self, client: RangeClient) -> None:
        self._client = client
        self._remembered: tuple[float, dict[int, bytes]] = 0, {}

    def assign(self, names: Sequence[bytes], sizes: Sequence[int]) -> list[int]:
        """The address of each value's first byte. It is 0 for a size below 1, or if the store fails."""
        addresses, due = [0] * len(names), [row for row, nbytes in enumerate(sizes) if nbytes > 0]
        for attempt in range(_HASHES):
            tried = {row: _hash(names[row], sizes[row], attempt) for row in due}
            # The first to put an entry keeps it.
            entries = [_entry(address) for address in tried.values()]
            self._client.put(entries, views_of(names[row] for row in due), PutOptions())
            owners = self._look_up([*tried.values()])
            for row, address in tried.items():
                addresses[row] = address if owners.get(address) == names[row] else 0
            if not (due := [row for row in due if not addresses[row] and tried[row] in owners]):
                break
        return addresses

    def hold(self, names: list[bytes], sizes: list[int], ttl: float, purpose: bytes) -> list[int]:
        """As `assign`. The entries are not evicted for `ttl`, or until `release` for the same `purpose`."""
        addresses = self.assign(names, sizes)
        rows = [row for row, address in enumerate(addresses) if address]
        entries, handles = [_entry(addresses[row]) for row in rows], [purpose + names[row] for row in rows]
        for row, nbytes in zip(rows, self._client.hold(entries, ttl, handles), strict=True):
            addresses[row] = addresses[row] if nbytes >= 0 else 0
        return addresses

    def release(self, names: list[bytes], purpose: bytes) -> None:
        self._client.release([purpose + name for name in names])

    def locate(
        self, addresses: Sequence[int], buffers: Sequence[int], sizes: Sequence[int]
    ) -> tuple[list[bytes], Pieces]:
        """Sort a copy's pieces by key. Raises NotFoundError for an address that is no key's."""
        rows: dict[int, list[tuple[int, int, int]]] = {}
        for address, buffer, nbytes in zip(map(unsigned, addresses), buffers, sizes, strict=True):
            offset = address & (1 << (address >> _WIDTH_AT)) - 1
            rows.setdefault(address - offset, []).append((buffer, nbytes, offset))
        owners = self._recent()
        if unknown := [start for start in rows if start not in owners]:
            owners = owners | self._look_up(unknown)
        if unknown := [start for start in rows if start not in owners]:
            raise NotFoundError(f"the address {unknown[0]:#x} is no key's, or its lease has ended")
        columns = [[[piece[field] for piece in pieces] for pieces in rows.values()] for field in range(3)]
        return [owners[start] for start in rows], Pieces(*columns)

    def _recent(self) -> dict[int, bytes]:
        if (now := time.monotonic()) > self._remembered[0]:
            self._remembered = now + _SECONDS_REMEMBERED, {}
        return self._remembered[1]

    def _look_up(self, addresses: list[int]) -> dict[int, bytes]:
        recent, found = self._recent(), self._client.get([_entry(address) for address in addresses])
        owners = {address: bytes(name) for address, name in zip(addresses, found, strict=True) if name}
        recent.update(owners)
        return owners


def _hash(name: bytes, nbytes: int, attempt: int) -> int:
    # The address just past the value must be its own too, so that a copy from there is refused.
    width = max(nbytes.bit_length(), _LEAST_WIDTH)
    return width << _WIDTH_AT | xxhash.xxh3_64_intdigest(name, attempt) % (1 << _WIDTH_AT) >> width << width


def _entry(address: int) -> bytes:
    return ENTRY + b"%x" % address

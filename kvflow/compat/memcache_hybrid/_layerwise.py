"""The calls of `DistributedObjectStore` that write and read values in parts, by global address."""

import itertools
import operator
from collections.abc import Sequence

from ...errors import InvalidArgumentError, KVFlowError
from ...store.catalogue import PutOptions
from .._addresses.memory import unsigned
from .._addresses.values import Lists
from .._failures import code_for, on_error
from .._objects import Keys, ObjectStore, first_failure
from .._ranges import RangeClient, check_sizes, coded, reported
from ._conventions import CONVENTIONS, ERROR, ERRORS, G2L, GETS, INVALID, PUTS, checked_names
from ._global_addresses import READING, WRITING, GlobalAddresses

_DEFAULT_TTL_MS = 10_000
_codes = coded(
    {
        **dict.fromkeys(("stored", "exists", "moved"), 0),
        "failed": ERROR,
        "not open": CONVENTIONS.missing,
        "out of range": INVALID,
    }
)


class LayerwiseStore(ObjectStore):
    _client: RangeClient

    def __init__(self) -> None:
        self._client = RangeClient(CONVENTIONS)
        self._addresses = GlobalAddresses(self._client)

    def batch_alloc(self, keys: Keys, sizes: Sequence[int], media: int = 1, leaseTtlMs: int = 0) -> list[int]:
        """Reserve room, and give each value's address or 0. All who allocate one key share its room."""
        try:
            names, nbytes, ttl = checked_names(keys), list(map(operator.index, sizes)), _seconds(leaseTtlMs)
            check_sizes(names, nbytes)
        except KVFlowError as error:
            return [code_for("batch_alloc", error, {KVFlowError: 0})] * len(keys)
        addresses = self._addresses.hold(names, nbytes, ttl, WRITING)
        rows = [row for row, address in enumerate(addresses) if address]
        results = self._client.start_writing(
            [names[row] for row in rows], [nbytes[row] for row in rows], PutOptions(), ttl, shared=True
        )
        failed = {row for row, got in zip(rows, results, strict=True) if got not in ("stored", "exists")}
        self._addresses.release([names[row] for row in failed], WRITING)
        return [0 if row in failed else address for row, address in enumerate(addresses)]

    @on_error("batch_copy", ERRORS)
    def batch_copy(
        self,
        gva_ptrs: Sequence[int],
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        direct: int = G2L.value,
        flag: int = 0,
    ) -> int:
        """Whatever `flag` says, a read may use another's lease. A write after its finish is skipped."""
        if (direct in PUTS) == (direct in GETS):
            raise InvalidArgumentError(f"direct must be L2G, G2L, G2H or H2G, not {direct!r}")
        if not len(gva_ptrs) == len(buffer_ptrs) == len(sizes):
            raise InvalidArgumentError("the lists of addresses, buffers and sizes differ in length")
        names, pieces = self._addresses.locate(gva_ptrs, buffer_ptrs, sizes)
        if direct in GETS:
            return first_failure(_codes(self._client.read_ranges(names, pieces, only_held=False)))
        return first_failure(
            self._unless_stored("batch_copy", names, self._client.write_ranges(names, pieces))
        )

    @on_error("batch_copy_layers", ERRORS)
    def batch_copy_layers(
        self,
        gva_ptrs: Sequence[int],
        buffer_ptrs: Lists,
        sizes: Lists,
        direct: int = G2L.value,
        flag: int = 0,
    ) -> int:
        """Each address's buffers lie end to end in its value."""
        if len(gva_ptrs) != len(sizes) or list(map(len, buffer_ptrs)) != list(map(len, sizes)):
            raise InvalidArgumentError("the lists of addresses, buffers and sizes differ in length")
        addresses = [
            address
            for start, layers in zip(gva_ptrs, sizes, strict=True)
            for address in [*itertools.accumulate(map(unsigned, layers), initial=unsigned(start))][:-1]
        ]
        flat = itertools.chain.from_iterable
        return self.batch_copy(addresses, [*flat(buffer_ptrs)], [*flat(sizes)], direct, flag)

    def batch_write_finish(self, keys: Keys, res: Sequence[int]) -> list[int]:
        """Publish the keys whose `res` is 0, and drop the others. A value that is whole already stays."""
        try:
            names, wanted = checked_names(keys), [not operator.index(each) for each in res]
            if len(wanted) != len(names):
                raise InvalidArgumentError("the lists of keys and results differ in length")
        except KVFlowError as error:
            return [code_for("batch_write_finish", error, ERRORS)] * len(keys)
        results = self._client.finish_writing(names, wanted)
        self._addresses.release(names, WRITING)
        dropped = [
            0 if got == "failed" and not keep else got for got, keep in zip(results, wanted, strict=True)
        ]
        return self._unless_stored("batch_write_finish", names, dropped)

    def batch_add_lease(self, keys: Keys, leaseTtlMs: int = 0) -> list[int]:
        """Keep the values in memory, and their addresses good in every process."""
        try:
            names, ttl = checked_names(keys), _seconds(leaseTtlMs)
        except KVFlowError as error:
            return [code_for("batch_add_lease", error, ERRORS)] * len(keys)
        sizes = self._client.hold(names, ttl)
        addresses = self._addresses.hold(names, sizes, ttl, READING)
        results = [
            0 if address else min(nbytes, ERROR) for address, nbytes in zip(addresses, sizes, strict=True)
        ]
        self._client.release(
            [name for name, code, n in zip(names, results, sizes, strict=True) if code and n >= 0]
        )
        return results

    @on_error("batch_remove_lease", ERRORS)
    def batch_remove_lease(self, keys: Keys) -> int:
        """End each key's earliest lease, if it has one."""
        self._addresses.release(names := checked_names(keys), READING)
        return self._client.release(names)

    def _unless_stored(self, call: str, names: list[bytes], results: Sequence[str | int]) -> list[int]:
        """A key that was whole when it was allocated, or has been finished since, has no room to write to."""
        closed = [name for name, got in zip(names, results, strict=True) if got == "not open"]
        stored = {name for name, there in zip(closed, self._client.exist(closed), strict=True) if there == 1}
        return _codes(
            reported(call, [0 if name in stored else got for name, got in zip(names, results, strict=True)])
        )


def _seconds(ttl_ms: int) -> float:
    return (unsigned(ttl_ms) or _DEFAULT_TTL_MS) / 1000

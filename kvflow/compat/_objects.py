"""What the two object stores share: a member of kvflow's store, whose calls give a library's codes."""

import functools
import itertools
import operator
import re
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import blocking
from .._util.sizes import nbytes_of
from ..blocking.shared_disk import SharedDisk, start_store
from ..blocking.threaded import unwrap
from ..engine.lowlevel import LowLevel
from ..errors import ClosedError, InvalidArgumentError, KVFlowError
from ..store.catalogue import MAX_NAME_NBYTES, MAX_NAMES, Catalogue, PutOptions
from ..store.drafts import Drafts
from ..store.holds import Holds
from ..store.values import MAX_PIECES, Buffers, Values
from ._addresses.buffers import RegisteredBuffers
from ._addresses.ranges import OverlappingPiecesError
from ._addresses.values import Addresses, Pieces, check_destinations
from ._failures import Codes, code_for, log, on_error
from ._lifetime import close_with

T = TypeVar("T")
Keys = Sequence[str | bytes]
Views = Sequence[Sequence[memoryview]]  # For each key, the pieces of its value.


@dataclass(frozen=True)
class Conventions:
    """A library's codes, and the rules in which the two differ."""

    errors: Codes[int]
    full: int
    missing: int  # For a removal or a size.
    not_loaded: int  # For a get.
    wrong_size: int
    leased: int
    takes_smaller: bool  # A destination may be larger than its value.
    stores_empty: bool


class _Member:
    def __init__(
        self, engine: blocking.Engine, namespace: str, capacity: int, disk: SharedDisk | None, protocol: str
    ) -> None:
        self.engine, self.close_engine = engine, close_with(self, engine)
        try:
            self.store = start_store(engine.start(), namespace, capacity, disk)
        except BaseException:
            self.close_engine()
            raise
        inner, self.runner = unwrap(self.store)
        self.catalogue, self.buffers, self.protocol = Catalogue(inner), RegisteredBuffers(), protocol
        self.holds, self.drafts = Holds(self.catalogue), Drafts(self.catalogue)

    def close(self) -> int:
        try:
            self.store.close()
        finally:
            self.close_engine()
        return 0


class StoreClient:
    """Only a wrong type raises. Any other failure is logged, and gives each of its keys a code."""

    def __init__(self, conventions: Conventions) -> None:
        self._codes = conventions
        self._joined: _Member | None = None
        self.changing = threading.RLock()  # Held from a look at `joined` to the end of `join`.

    @property
    def joined(self) -> bool:
        """False in the child of a fork, which may join for itself."""
        return (member := self._joined) is not None and member.runner.running

    @property
    def address(self) -> str | None:
        return member.engine.address if (member := self._joined) else None

    def join(
        self,
        engine: blocking.Engine,
        namespace: str,
        capacity: int,
        disk: SharedDisk | None,
        protocol: str = "",
    ) -> None:
        """`protocol` is Mooncake's. Raises KVFlowError."""
        self._joined = _Member(engine, namespace, capacity, disk, protocol)

    def announce(self, aliases: list[str]) -> None:
        """The last step of joining: say what writers may call this member. Raises KVFlowError, and leaves."""
        member = self._member()
        try:
            member.runner.run(member.catalogue.announce(aliases))
        except BaseException:
            self.close()
            raise

    def close(self) -> int:
        with self.changing:
            member, self._joined = self._joined, None
            return on_error("close", self._codes.errors)(member.close)() if member else 0

    def number(self) -> int:
        """This member, as `holders` names it."""
        return self._status(
            "asking who this is", lambda member: _number(LowLevel(unwrap(member.engine)[0]).incarnation)
        )

    def register(self, address: int, nbytes: int) -> int:
        buffer = operator.index(address), operator.index(nbytes)
        return self._status("register_buffer", lambda member: member.runner.run(member.buffers.add(*buffer)))

    def unregister(self, address: int) -> int:
        start = operator.index(address)
        return self._status(
            "unregister_buffer", lambda member: member.runner.run(member.buffers.remove(start))
        )

    def put(self, keys: Keys, values: Pieces | Views, options: PutOptions) -> list[int]:
        """0 for each key that is held afterwards."""
        errors = self._codes.errors
        codes = {"stored": 0, "exists": 0, "full": self._codes.full, "failed": errors[KVFlowError]}

        def put() -> Iterator[int]:
            check_replicas(options)
            member, stores_empty = self._member(), self._codes.stores_empty
            for names, batch in self._batches(member, keys, values, writing=False):
                rows = [row for row, name in enumerate(names) if name and (batch.sizes[row] or stores_empty)]
                warn_of("a put", len(names) - len(rows), "the key or the value is empty")
                answers = member.runner.run(member.catalogue.put(names, batch, rows, options))
                warn_of("a put", [*answers.values()].count("full"), "no node has room")
                warn_of("a put", [*answers.values()].count("failed"), "no node took the value")
                for row in range(len(names)):
                    yield codes[answers[row]] if row in answers else errors[InvalidArgumentError]

        return self._collect("a put", keys, put())

    def get_into(self, keys: Keys, into: Pieces) -> list[int]:
        """The bytes loaded for each key."""

        def get() -> Iterator[int]:
            member = self._member()
            for names, batch in self._destinations(member, keys, into):
                for row, nbytes in enumerate(member.runner.run(member.catalogue.get_into(names, batch))):
                    if nbytes < 0:
                        yield self._codes.not_loaded
                    elif nbytes == (room := batch.sizes[row]) or batch.takes(row, nbytes):
                        yield nbytes
                    else:
                        warn_of("a get", 1, f"the value has {nbytes:,} bytes, but its destination {room:,}")
                        yield self._codes.wrong_size

        return self._collect("a get", keys, get())

    def get(self, keys: Keys) -> list[bytearray | None]:
        return [None if isinstance(got, int) else got for got in self._each("a get", keys, Catalogue.get)]

    def sizes(self, keys: Keys) -> list[int]:
        async def sizes(catalogue: Catalogue, names: list[bytes]) -> list[int]:
            return [nbytes if nbytes >= 0 else self._codes.missing for nbytes in await catalogue.sizes(names)]

        return self._each("a look-up", keys, sizes)

    def exist(self, keys: Keys) -> list[int]:
        missing = self._codes.missing
        return [1 if got >= 0 else 0 if got == missing else got for got in self.sizes(keys)]

    def holders(self, keys: Keys) -> list[dict[int, int]]:
        """For each key, the size of its value by the number of each member that has one."""
        return [
            {} if isinstance(got, int) else {_number(member.incarnation): got[member] for member in got}
            for got in self._each("a look-up", keys, Catalogue.holders)
        ]

    def remove(self, keys: Keys, lease: float = 0) -> list[int]:
        """A key stays if it was read or looked up in the last `lease` seconds."""
        codes = {"removed": 0, "missing": self._codes.missing, "leased": self._codes.leased}
        answers = self._each("a removal", keys, functools.partial(Catalogue.remove, lease=lease))
        return [got if isinstance(got, int) else codes[got] for got in answers]

    def remove_where(self, chosen: Callable[[bytes], object], lease: float = 0) -> int:
        """How many keys were removed."""

        def remove(member: _Member) -> int:
            names = member.runner.run(member.catalogue.names_to_remove())
            results = self.remove([name for name in names if chosen(name)], lease)
            return min({*results} - {0, self._codes.missing, self._codes.leased}, default=results.count(0))

        return self._status("a removal", remove)

    def _member(self) -> _Member:
        if member := self._joined:
            return member
        raise ClosedError("the store is not set up, or is closed")

    def _status(self, call: str, work: Callable[[_Member], int | None]) -> int:
        try:
            return work(self._member()) or 0
        except KVFlowError as error:
            return code_for(call, error, self._codes.errors)

    def _collect(self, call: str, keys: Keys, results: Iterator[T]) -> list[T | int]:
        """After a failure, each key that has no result yet gets its code."""
        found: list[T | int] = []
        try:
            found += results
        except KVFlowError as error:
            found += [code_for(call, error, self._codes.errors)] * (len(keys) - len(found))
        return found

    def _each(
        self, call: str, keys: Keys, work: Callable[[Catalogue, list[bytes]], Coroutine[Any, Any, list[T]]]
    ) -> list[T | int]:
        def results() -> Iterator[T]:
            names, member = names_of(keys), self._member()
            for at in range(0, len(names), MAX_NAMES):
                yield from member.runner.run(work(member.catalogue, names[at : at + MAX_NAMES]))

        return self._collect(call, keys, results())

    def _destinations(self, member: _Member, keys: Keys, into: Pieces) -> list[tuple[list[bytes], Values]]:
        """Buffers may overlap where no value lands, as those of absent keys do."""
        try:
            return check_destinations(self._batches(member, keys, into, writing=True))
        except OverlappingPiecesError:
            fronts = []
            for nbytes, sizes in zip(self.sizes(keys), into.sizes, strict=True):
                fits = nbytes == sum(sizes) or (self._codes.takes_smaller and 0 <= nbytes < sum(sizes))
                ends = [min(end, nbytes if fits else 0) for end in itertools.accumulate(sizes, initial=0)]
                fronts.append([end - start for start, end in itertools.pairwise(ends)])
            return check_destinations(
                self._batches(member, keys, Pieces(into.addresses, fronts), writing=True)
            )

    def _batches(
        self, member: _Member, keys: Keys, values: Pieces | Views, *, writing: bool
    ) -> list[tuple[list[bytes], Values]]:
        """The call in parts that the store takes, all checked before a byte moves."""
        names = names_of(keys)
        lists = values.lists if isinstance(values, Pieces) else [values]
        if any(len(each) != len(names) for each in lists):
            raise InvalidArgumentError(f"the lists differ in length: {[len(names), *map(len, lists)]}")
        widest = max(map(len, lists[0]), default=0)
        step = max(min(MAX_NAMES, MAX_PIECES // max(widest, 1)), 1)

        def batch(rows: slice) -> Values:
            if not isinstance(values, Pieces):
                return Buffers(values[rows], writing, None)
            pieces = Pieces(*(each[rows] for each in values.lists))
            return Addresses(pieces, member.buffers, member.protocol, writing, self._codes.takes_smaller)

        return [(names[at : at + step], batch(slice(at, at + step))) for at in range(0, len(names), step)]


class ObjectStore:
    """The calls that both libraries' stores spell alike."""

    _client: StoreClient

    def close(self) -> int:
        """Hand this member's values to the others, for up to 10 s, and leave the store."""
        return self._client.close()

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        """Optional. It saves RDMA from registering the memory for each call. Peers cannot name the buffer."""
        return self._client.register(buffer_ptr, size)

    def get(self, key: str) -> bytes:
        return self.get_batch([key])[0]

    def get_batch(self, keys: Keys) -> list[bytes]:
        """A key that is absent or fails gives no bytes."""
        return [bytes(value or b"") for value in self._client.get(keys)]


def names_of(keys: Keys) -> list[bytes]:
    if isinstance(keys, str | bytes):
        raise TypeError("expected a list of keys, not one key")
    names = [key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key for key in keys]
    if wrong := set(map(type, names)) - {bytes}:
        raise TypeError(f"a key is text or bytes, not {wrong.pop().__name__}")
    if (longest := max(map(len, names), default=0)) > MAX_NAME_NBYTES:
        raise InvalidArgumentError(f"a key has at most {MAX_NAME_NBYTES:,} bytes, not {longest:,}")
    return names


def check_replicas(options: PutOptions) -> None:
    if options.replicas < 1:
        raise InvalidArgumentError(f"a value needs at least one replica, not {options.replicas}")


def views_of(values: Iterable[Any]) -> list[list[memoryview]]:
    """Each buffer as a value of one piece."""
    return [[memoryview(value)] for value in values]


def first_failure(results: Iterable[int]) -> int:
    return next(filter(None, results), 0)


def binary_nbytes(size: object, what: str) -> int:
    """For both originals, "1GB" is a power of 1024."""
    return nbytes_of(re.sub(r"(?i)(?<=[kmgt])b", "", size) if isinstance(size, str) else size, what)


@functools.cache
def not_followed(hint: str, why: str) -> None:
    """Says so once."""
    log.warning("%s is not followed: %s", hint, why)


def warn_of(call: str, count: int, why: str) -> None:
    if count:
        log.warning("%s failed for %d of its keys: %s", call, count, why)


def _number(incarnation: str) -> int:
    return int(incarnation, 16) >> 33  # It must fit the originals' signed 32 bits.

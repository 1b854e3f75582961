import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar, final, type_check_only

from kvflow.errors import InvalidArgumentError, KVFlowError, NotFoundError

_T = TypeVar("_T")

# kind, link, id, payload, error
_Event: TypeAlias = tuple[int, int, int, bytes, KVFlowError | None]

BACKENDS: dict[str, str]  # Each back end's transport, best first.
DEFAULT_TRANSPORTS: tuple[str, ...]  # The rest are used only where they are named.
# The upper ends of a latency histogram's buckets, in seconds. One more bucket takes the rest.
LATENCY_BOUNDS: tuple[float, ...]

def live_objects() -> int:
    """Count the native objects alive in this process."""

def block_ids(values: object, count: int, distinct: bool, what: str) -> Blocks:
    """Check a sequence, array or tensor of ids against a cache's size. `what` names it in errors."""

def block_plans(
    src: Pattern,
    src_blocks: object,
    src_count: int,
    dst: Pattern,
    dst_blocks: object,
    dst_count: int,
    apart: bool,
) -> tuple[Plan, Plan]:
    """Check both sides' ids against their caches' sizes, and with `apart` against each other too."""

def span_plans(spans: object, src_nbytes: int, dst_nbytes: int) -> tuple[Plan, Plan]:
    """Check `(src_offset, dst_offset, nbytes)` rows, and give the source's plan and the destination's."""

class OutsideRegionsError(InvalidArgumentError, NotFoundError): ...
class UnequalListsError(InvalidArgumentError): ...

def address_lists(*lists: Sequence[int]) -> list[list[int]]:
    """Check lists that pair up. What is no list of unsigned 64-bit integers raises TypeError."""

@final
class AddressMap:
    """Ranges of addresses, which may overlap, each with a value. Look-ups are binary searches."""

    values: list[Any]
    def add(self, address: int, nbytes: int, value: object) -> None: ...
    def overlaps(self, address: int, nbytes: int) -> bool: ...
    def get(self, address: int, nbytes: int) -> Any:
        """The value of a range that holds all of these bytes, or None."""

    def pop(self, address: int) -> list[Any]:
        """Remove the ranges that start at `address`, and give their values."""

@final
class AddressBatch:
    """The pieces of one transfer by addresses. Each must lie within one region on either side."""

    write: bool
    nbytes: float
    own_regions: list[Any]  # For each piece, once it is located.
    def __new__(
        cls, ours: Sequence[int], theirs: Sequence[int], lengths: Sequence[int], write: bool
    ) -> Self: ...
    def locate_own(self, regions: AddressMap) -> list[tuple[int, int, int, int]]:
        """Find the pieces' regions. Give the index, address, size and peer's address of each in none."""

    def place_own(self, handle: object, places: Iterable[Sequence[int]]) -> None:
        """Give each such piece, by its index, a tensor of the handle's one-block grant and an offset."""

    def first_outside(self, theirs: AddressMap) -> tuple[int, int] | None: ...
    def plans(self, theirs: AddressMap, peer: str) -> list[tuple[Any, Plan, Any, Plan]]:
        """A source, a destination and their plans for each pair of regions. A repeated piece moves once."""

    def check_sides_apart(self) -> None:
        """For a transfer within one process. A piece that moves onto itself is allowed."""

def plans_overlap(src: Grant, src_plan: Plan, dst: Grant, dst_plan: Plan) -> bool:
    """Whether two plans on one process's memory touch a common byte."""

def locate(address: int) -> tuple[str, int] | None:
    """A device's kind and index, which is -1 for host memory that it has pinned. None for any other."""

def host_buffer(value: object) -> tuple[memoryview, object, object | None, int, int, bool] | None:
    """Of a contiguous buffer: a view, its base, its keeper, its address, its size and whether it is writable.

    The keeper holds it in place. There is one only if Python, NumPy or kvflow allocated it.
    """

def faulting_address(extents: Iterable[tuple[int, int, int]], writing: bool) -> int | None:
    """An address in them that the host cannot read, or with `writing` cannot write."""

def fenced(work: Callable[[], _T], fence: Callable[[], object]) -> _T:
    """If `work` raises, call `fence` until it returns, and raise the latest exception.

    `fence` must raise only when it is interrupted.
    """

@final
class Tls:
    """See core/tls.h. Bytes that are not the other end's raise PeerLostError."""

    def __new__(cls, key: bytes, dialing: bool) -> Self: ...
    def shake_hands(self, flight: bytes) -> tuple[bytes, bool]:
        """Gives this end's next flight, and whether the handshake is over."""
    def seal(self, plain: bytes) -> bytes: ...
    def open(self, sealed: bytes) -> bytes: ...

def openssl_version() -> str:
    """Raises InvalidArgumentError if no libssl can be loaded."""

@type_check_only
class _Connection(Protocol):
    @property
    def tls(self) -> Tls | None: ...
    def fileno(self) -> int: ...

@final
class Heartbeat:
    """See core/heartbeat.h. Once it is closed, or in a forked child, it is broken and does nothing."""

    def __new__(cls, socket: int, tls: Tls | None, interval: float, discard_replies: bool) -> Self: ...
    @property
    def queued(self) -> int: ...
    @property
    def broken(self) -> bool: ...
    def queue(self, beat: bytes) -> None: ...
    def send(self, message: bytes) -> None: ...
    def close(self) -> None: ...

@final
class KeepAlive:
    """Keeps `owner` alive, the range listed, and the boolean at the address `flag` false, until dropped."""

    def __new__(cls, owner: object, begin: int, end: int, flag: int = 0) -> Self: ...
    @property
    def cleared_flag(self) -> bool:
        """Whether the flag was true before any of these cleared it."""

@final
class Guard:
    """A method that, while any KeepAlive exists, first calls `check` with its arguments, uncompiled."""

    def __new__(
        cls, method: Callable[..., object], check: Callable[..., None], set_eval_frame: Callable[..., object]
    ) -> Self: ...
    def __call__(self, /, *args: object, **kwargs: object) -> object: ...

def keep_cleared(flag: int) -> None:
    """Leave the flag false when its last KeepAlive is dropped."""

def kept_within(begin: int, end: int) -> bool:
    """Whether all of some KeepAlive's range lies in this one."""

def forget_kept() -> None: ...
def read_dlpack(capsule: object) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, int, int, bool]:
    """Give address, shape, strides in elements, type code, bits and writability. Keep the capsule."""

@final
class Blocks:
    """Block ids that have been checked, and that the caller can no longer change."""

    def __len__(self) -> int: ...
    def tolist(self) -> list[int]: ...
    def tobytes(self) -> bytes: ...
    def keep_first(self, count: int) -> None: ...
    def check_distinct(self, what: str) -> None: ...

@final
class Segment:
    """Zeroed memory that peers on this host can map, as a buffer."""

    def __new__(cls, nbytes: int, check_room: Callable[[int], object]) -> Self:
        """`check_room` is told how many bytes are committed so far, and may raise."""
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Pattern:
    """Strided copies `(tensor, offset, run, block_stride, part_stride, [(count, stride)])` for one unit."""

    def __new__(
        cls, pieces: Iterable[tuple[int, int, int, int, int, Sequence[tuple[int, int]]]], parts: int
    ) -> Self: ...

@final
class Plan:
    """One side of a transfer."""

    def add(self, pattern: Pattern, blocks: Blocks) -> Self: ...
    def add_each(self, pattern: Pattern, blocks: bytes) -> Self:
        """Add one whole block after another, where `add` goes piece by piece. Each id has 32 bits."""
    def add_spans(self, spans: bytes) -> Self:
        """Add parts of the first tensor, each a 64-bit offset and a 64-bit length."""
    def add_units(self, pattern: Pattern, blocks: Blocks, first: int, count: int) -> None:
        """Add `count` equal parts of blocks, from the `first`, counting through `blocks` in order."""

@final
class Grant:
    """Names a grant, here or at a peer, and says where its memory lies."""

    @property
    def id(self) -> int: ...
    @property
    def addresses(self) -> tuple[int, ...]:
        """Of its tensors, in their owner's process."""

    def encode(self) -> bytes: ...
    @staticmethod
    def decode(encoded: bytes) -> Grant: ...

@final
class Operation:
    """The fields are set when it has ended."""

    def wake(self, waiter: asyncio.Future[None], only_if_failed: bool = False) -> None:
        """Set this future's result at the end, unless it is done by then."""
    @property
    def ended(self) -> bool: ...
    @property
    def error(self) -> KVFlowError | None: ...
    @property
    def payload(self) -> bytes: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def transport(self) -> str: ...

@final
class Endpoint:
    """One back end's side of one link, during the handshake. backends/backend.h documents it."""

    def __new__(cls, core: Core, backend: str) -> Self: ...
    def conn_info(self) -> bytes: ...
    def probe(self, conn_info: bytes) -> int: ...
    @property
    def lanes(self) -> int: ...
    def close(self) -> None: ...

def open_device(core: Core, device: tuple[str, int], staging_nbytes: int, copy_timeout: float) -> None:
    """Its thread, streams and pinned buffers go when the core is closed."""

@final
class StreamEvent:
    """An event recorded on a stream, now. Any thread may make one, and the event goes with its last use."""

    def __new__(cls, device: tuple[str, int], stream: int) -> Self: ...

@final
class Counters:
    """What a core has done and holds. Any thread may read them, also after the core is closed."""

    def __new__(cls, core: Core) -> Self: ...
    def read(self) -> list[tuple[str, tuple[str, ...], list[float]]]:
        """Give each series' name, labels and value; for a histogram, each bucket's own count and the sum."""

@final
class Core:
    """One engine's threads, links and grants. Any thread may submit; only the loop's collects and closes."""

    def __new__(cls, workers: int) -> Self: ...
    def __del__(self) -> None: ...
    @property
    def usable(self) -> bool: ...
    def check(self) -> None:
        """Raise ClosedError unless it is usable."""
    def fileno(self) -> int:
        """The descriptor that turns readable when there is something to collect."""
    def stats(self) -> dict[str, int]: ...
    def time_lock(self) -> None:
        """Start adding up `lock_seconds`, for benchmarks. Each take of the lock then costs a system call."""

    @property
    def lock_seconds(self) -> float:
        """How long the lock has been held since `time_lock`, less the time that holders were off a core."""

    def collect(self) -> deque[_Event]:
        """End the operations that are over, and give the other events. Those left in it come again."""
    def close(self) -> deque[_Event]:
        """Abort everything, join the threads and collect for the last time."""
    def grant(
        self,
        owner: object,
        blocks: int,
        extents: Iterable[tuple[int, int, int]],
        access: int,
        description: bytes,
        where: tuple[str, int],
        transient: bool = False,
    ) -> Grant:
        """Open tensors `(address, low, high)`, and keep `owner` alive until `release`."""
    def wait_for_streams(self, events: Iterable[StreamEvent], timeout: float) -> Operation: ...
    def recall(self, timeout: float) -> Operation:
        """Ends once peers have closed what they imported. Nothing is exported afterwards."""
    def wind_down(self) -> Operation:
        """Ends once the back ends have made the slow calls that follow the end of their links."""
    def revoke(self, grant: Grant) -> Operation: ...
    def release(self, grant: Grant) -> None: ...
    def open_backend(self, name: str, options: dict[str, str]) -> Operation: ...
    def link(
        self,
        control: _Connection,
        lanes: Iterable[_Connection],
        endpoints: Iterable[Endpoint],
        dialed: bool,
        complete: bool,
        liveness: float,
        heartbeat: float,
    ) -> int: ...
    def ready(self, link: int) -> Operation:
        """Ends once it is known whether the link's best transport works, and fails if none does."""
    def unlink(self, link: int, timeout: float) -> Operation: ...
    def link_is_open(self, link: int) -> bool:
        """Take in what the peer has already sent, then say whether the link accepts new calls."""
    def cut(self, link: int, error: KVFlowError, for_peer: KVFlowError) -> None:
        """Fail the link's calls at once: ours with `error`, the peer's with `for_peer`."""
    def pull(
        self,
        link: int,
        src: Grant,
        src_plan: Plan,
        dst: Grant,
        dst_plan: Plan,
        notification: bytes,
        timeout: float,
    ) -> Operation:
        """With link 0, this is a copy within the engine."""
    def push(
        self,
        link: int,
        src: Grant,
        src_plan: Plan,
        dst: Grant,
        dst_plan: Plan,
        notification: bytes,
        timeout: float,
    ) -> Operation: ...
    def call(self, link: int, kind: int, payload: bytes, timeout: float, spin: bool = True) -> Operation: ...
    def answer(self, link: int, query: int, error: KVFlowError | None, payload: bytes) -> None: ...
    def collected(self, nbytes: int) -> None:
        """Give a message's room back to the mailbox."""
    def cancel(self, operation: Operation) -> None: ...

@final
class Storage:
    """What a store node holds. Making one with folders reads their indexes, without the GIL."""

    def __new__(cls, capacity: int, folders: list[bytes], disk_capacity: int, write_rate: int) -> Self: ...
    def set_memory(self, memory: Any) -> None:
        """Call it once, before `open_node`."""
    @property
    def identity(self) -> int:
        """Of its disk, or 0."""
    def close(self, timeout: float) -> None:
        """Unlock the folders and free the index, without the GIL. Call it once, after `close_node`."""

def open_node(core: Core, name: int, storage: Storage, memory: Grant) -> None: ...
def close_node(core: Core, name: int) -> None: ...
def ask_node(core: Core, request: bytes) -> bytes:
    """Make a call that one of this engine's own nodes answers at once."""

def node_stats(core: Core, name: int) -> dict[str, int]: ...

BLOCK_KEY_MARK: bytes

def key_digests(scope: bytes, keys: list[Any], max_nbytes: int) -> bytes:
    """Check each key, and join their digests. That of a key from `block_keys` leaves out its parent."""

def join_fields(fields: Iterable[Any]) -> bytes:
    """The bytes or arrays of a call on a node, each after its length."""

def split_fields(data: bytes, start: int = 0) -> list[bytes]:
    """The reverse of `join_fields`."""

def submit_all(
    core: Core, submissions: Sequence[Callable[[float], Operation]], timeout: float
) -> list[Operation]:
    """Call each with `timeout`. One that raises KVFlowError gives a failed operation, which ends the list.

    Any other exception is raised once those already begun have been fenced.
    """

def run_all(
    core: Core, submissions: Sequence[Callable[[float], Operation]], timeout: float
) -> tuple[list[Operation], Operation | None]:
    """Submit them, and sleep until all have ended. Also gives the one whose failure stopped the rest.

    If a signal handler raises, they are fenced first. A submission that is Python code could be interrupted
    after it has begun its operation, so give partials of the core's own methods.
    """

def fence(core: Core, operations: list[Operation]) -> None:
    """Cancel them, and sleep through any signal until they touch no memory. `ended` waits for `collect`."""

# Hand-off. handoff/messages.h describes the fields.

@final
class Manifest:
    def __new__(
        cls, cache: int, replica: int, heads: tuple[int, int], tokens: range, layers: Iterable[int]
    ) -> Self: ...

@final
class ClaimedSelection:
    @property
    def cache(self) -> str: ...
    @property
    def description(self) -> tuple[bytes, range, tuple[int, ...] | None]:
        """The cache's geometry, the tokens, and the layers' unchecked positions in it, or None for all."""
    @property
    def grant(self) -> Grant | None:
        """None if the lease has ended."""
    @property
    def blocks(self) -> Blocks: ...
    @property
    def assigned(self) -> bytes: ...

@final
class ClaimAnswer:
    def __new__(cls, reply: bytes) -> Self:
        """Raises ProtocolError if it is malformed."""
    @property
    def outcome(self) -> str | None: ...
    @property
    def selections(self) -> list[ClaimedSelection]: ...

def claim_id(reply: bytes) -> int:
    """The id by which to settle a granted claim, even if the rest of its reply is malformed."""

def encode_claim(key: bytes, reader: tuple[int, int], manifests: Iterable[Manifest]) -> bytes: ...
def encode_arrived(claim: int) -> bytes: ...
def encode_waive(key: bytes, reader: tuple[int, int], reason: int) -> bytes: ...
def encode_renew(key: bytes, ttl: float) -> bytes: ...
def open_lease(
    core: Core,
    key: bytes,
    selections: Iterable[tuple[Grant, Blocks, str, range, Iterable[int] | None]],
    wanted: Iterable[Manifest],
    ttl: float,
    events: Iterable[StreamEvent],
) -> Operation:
    """Open an offer, or a reservation if anything is `wanted`. The operation's payload is its outcome.

    A selection ends with its cache's name, its tokens and its layers, as in `ClaimedSelection`.
    """

def renew_lease(core: Core, key: bytes, ttl: float) -> None: ...

PREFIX_BLOCK_NBYTES: int

def contains(data: bytes, mark: bytes, /) -> bool:
    """`mark in data`, several times as fast. Each chunk of a stream is searched for a few marks."""

@final
class SharedCounters:
    def __new__(cls, memory: memoryview, row: int) -> Self:
        """`memory` has a row of 64-bit integers for each process. This one writes only `row`."""
    def add(self, column: int, amount: int) -> int:
        """Gives the new total."""
    def total(self, column: int) -> int: ...

@final
class PrefixTable:
    def __new__(cls, words: memoryview) -> Self: ...

@final
class Prefixes:
    """A cache is its id, the number of blocks that it has computed, and the number that it holds."""

    def __new__(cls, table: PrefixTable, parts: Iterable[bytes | memoryview]) -> Self:
        """The prompt is its parts, one after another. They are not copied."""
    @property
    def nbytes(self) -> int: ...
    def match(self, caches: list[tuple[int, int, int]]) -> list[int]:
        """How many of the prompt's bytes each has seen. Less than a block counts as none."""
    def remember(self, cache: tuple[int, int, int]) -> None: ...
    def count_fork(self, nbytes: int, scope: int) -> int:
        """Count one more prompt that goes its own way after `nbytes`, and give the count."""

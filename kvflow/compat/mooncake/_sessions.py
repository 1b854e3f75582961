"""The calls of `MooncakeDistributedStore` that write and read values in ranges, within sessions."""

from collections.abc import Sequence

from ...errors import InvalidArgumentError, KVFlowError
from .._addresses.values import Lists, Pieces
from .._objects import Keys, ObjectStore
from .._ranges import RangeClient, coded, reported
from ._conventions import CONVENTIONS, ERRORS, ReplicateConfig, put_options

# A session may span all the chunks of a long prompt. One whose process dies ends at once.
_SESSION_SECONDS = 600
_codes = coded(
    {
        "stored": 0,
        "exists": -705,
        "full": CONVENTIONS.full,
        "failed": ERRORS[KVFlowError],
        **dict.fromkeys(("open", "not open", "out of range"), ERRORS[InvalidArgumentError]),
    }
)


class SessionStore(ObjectStore):
    _client: RangeClient

    def __init__(self) -> None:
        self._client = RangeClient(CONVENTIONS)

    def batch_put_session_start(
        self, keys: Keys, sizes: Sequence[int], config: ReplicateConfig | None = None
    ) -> list[int]:
        """Reserve room. A key that exists, or that another member is writing, gives -705."""
        options = put_options(config)
        return _codes(self._client.start_writing(keys, sizes, options, _SESSION_SECONDS, shared=False))

    def batch_put_from_multi_buffer_ranges(
        self, keys: Keys, all_buffer_ptrs: Lists, all_sizes: Lists, all_dst_offsets: Lists
    ) -> list[int]:
        """The bytes written for each key."""
        results = self._client.write_ranges(keys, Pieces(all_buffer_ptrs, all_sizes, all_dst_offsets))
        return _counts(reported("writing ranges", results), all_sizes)

    def batch_put_session_end(self, keys: Keys) -> list[int]:
        """Make the values readable. Bytes that were never written are undefined."""
        results = reported("ending a session", self._client.finish_writing(keys, [True] * len(keys)))
        return _codes([0 if got == "exists" else got for got in results])

    def batch_put_session_revoke(self, keys: Keys) -> list[int]:
        results = self._client.finish_writing(keys, [False] * len(keys))
        return _codes(reported("revoking a session", [0 if got == "failed" else got for got in results]))

    def batch_get_session_start(self, keys: Keys) -> list[int]:
        """Keep the values in memory as they are now. It takes the place of a key's earlier session."""
        return [min(nbytes, 0) for nbytes in self._client.renew(keys, _SESSION_SECONDS)]

    def batch_get_into_multi_buffer_ranges(
        self, keys: Keys, all_buffer_ptrs: Lists, all_sizes: Lists, all_src_offsets: Lists
    ) -> list[int]:
        """The bytes read for each key."""
        into = Pieces(all_buffer_ptrs, all_sizes, all_src_offsets)
        return _counts(self._client.read_ranges(keys, into, only_held=True), all_sizes)

    def batch_get_session_end(self, keys: Keys) -> int:
        return self._client.release(keys)


def _counts(results: Sequence[str | int], sizes: Lists) -> list[int]:
    return _codes([sum(map(int, sizes[row])) if got == "moved" else got for row, got in enumerate(results)])

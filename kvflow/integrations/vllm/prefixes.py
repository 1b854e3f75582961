"""The scheduler's dealings with the store: which blocks of a request it has, and which to save there."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..._util.log import Throttle
from ...blocking.threaded import unwrap
from ...errors import ClosedError, KVFlowError
from ...memory.layout import Layout
from ..common.stats import Stats
from ..common.store import OptionalStore
from .background import Background
from .metadata import Save
from .prompts import Tokens


@dataclass(slots=True)
class Lookup:
    """The engine's thread fills it in."""

    blocks: int  # How many of the prompt's are asked for.
    pending: bool
    keys: Sequence[bytes] = ()  # Of the leading ones that the store has.
    failed: bool = True
    counted: bool = False


class Prefixes:
    """A block's KV depends on the `lookahead` tokens after it, if a draft model such as EAGLE reads ahead.

    Keys take a microsecond for each block, so they are made on engines' threads, and not in a step.
    """

    def __init__(
        self,
        store: OptionalStore,
        background: Background,
        stats: Stats,
        block_size: int,
        lookahead: int,
        timeout: float,
    ) -> None:
        self.layouts: list[Layout] = []  # Of all the workers.
        self._store, self._background, self._stats = store, background, stats
        self._block_size, self._lookahead, self._timeout = block_size, lookahead, timeout
        self._errors = Throttle(logging.WARNING)

    def look_up(self, request: Any, adapter: str, local_tokens: int) -> Lookup | None:
        """None if the store can have nothing beyond `local_tokens`."""
        # The last token is computed, to sample from.
        blocks = (request.num_prompt_tokens - max(self._lookahead, 1)) // self._block_size
        if blocks * self._block_size <= local_tokens:
            return None
        lookup = Lookup(blocks, pending=self._store.has_nodes)
        if lookup.pending:
            self._background.add(functools.partial(self._ask, lookup, Tokens.of(request, adapter)))
        return lookup

    def stored_tokens(self, lookup: Lookup, local_tokens: int) -> int:
        """Of a look-up that has ended. Tokens that the server has itself are neither hits nor misses."""
        stored = len(lookup.keys) * self._block_size
        if not lookup.counted:
            lookup.counted = True
            queried, hit = (
                max(each - local_tokens, 0) for each in (lookup.blocks * self._block_size, stored)
            )
            self._stats.record_lookup(queried, hit, failed=lookup.failed)
        return stored

    def to_save(self, request: Any, adapter: str, blocks: Sequence[int], computed: int) -> Save | None:
        # Of the tokens that a draft has read beyond those computed, only the first was no guess.
        count = (computed - max(self._lookahead - 1, 0)) // self._block_size
        if count <= 0:
            return None
        if not self._store.has_nodes:
            self._stats.record_failure("store_save")
            return None
        return Save(Tokens.of(request, adapter), list(blocks[:count]), self._block_size, self._lookahead)

    async def _ask(self, lookup: Lookup, tokens: Tokens) -> None:
        try:
            keys = tokens.keys(lookup.blocks, self._block_size, self._lookahead)
            count = await unwrap(self._store)[0].match_prefix(keys, self.layouts, timeout=self._timeout)
            lookup.keys, lookup.failed = keys[:count], self._store.outage is not None
        except ClosedError:
            pass
        except KVFlowError as error:
            self._errors.log("The store could not be asked: %s", error)
        finally:
            lookup.pending = False

"""vLLM's KV cache groups: layers that share a list of blocks."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ...errors import InvalidArgumentError

Kind = Literal["full", "window", "state", "ring"]

_NULL_BLOCK = 0  # Stands in a request's list for blocks that it no longer needs.

# vLLM 0.35 names a group's policy by its manager, and 0.27 by its spec. Subclasses may keep other blocks.
_KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "window",
    "MambaManager": "state",
    "CircularBufferManager": "ring",
    "AscendCircularBufferManager": "ring",
    "KpoolTailManager": "ring",
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "AscendMLAAttentionSpec": "full",
    "AscendSFAIndexerCacheSpec": "full",
    "SlidingWindowSpec": "window",
    "ChunkedLocalAttentionSpec": "window",
}


class Span(NamedTuple):
    """Blocks of one group, and the tokens in them. A state or ring has one position: its count of tokens."""

    blocks: list[int]
    tokens: range


class KVCacheGroup(NamedTuple):
    layers: tuple[str, ...]
    block_size: int
    kind: Kind
    scratch_blocks: int = 0  # They follow a state's own block, for speculative decoding.
    prefix_cacheable: bool = True  # Otherwise a local hit leaves its blocks empty.

    @property
    def recurrent(self) -> bool:
        """Whether a request has one block, which each token overwrites in part or in whole."""
        return self.kind in ("state", "ring")

    def span(self, blocks: Sequence[int], tokens: range, other_block_size: int | None = None) -> Span:
        """Where `tokens` lie among a request's `blocks`, less those that have left the window.

        It runs to the end of the last block that both sides have, so that mostly whole blocks move.
        """
        if self.recurrent:
            state = blocks[max(len(blocks) - 1 - self.scratch_blocks, 0)]
            return Span([state], range(tokens.stop, tokens.stop + 1))
        size = self.block_size
        stop = min(tokens.stop + -tokens.stop % each for each in (size, other_block_size or size))
        end = -(-stop // size)
        start = tokens.start // size if self.prefix_cacheable else 0
        first = next((i for i in range(start, end) if blocks[i] != _NULL_BLOCK), end)
        return Span(list(blocks[first:end]), range(min(first * size, stop), stop))


def groups_of(kv_cache_config: Any) -> list[KVCacheGroup]:
    return [
        _from_manager(group) if hasattr(group, "manager_config") else _from_spec(group)
        for group in kv_cache_config.kv_cache_groups
    ]


def _from_manager(group: Any) -> KVCacheGroup:
    manager = group.manager_config
    scratch = getattr(manager.params, "num_speculative_blocks", 0)
    kind = _kind(manager.manager_cls)
    return KVCacheGroup(tuple(group.layer_names), group.block_size, kind, scratch, group.prefix_cacheable)


def _from_spec(group: Any) -> KVCacheGroup:
    spec = group.kv_cache_spec
    kind, *others = {_kind(type(each)) for each in getattr(spec, "kv_cache_specs", {"": spec}).values()}
    if others:
        raise InvalidArgumentError(f"one KV cache group has both {kind} and {others[0]} layers")
    return KVCacheGroup(tuple(group.layer_names), spec.block_size, kind)


def _kind(policy: type) -> Kind:
    if policy.__name__ not in _KINDS:
        raise InvalidArgumentError(f"kvflow's connector cannot move a KV cache with {policy.__name__}")
    return _KINDS[policy.__name__]

"""Some tokens and layers of a request, and the blocks that hold them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._native import block_ids
from ..errors import InvalidArgumentError
from .coverage import Holding
from .geometry import layer_keys
from .layout import LayerKey
from .planner import check_layers

if TYPE_CHECKING:
    from .handles import Cache

_MAX_POSITIONS = 1 << 31


class Selection:
    """Some tokens and layers of a request, from `Cache.select`.

    It is immutable and reserves no block, so it can be used in any number of calls.
    """

    __slots__ = ("_blocks", "_cache", "_holding")

    def __init__(
        self, cache: "Cache", blocks: object, tokens: range | None, layers: Iterable[LayerKey] | None
    ) -> None:
        geometry = cache._geometry
        self._cache = cache
        self._blocks = block_ids(blocks, geometry.blocks, False, "blocks")
        tokens = _positions(tokens, len(self._blocks), geometry.block_size)
        self._blocks.keep_first(_blocks_for(tokens, geometry.block_size))
        keys = geometry.layers if layers is None else check_layers(geometry, layer_keys(layers), "cache")
        self._holding = Holding(geometry, keys, tokens)

    def __repr__(self) -> str:
        return f"<kvflow selection of {self._cache}: tokens {self.tokens}, {len(self.layers)} layers>"

    @property
    def cache(self) -> "Cache":
        return self._cache

    @property
    def blocks(self) -> list[int]:
        """The blocks that `tokens` lie in."""
        return self._blocks.tolist()

    @property
    def tokens(self) -> range:
        """Positions in the request."""
        return self._holding.tokens

    @property
    def layers(self) -> tuple[LayerKey, ...]:
        return self._holding.layers


def _blocks_for(tokens: range, block_size: int) -> int:
    return (tokens.stop - 1) // block_size - tokens.start // block_size + 1 if tokens else 0


def _positions(tokens: object, blocks: int, block_size: int) -> range:
    if tokens is None:
        tokens = range(blocks * block_size)
    if not isinstance(tokens, range) or tokens.step != 1 or not 0 <= tokens.start <= tokens.stop:
        raise InvalidArgumentError(f"tokens must be a range of positions, such as range(200), not {tokens!r}")
    if tokens.stop > _MAX_POSITIONS:
        raise InvalidArgumentError(f"token positions lie below 2**31, and {tokens} does not")
    if (needed := _blocks_for(tokens, block_size)) > blocks:
        raise InvalidArgumentError(
            f"tokens {tokens} lie in {needed} blocks of {block_size}, but there are only {blocks}"
        )
    return tokens

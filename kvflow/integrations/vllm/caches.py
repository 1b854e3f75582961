"""Registers vLLM's tensors, and names only those axes whose order in memory is known."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ... import blocking
from ...errors import InvalidArgumentError
from ...memory.layout import Shard
from ...memory.selection import Selection
from ..common.identity import Identity
from .groups import KVCacheGroup, Span

# Their kernels transpose or tile the tokens within each head, whatever the tensor's shape says.
_PACKING_BACKENDS = {"CPU_ATTN", "AMX_MLA"}
_OPAQUE = "block ..."


class Model(NamedTuple):
    """What decides a cache's bytes, apart from its tensors, and whether this worker can compute them."""

    identity: Identity
    shards: Mapping[str, Shard]  # By layer.
    num_blocks: int
    backends: Mapping[str, str]  # By layer: a name, and after a space whatever else orders its bytes.
    can_prefill: bool = True


def split_by_heads(group: KVCacheGroup, model: Model) -> dict[int, KVCacheGroup]:
    """A cache has one count of heads, and vLLM may put a draft's layers in the group of the model's."""
    layers: dict[int, list[str]] = {}
    for layer in group.layers:
        layers.setdefault(model.shards[layer].heads, []).append(layer)
    return {heads: group._replace(layers=tuple(names)) for heads, names in layers.items()}


class GroupCache:
    """Those layers of a group that have the same number of heads."""

    def __init__(
        self,
        engine: blocking.Engine,
        name: str,
        group: KVCacheGroup,
        kv_caches: Mapping[str, Any],
        model: Model,
    ) -> None:
        layers = {
            layer: _by_block(kv_caches[layer], model.num_blocks, group.block_size) for layer in group.layers
        }
        [shard] = {model.shards[layer] for layer in layers}
        backends = sorted({model.backends[layer] for layer in layers})
        packed = any(backend.split()[0] in _PACKING_BACKENDS for backend in backends)
        every_axes = {_axes(tensors, group, len(shard.held), packed) for tensors in layers.values()}
        axes = every_axes.pop() if len(every_axes) == 1 else _OPAQUE

        rank, size, heads = shard
        if axes == _OPAQUE and (heads > 1 or group.kind == "state"):
            shard = Shard(rank, size, size)  # Each rank's bytes are its own, and are never split or joined.
        whole_blocks = "token" not in axes and not group.recurrent
        self._tokens_per_position = group.block_size if whole_blocks else 1
        tag = [str(model.identity), *backends, *[f"blocks of {group.block_size}"] * whole_blocks]
        self.cache = engine.register_cache(name, layers, axes=axes, shard=shard, tag=", ".join(tag))

    def select(self, span: Span) -> Selection:
        start, stop, unit = span.tokens.start, span.tokens.stop, self._tokens_per_position
        return self.cache.select(span.blocks, tokens=range(start // unit, -(-stop // unit)))


def _by_block(layer: Any, num_blocks: int, block_size: int) -> tuple[Any, ...]:
    """A layer's tensors, with one row for each of the scheduler's blocks. Kernels may use smaller ones."""
    views, tensors = [], layer if isinstance(layer, tuple | list) else [layer]
    for tensor in tensors:
        if len(tensor) < num_blocks:
            raise InvalidArgumentError(
                f"a KV tensor must begin with its {num_blocks} blocks, but has shape {tuple(tensor.shape)}"
            )
        if len(tensor) > num_blocks:
            split = len(tensor) // num_blocks
            # In some layouts, an extensible cache also has rows for addresses that are only reserved.
            if len(tensors) == 1 and tensor.ndim == 4:
                split = min(split, max(block_size // tensor.shape[2], 1))
            tensor = tensor[: num_blocks * split]
            tensor = tensor.unflatten(0, (num_blocks, split)) if split > 1 else tensor
        views.append(tensor)
    return tuple(views)


def _axes(tensors: Sequence[Any], group: KVCacheGroup, heads: int, packed: bool) -> str:
    # Quantised caches keep scales or tiles among their tokens.
    if group.recurrent or any(tensor.itemsize == 1 for tensor in tensors):
        return _OPAQUE
    shapes, tokens = {tuple(tensor.shape[1:-1]) for tensor in tensors}, group.block_size
    if len(tensors) > 1:  # vllm-ascend's (K, V), or (nope, rope) for MLA.
        return "block token head dim" if shapes == {(tokens, heads)} else _OPAQUE
    if shapes == {(heads, tokens)}:
        return "block head ..." if packed else "block head token dim"
    return "block token dim" if shapes == {(tokens,)} and heads == 1 and not packed else _OPAQUE

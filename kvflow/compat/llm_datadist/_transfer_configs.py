"""The destinations of `transfer_cache_async`. They can be changed, so each task checks them again."""

from collections.abc import Sequence
from dataclasses import dataclass

from ._checks import UINT32, UINT64, integer, layer_range, require, typed
from ._keys import BlocksCacheKey, CacheKeyByIdAndIndex


@dataclass(eq=False)
class TransferConfig:
    """Two addresses in the other cluster for each source layer."""

    dst_cluster_id: int
    dst_addrs: Sequence[int]
    src_layer_range: range | None = None
    src_batch_index: int = 0

    def __post_init__(self) -> None:
        self.dst_cluster_id = integer(self.dst_cluster_id, "dst_cluster_id", UINT64)
        addrs = typed(self.dst_addrs, "dst_addrs", list, tuple)
        self.dst_addrs = [integer(address, "each of dst_addrs", UINT64) for address in addrs]
        if self.src_layer_range is not None:
            layer_range(self.src_layer_range, "src_layer_range")
        integer(self.src_batch_index, "src_batch_index", UINT32)


@dataclass(eq=False)
class TransferWithCacheKeyConfig:
    """Layers of the cache that a key names, paired in order with the source's."""

    cache_key: BlocksCacheKey | CacheKeyByIdAndIndex
    src_layer_range: range
    dst_layer_range: range
    src_batch_index: int = 0

    def __post_init__(self) -> None:
        typed(self.cache_key, "cache_key", BlocksCacheKey, CacheKeyByIdAndIndex)
        src = layer_range(self.src_layer_range, "src_layer_range")
        dst = layer_range(self.dst_layer_range, "dst_layer_range")
        require(len(src) == len(dst), f"the layer ranges differ in length: {src} and {dst}")
        row = integer(self.src_batch_index, "src_batch_index", UINT32)
        require(
            not (row and isinstance(self.cache_key, BlocksCacheKey)),
            "src_batch_index must be 0 with a BlocksCacheKey",
        )

    @property
    def dst_cluster_id(self) -> int:
        return self.cache_key.cluster_id


Config = TransferConfig | TransferWithCacheKeyConfig

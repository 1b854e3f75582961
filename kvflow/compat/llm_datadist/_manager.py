"""The cache manager's calls: their arguments, and the plan that each one runs."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from ...errors import KVFlowError
from ...memory.handles import Cache as Handle
from .._absent import absent_members
from ._caches import UNREGISTERED, Cache, CacheDesc, Placement, addresses_for, check_layout
from ._checks import INT64, UINT32, UINT64, each_typed, integer, integers, layer_range, require, typed
from ._cluster import LocalCluster
from ._keys import BlocksCacheKey, CacheKey, CacheKeyByIdAndIndex, Key, KeyId
from ._layerwise import Blocks, CacheTask, Destination, LayerSynchronizer
from ._local_caches import pointers_to
from ._plans import Tensors, TransferPlan
from ._remote_caches import Planner
from ._status import raises_llm_exceptions
from ._transfer_configs import Config, TransferConfig, TransferWithCacheKeyConfig

_Rows = dict[KeyId, int]  # The row that each of a cache's keys names.


@raises_llm_exceptions
class CacheManager:
    """`LLMDataDist.cache_manager`. The rules and errors of `LLMDataDist` apply.

    A pull, push, copy or swap returns once the bytes are there. It comes after the thread's current stream,
    unless that is the default one and the thread is not the main one.
    Leave its memory alone until then. After an error or Ctrl-C the destination may be partly written, but
    nothing more is written in this process. For the other end of a push, see docs/guarantees.md.

    Raises:
        LLMException: with LLM_KV_CACHE_NOT_EXIST if a key or cache is unknown, LLM_NOT_YET_LINK if the
            key's cluster is not linked, LLM_TIMEOUT after `sync_kv_timeout`, LLM_OUT_OF_MEMORY if a pool
            is used up, and LLM_ENGINE_FINALIZED after `finalize`.
    """

    def __init__(self, cluster: LocalCluster) -> None:
        self._cluster = cluster
        self._caches, self._run = cluster.caches, cluster.run
        self._swaps = itertools.count()

    def register_cache(
        self,
        cache_desc: CacheDesc,
        addrs: Sequence[int],
        cache_keys: Sequence[CacheKey] = (),
        remote_accessible: bool | None = None,
    ) -> Cache:
        """Register batch rows, which `cache_keys` name in order. The caller keeps the memory alive."""
        return self._register(cache_desc, addrs, _rows(cache_desc, cache_keys), False, remote_accessible)

    def register_blocks_cache(
        self,
        cache_desc: CacheDesc,
        addrs: Sequence[int],
        blocks_cache_key: BlocksCacheKey | None = None,
        remote_accessible: bool | None = None,
    ) -> Cache:
        """Register a paged cache. The caller keeps the memory alive until `unregister_cache`."""
        return self._register(cache_desc, addrs, _blocks_rows(blocks_cache_key), True, remote_accessible)

    def unregister_cache(self, cache_id: int) -> None:
        """Fail the transfers that use the cache, and return once none can touch it. Links may stay."""
        self._run(self._caches.unregister(integer(cache_id, "cache_id", INT64)))

    def allocate_cache(self, cache_desc: CacheDesc, cache_keys: Sequence[CacheKey] = ()) -> Cache:
        """Its memory is freed once it is deallocated, and each of its keys has been pulled or removed."""
        return self._allocate(cache_desc, _rows(cache_desc, cache_keys), False)

    def allocate_blocks_cache(
        self, cache_desc: CacheDesc, blocks_cache_key: BlocksCacheKey | None = None
    ) -> Cache:
        """Allocate a paged cache, which lasts until `deallocate_blocks_cache`."""
        return self._allocate(cache_desc, _blocks_rows(blocks_cache_key), True)

    def deallocate_cache(self, cache: Cache) -> None:
        """Give up the memory. Peers can still pull the rows whose keys remain."""
        self._run(self._caches.deallocate(_of_kind(cache, "cache", paged=False)))

    def deallocate_blocks_cache(self, cache: Cache) -> None:
        """Fail the transfers that use the cache, and free its memory."""
        self._run(self._caches.deallocate(_of_kind(cache, "cache", paged=True)))

    def remove_cache_key(self, cache_key: CacheKey) -> None:
        """Withdraw a key of this cluster's. An unknown one is no error."""
        self._run(self._caches.remove_key(typed(cache_key, "cache_key", CacheKey)._id))

    def pull_blocks(
        self,
        src_cache_key: Key,
        dst_cache: Cache,
        src_blocks: Sequence[int] | None = (),
        dst_blocks: Sequence[int] = (),
        *,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = 2,
    ) -> None:
        """Pull a paged cache's blocks; or, given the key of a row and no `src_blocks`, cut it into blocks."""
        key = _pullable(src_cache_key, "src_cache_key", BlocksCacheKey, CacheKey, CacheKeyByIdAndIndex)
        src_ids, dst_ids = integers(src_blocks, "src_blocks"), integers(dst_blocks, "dst_blocks")
        require(dst_ids, "dst_blocks must not be empty")
        require(
            bool(src_ids) == isinstance(key, BlocksCacheKey),
            "src_blocks must be given with a BlocksCacheKey, and with no other key",
        )
        theirs, ours = _tensor_ranges(src_layer_range, dst_layer_range, tensor_num_per_layer)
        dst = self._tensors(dst_cache, "dst_cache", paged=True, numbers=ours)
        if src_ids:
            self._pull(key, theirs, lambda src, _: TransferPlan(src, dst).blocks(src_ids, dst_ids))
        else:
            self._pull(key, theirs, lambda src, row: TransferPlan(src, dst).row_into_blocks(row, dst_ids))

    def pull_cache(
        self,
        cache_key: CacheKey | CacheKeyByIdAndIndex,
        cache: Cache,
        batch_index: int = 0,
        size: int = -1,
        *,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = 2,
    ) -> None:
        """Pull the first `size` bytes of a row in each tensor. The default fills the row here."""
        key = _pullable(cache_key, "cache_key", CacheKey, CacheKeyByIdAndIndex)
        theirs, ours = _tensor_ranges(src_layer_range, dst_layer_range, tensor_num_per_layer)
        dst = self._tensors(cache, "cache", paged=False, numbers=ours)
        dst_row, nbytes = integer(batch_index, "batch_index", UINT32), _size_or(size, dst.row_nbytes)
        self._pull(key, theirs, lambda src, row: TransferPlan(src, dst).row(row, dst_row, nbytes))

    def push_blocks(
        self,
        dst_cache_key: BlocksCacheKey,
        src_cache: Cache,
        src_blocks: Sequence[int] | None = (),
        dst_blocks: Sequence[int] = (),
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        tensor_num_per_layer: int = 2,
    ) -> None:
        """Push blocks into the paged cache that the key names. Each layer adds `sync_kv_timeout`."""
        key = typed(dst_cache_key, "dst_cache_key", BlocksCacheKey)
        src_ids, dst_ids = integers(src_blocks, "src_blocks"), integers(dst_blocks, "dst_blocks")
        require(dst_ids, "dst_blocks must not be empty")
        ours, theirs = _tensor_ranges(src_layer_range, dst_layer_range, tensor_num_per_layer)
        src = self._tensors(src_cache, "src_cache", paged=True, numbers=ours)
        layers = len(src.numbers[::tensor_num_per_layer])
        self._push(key, src, theirs, layers, lambda dst, _: TransferPlan(src, dst).blocks(src_ids, dst_ids))

    def push_cache(
        self,
        dst_cache_key: CacheKeyByIdAndIndex,
        src_cache: Cache,
        src_batch_index: int = 0,
        src_layer_range: range | None = None,
        dst_layer_range: range | None = None,
        size: int = -1,
        tensor_num_per_layer: int = 2,
    ) -> None:
        """Push the first `size` bytes of a row in each tensor. The default is all of the row here."""
        key = typed(dst_cache_key, "dst_cache_key", CacheKeyByIdAndIndex)
        ours, theirs = _tensor_ranges(src_layer_range, dst_layer_range, tensor_num_per_layer)
        src = self._tensors(src_cache, "src_cache", paged=False, numbers=ours)
        src_row = integer(src_batch_index, "src_batch_index", UINT32)
        nbytes, layers = _size_or(size, src.row_nbytes), len(src.numbers[::tensor_num_per_layer])
        self._push(key, src, theirs, layers, lambda dst, at: TransferPlan(src, dst).row(src_row, at, nbytes))

    def transfer_cache_async(
        self,
        src_cache: Cache,
        layer_synchronizer: LayerSynchronizer,
        transfer_configs: Sequence[Config],
        src_block_indices: Sequence[int] | None = None,
        dst_block_indices: Sequence[int] | None = None,
        dst_block_memory_size: int | None = None,
    ) -> CacheTask:
        """Push each layer, of two tensors, to the configs that want it once the synchronizer has it ready."""
        src = self._caches.handle_of(typed(src_cache, "src_cache", Cache))
        typed(layer_synchronizer, "layer_synchronizer", LayerSynchronizer)
        configs = each_typed(transfer_configs, "transfer_configs", TransferConfig, TransferWithCacheKeyConfig)
        blocks = Blocks(
            [integer(block, "a block", UINT64) for block in integers(src_block_indices, "src_block_indices")],
            [integer(block, "a block", UINT64) for block in integers(dst_block_indices, "dst_block_indices")],
            integer(dst_block_memory_size or 0, "dst_block_memory_size", UINT64),
        )
        require(
            len(blocks.src) in (0, len(blocks.dst)),
            f"there are {len(blocks.src)} src_block_indices for {len(blocks.dst)} dst_block_indices",
        )
        require(blocks.dst or not blocks.dst_nbytes, "dst_block_memory_size needs dst_block_indices")
        destinations = [Destination(self._cluster, src, config, blocks) for config in configs]
        return CacheTask(layer_synchronizer, destinations)

    def copy_cache(
        self,
        dst: Cache,
        src: Cache,
        dst_batch_index: int = 0,
        src_batch_index: int = 0,
        offset: int = 0,
        size: int = -1,
        req_id: int | None = None,
    ) -> None:
        """Copy `size` bytes at `offset` of a row, in each tensor. The destination comes first."""
        source, target = self._tensors(src, "src", paged=False), self._tensors(dst, "dst", paged=False)
        offset, plan = integer(offset, "offset", UINT64), TransferPlan(source, target)
        src_row = integer(src_batch_index, "src_batch_index", UINT32)
        dst_row = integer(dst_batch_index, "dst_batch_index", UINT32)
        plan.row(src_row, dst_row, _size_or(size, source.row_nbytes - offset), offset, offset)
        plan.run(self._cluster.lowlevel)

    def copy_blocks(self, cache: Cache, copy_block_info: Mapping[int, Sequence[int]]) -> None:
        """Within one cache, copy each key's block to the blocks in its value."""
        tensors = self._tensors(cache, "cache", paged=True)
        sources, destinations = list[int](), list[int]()
        for source, copies in typed(copy_block_info, "copy_block_info", dict).items():
            destinations += integers(copies, "each value of copy_block_info")
            sources += [source] * (len(destinations) - len(sources))
        sources = integers(sources, "copy_block_info's keys")
        TransferPlan(tensors, tensors).blocks(sources, destinations).run(self._cluster.lowlevel)

    def swap_blocks(self, src_cache: Cache, dst_cache: Cache, src_to_dst: Mapping[int, int]) -> None:
        """Copy blocks from the device to the host, or back."""
        _of_kind(src_cache, "src_cache", paged=True)
        _of_kind(dst_cache, "dst_cache", paged=True)
        require(
            src_cache.cache_desc.placement is not dst_cache.cache_desc.placement,
            f"a swap goes between HOST and DEVICE, but both caches have {src_cache.cache_desc.placement}",
        )
        src_ids = integers(list(typed(src_to_dst, "src_to_dst", dict)), "src_to_dst's keys")
        dst_ids = integers(list(src_to_dst.values()), "src_to_dst's values")
        with self._registered(src_cache) as src, self._registered(dst_cache) as dst:
            TransferPlan(Tensors(src), Tensors(dst)).blocks(src_ids, dst_ids).run(self._cluster.lowlevel)

    __getattr__ = absent_members({"remap_registered_memory": "register the repaired memory again"})

    def _tensors(self, cache: Cache, what: str, *, paged: bool, numbers: range | None = None) -> Tensors:
        return Tensors(self._caches.handle_of(_of_kind(cache, what, paged=paged)), numbers)

    @contextlib.contextmanager
    def _registered(self, cache: Cache) -> Iterator[Handle]:
        """A CPU cache is registered for one call only, since nothing says when its memory is freed."""
        if cache.cache_id != UNREGISTERED:
            yield self._caches.handle_of(cache)
            return
        handle = self._cluster.engine.register_cache(f"CPU #{next(self._swaps)}", pointers_to(cache))
        try:
            yield handle
        finally:
            self._cluster.engine.unregister(handle)

    def _register(
        self, desc: CacheDesc, addrs: Sequence[int], rows: _Rows, paged: bool, accessible: bool | None
    ) -> Cache:
        addresses = addresses_for(desc, addrs)
        if typed(accessible, "remote_accessible", bool, type(None)) is None:
            accessible = desc.placement is Placement.DEVICE
        # With remote access off, the original's owner serves pulls itself, from any of its caches.
        access = "rw" if accessible else "private" if self._cluster.options.remote_access else "r"
        return self._run(self._caches.add(desc, addresses, rows, paged=paged, access=access))

    def _allocate(self, desc: CacheDesc, rows: _Rows, paged: bool) -> Cache:
        check_layout(desc)
        budgets = self._cluster.options.budgets
        option = "mem_pool_cfg" if desc.placement is Placement.DEVICE else "host_mem_pool_cfg"
        require(desc.placement in budgets, f"allocating with {desc.placement} needs LLMConfig.{option}")
        memory = budgets[desc.placement].allocate(desc)
        add = self._caches.add(desc, memory.addresses, rows, paged=paged, access="rw", allocation=memory)
        try:
            return self._run(add)
        except KVFlowError:
            memory.budget.free(memory)
            raise

    def _pull(self, key: Key, theirs: range | None, plan: Planner) -> None:
        self._cluster.remotes.pull(self._cluster.links.peer(key.cluster_id), key, theirs, plan)

    def _push(self, key: Key, src: Tensors, theirs: range | None, layers: int, plan: Planner) -> None:
        remotes, peer = self._cluster.remotes, self._cluster.links.peer(key.cluster_id)
        # The original sends one layer at a time, and gives each the whole timeout.
        remotes.transfer(peer, key, theirs or range(len(src.cache.layers)), plan, layers * remotes.timeout)


def _of_kind(cache: Cache, what: str, *, paged: bool) -> Cache:
    kind = "a blocks cache" if paged else "a contiguous cache"
    require(typed(cache, what, Cache).is_blocks_cache == paged, f"{what} must be {kind}")
    return cache


def _pullable(key: Key, what: str, *kinds: type) -> Key:
    typed(key, what, *kinds)
    if isinstance(key, CacheKey):
        require(key._ids_set == 1, f"exactly one of req_id and prefix_id must differ from 2**64 - 1 in {key}")
    return key


def _rows(desc: CacheDesc, keys: Sequence[CacheKey]) -> _Rows:
    keys = each_typed(keys, "cache_keys", CacheKey)
    rows = typed(desc, "cache_desc", CacheDesc).batch_size
    require(len(keys) <= rows, f"there are {len(keys)} cache_keys for {rows} rows")
    return {key._id: row for row, key in enumerate(keys) if key._ids_set}


def _blocks_rows(key: BlocksCacheKey | None) -> _Rows:
    return {} if key is None else {typed(key, "blocks_cache_key", BlocksCacheKey)._id: 0}


def _tensor_ranges(src: range | None, dst: range | None, per_layer: int) -> Iterator[range | None]:
    """The numbers of the source layers' tensors, and then of the destination's."""
    require(integer(per_layer, "tensor_num_per_layer", UINT32), "tensor_num_per_layer must be above 0")
    for layers, what in (src, "src_layer_range"), (dst, "dst_layer_range"):
        if layers is None:
            yield None
        else:
            yield range(layer_range(layers, what).start * per_layer, layers.stop * per_layer)


def _size_or(size: int, default: int) -> int:
    require(integer(size, "size", INT64) == -1 or size > 0, f"size must be -1 or above 0, not {size}")
    return default if size == -1 else int(size)

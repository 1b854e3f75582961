"""The cache manager's calls: their arguments, and which move each one is."""

from collections.abc import Mapping, Sequence

from ...engine.lowlevel import StreamEvents, device_of, record_events
from ...errors import KVFlowError
from ...memory.handles import Cache as Handle
from .._failures import unsupported
from ._caches import UNREGISTERED, Cache, CacheDesc, Placement, addresses_for, check_layout
from ._checks import (
    INT64,
    UINT32,
    UINT64,
    each_typed,
    integer,
    integers,
    require,
    size_or_all,
    tensors_in,
    typed,
)
from ._keys import BlocksCacheKey, CacheKey, CacheKeyByIdAndIndex, Key, Name
from ._layerwise import Blocks, CacheTask, Destination, LayerSynchronizer
from ._moves import Move, Tensors, row_nbytes
from ._node import Node
from ._remotes import Planner
from ._status import reported
from ._transfer_configs import Config, TransferConfig, TransferWithCacheKeyConfig


class CacheManager:
    """`LLMDataDist.cache_manager`. Its calls are thread-safe, and raise LLMException.

    Once a call has returned or raised, nothing more is written to this process's memory on its behalf.
    """

    def __init__(self, node: Node) -> None:
        self._node = node

    @reported("register_cache")
    def register_cache(
        self,
        cache_desc: CacheDesc,
        addrs: Sequence[int],
        cache_keys: Sequence[CacheKey] = (),
        remote_accessible: bool | None = None,
    ) -> Cache:
        """Register batch rows, which `cache_keys` name in order. The caller keeps the memory alive."""
        return self._register(cache_desc, addrs, _rows(cache_desc, cache_keys), False, remote_accessible)

    @reported("register_blocks_cache")
    def register_blocks_cache(
        self,
        cache_desc: CacheDesc,
        addrs: Sequence[int],
        blocks_cache_key: BlocksCacheKey | None = None,
        remote_accessible: bool | None = None,
    ) -> Cache:
        return self._register(cache_desc, addrs, _blocks_rows(blocks_cache_key), True, remote_accessible)

    @reported("unregister_cache")
    def unregister_cache(self, cache_id: int) -> None:
        """Fail the transfers that use the cache, and return once none can touch it. Links may stay."""
        self._node.run(self._node.catalog.unregister(integer(cache_id, "cache_id", INT64)))

    @reported("allocate_cache")
    def allocate_cache(self, cache_desc: CacheDesc, cache_keys: Sequence[CacheKey] = ()) -> Cache:
        """Its memory is freed once it is deallocated, and each of its keys has been pulled or removed."""
        return self._allocate(cache_desc, _rows(cache_desc, cache_keys), False)

    @reported("allocate_blocks_cache")
    def allocate_blocks_cache(
        self, cache_desc: CacheDesc, blocks_cache_key: BlocksCacheKey | None = None
    ) -> Cache:
        return self._allocate(cache_desc, _blocks_rows(blocks_cache_key), True)

    @reported("deallocate_cache")
    def deallocate_cache(self, cache: Cache) -> None:
        self._node.run(self._node.catalog.deallocate(_of_kind(cache, "cache", paged=False)))

    @reported("deallocate_blocks_cache")
    def deallocate_blocks_cache(self, cache: Cache) -> None:
        self._node.run(self._node.catalog.deallocate(_of_kind(cache, "cache", paged=True)))

    @reported("remove_cache_key")
    def remove_cache_key(self, cache_key: CacheKey) -> None:
        self._node.run(self._node.catalog.remove_key(typed(cache_key, "cache_key", CacheKey)._name))

    @reported("pull_blocks")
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
        theirs, ours = _tensors(src_layer_range, dst_layer_range, tensor_num_per_layer)
        dst = Tensors.of(self._handle(dst_cache, "dst_cache", paged=True), ours)

        def plan(src: Tensors, row: int) -> Move:
            move = Move(src, dst)
            return move.blocks(src_ids, dst_ids) if src_ids else move.row_into_blocks(row, dst_ids)

        self._node.run(self._node.remotes.pull(key, theirs, plan, _stream_events(dst.cache)))

    @reported("pull_cache")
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
        theirs, ours = _tensors(src_layer_range, dst_layer_range, tensor_num_per_layer)
        dst = Tensors.of(self._handle(cache, "cache", paged=False), ours)
        dst_row, nbytes = integer(batch_index, "batch_index", UINT32), size_or_all(size) or dst.row_nbytes

        def plan(src: Tensors, row: int) -> Move:
            return Move(src, dst).row(row, dst_row, nbytes)

        self._node.run(self._node.remotes.pull(key, theirs, plan, _stream_events(dst.cache)))

    @reported("push_blocks")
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
        """Return once the blocks are there. A failed push may still land, until the other end unlinks."""
        key = typed(dst_cache_key, "dst_cache_key", BlocksCacheKey)
        src_ids, dst_ids = integers(src_blocks, "src_blocks"), integers(dst_blocks, "dst_blocks")
        require(dst_ids, "dst_blocks must not be empty")
        ours, theirs = _tensors(src_layer_range, dst_layer_range, tensor_num_per_layer)
        src = Tensors.of(self._handle(src_cache, "src_cache", paged=True), ours)
        self._push(
            key, src, theirs, tensor_num_per_layer, lambda dst, _: Move(src, dst).blocks(src_ids, dst_ids)
        )

    @reported("push_cache")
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
        ours, theirs = _tensors(src_layer_range, dst_layer_range, tensor_num_per_layer)
        src = Tensors.of(self._handle(src_cache, "src_cache", paged=False), ours)
        src_row = integer(src_batch_index, "src_batch_index", UINT32)
        nbytes = size_or_all(size) or src.row_nbytes
        self._push(
            key, src, theirs, tensor_num_per_layer, lambda dst, row: Move(src, dst).row(src_row, row, nbytes)
        )

    @reported("transfer_cache_async")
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
        src = self._node.catalog.handle_of(typed(src_cache, "src_cache", Cache))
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
        destinations = [Destination(self._node, src, config, blocks) for config in configs]
        return CacheTask(self._node, layer_synchronizer, destinations)

    @reported("copy_cache")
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
        source, destination = self._handle(src, "src", paged=False), self._handle(dst, "dst", paged=False)
        offset = integer(offset, "offset", UINT64)
        move = Move(Tensors.of(source), Tensors.of(destination)).row(
            integer(src_batch_index, "src_batch_index", UINT32),
            integer(dst_batch_index, "dst_batch_index", UINT32),
            size_or_all(size) or row_nbytes(source) - offset,
            offset,
            offset,
        )
        self._node.run(move.run(self._node.lowlevel, events=_stream_events(source, destination)))

    @reported("copy_blocks")
    def copy_blocks(self, cache: Cache, copy_block_info: Mapping[int, Sequence[int]]) -> None:
        """Within one cache, copy each key's block to the blocks in its value."""
        tensors = Tensors.of(self._handle(cache, "cache", paged=True))
        sources, destinations = list[int](), list[int]()
        for source, copies in typed(copy_block_info, "copy_block_info", dict).items():
            destinations += integers(copies, "each value of copy_block_info")
            sources += [source] * (len(destinations) - len(sources))
        move = Move(tensors, tensors).blocks(integers(sources, "copy_block_info's keys"), destinations)
        self._node.run(move.run(self._node.lowlevel, events=_stream_events(tensors.cache)))

    @reported("swap_blocks")
    def swap_blocks(self, src_cache: Cache, dst_cache: Cache, src_to_dst: Mapping[int, int]) -> None:
        """Copy blocks from the device to the host, or back."""
        caches = _of_kind(src_cache, "src_cache", paged=True), _of_kind(dst_cache, "dst_cache", paged=True)
        require(
            src_cache.cache_desc.placement is not dst_cache.cache_desc.placement,
            f"a swap goes between HOST and DEVICE, but both caches have {src_cache.cache_desc.placement}",
        )
        src_ids = integers(list(typed(src_to_dst, "src_to_dst", dict)), "src_to_dst's keys")
        dst_ids = integers(list(src_to_dst.values()), "src_to_dst's values")
        catalog = self._node.catalog
        events = _stream_events(
            *(catalog.handle_of(cache) for cache in caches if cache.cache_id != UNREGISTERED)
        )

        async def swap() -> None:
            async with catalog.borrowed(src_cache) as src, catalog.borrowed(dst_cache) as dst:
                move = Move(Tensors.of(src), Tensors.of(dst)).blocks(src_ids, dst_ids)
                await move.run(self._node.lowlevel, events=events)

        self._node.run(swap())

    remap_registered_memory = unsupported("remap_registered_memory", "register the repaired memory again")

    def _handle(self, cache: Cache, what: str, *, paged: bool) -> Handle:
        return self._node.catalog.handle_of(_of_kind(cache, what, paged=paged))

    def _register(
        self,
        desc: CacheDesc,
        addrs: Sequence[int],
        rows: dict[Name, int],
        paged: bool,
        accessible: bool | None,
    ) -> Cache:
        addresses = addresses_for(desc, addrs)
        if typed(accessible, "remote_accessible", bool, type(None)) is None:
            accessible = desc.placement is Placement.DEVICE
        # With remote access off, the original's owner serves pulls itself, from any of its caches.
        access = "rw" if accessible else "private" if self._node.options.remote_access else "r"
        return self._node.run(self._node.catalog.add(desc, addresses, rows, paged=paged, access=access))

    def _allocate(self, desc: CacheDesc, rows: dict[Name, int], paged: bool) -> Cache:
        check_layout(desc)
        pools, catalog = self._node.options.pools, self._node.catalog
        option = "mem_pool_cfg" if desc.placement is Placement.DEVICE else "host_mem_pool_cfg"
        require(desc.placement in pools, f"allocating with {desc.placement} needs LLMConfig.{option}")
        memory = pools[desc.placement].allocate(desc)
        try:
            return self._node.run(
                catalog.add(desc, memory.addresses, rows, paged=paged, access="rw", allocation=memory)
            )
        except KVFlowError:
            memory.pool.free(memory)
            raise

    def _push(self, key: Key, src: Tensors, theirs: range | None, per_layer: int, plan: Planner) -> None:
        layers = -(-len(src.numbers) // per_layer)
        theirs = theirs or range(len(src.cache.layers))
        self._node.run(self._node.remotes.push(key, theirs, plan, layers, _stream_events(src.cache)))


def _of_kind(cache: Cache, what: str, *, paged: bool) -> Cache:
    kind = "a blocks cache" if paged else "a contiguous cache"
    require(typed(cache, what, Cache).is_blocks_cache == paged, f"{what} must be {kind}")
    return cache


def _pullable(key: Key, what: str, *kinds: type) -> Key:
    typed(key, what, *kinds)
    if isinstance(key, CacheKey):
        require(key._ids == 1, f"exactly one of req_id and prefix_id must differ from 2**64 - 1 in {key}")
    return key


def _rows(desc: CacheDesc, keys: Sequence[CacheKey]) -> dict[Name, int]:
    keys = each_typed(keys, "cache_keys", CacheKey)
    rows = typed(desc, "cache_desc", CacheDesc).batch_size
    require(len(keys) <= rows, f"there are {len(keys)} cache_keys for {rows} rows")
    return {key._name: row for row, key in enumerate(keys) if key._ids}


def _blocks_rows(key: BlocksCacheKey | None) -> dict[Name, int]:
    return {} if key is None else {typed(key, "blocks_cache_key", BlocksCacheKey)._name: 0}


def _tensors(src: range | None, dst: range | None, per_layer: int) -> tuple[range | None, range | None]:
    return tensors_in(src, "src_layer_range", per_layer), tensors_in(dst, "dst_layer_range", per_layer)


def _stream_events(*caches: Handle) -> StreamEvents:
    """Marks the current streams, so it is called on the caller's thread."""
    return record_events(sorted(set(map(device_of, caches))), None)

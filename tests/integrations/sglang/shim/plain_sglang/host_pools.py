"""HiCache's copies between a KV pool and its host pool."""


def register():
    from sglang.srt.mem_cache.pool_host import base, common, mamba, mha, mla

    for copy in transfer_kv_all_layer_direct_lf_pf, transfer_kv_per_layer_direct_pf_lf:
        for module in mamba, mha, mla:
            setattr(module, copy.__name__, copy)
    common.ALLOC_MEMORY_FUNCS["cpu"] = _unpinned
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # Or even a tiny pool needs 10 GB free.


def transfer_kv_all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """From the layers of K and then of V, each (token, ...), to K and V, each (page, layer, token, ...)."""
    pages, offsets = dst_indices // page_size, dst_indices % page_size
    layers = iter(src_ptrs)
    for host in dst_ptrs:
        for number in range(host.shape[1]):
            host[pages, number, offsets] = next(layers)[src_indices]


def transfer_kv_per_layer_direct_pf_lf(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    pages, offsets = src_indices // page_size, src_indices % page_size
    for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
        layer[dst_indices] = host[pages, layer_id, offsets]


def _unpinned(dims, dtype, device, pin_memory, allocator, **_):
    return allocator.allocate(dims, dtype=dtype, device=device)

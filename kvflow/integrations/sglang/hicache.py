"""HiCache's storage interface, over `Storage`."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.mem_cache import hicache_storage as base
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from ...errors import InvalidArgumentError
from ..common.store import opened
from . import server
from .hits import ends_of
from .hooks import check_version, hook_now
from .options import StorageOptions
from .storage import HostPool, Storage

__all__ = ["KVFlowStorage"]

STORE_NAMESPACE = "sglang"  # Layouts, with their tags, keep models apart.
_KV = "kv"
_HEADS_LAST = "layer_first", "page_first", "page_first_direct"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_in_use: "weakref.WeakSet[Storage]" = weakref.WeakSet()


class KVFlowStorage(base.HiCacheStorage):
    """SGLang makes one for each scheduler. docs/sglang.md has the options.

    Raises:
        InvalidArgumentError: at start-up, for a wrong option, or a setting or pool that it cannot serve.
    """

    rank_keyed_mha_drafts = True  # So every rank saves its heads of a draft, beside an MLA model too.

    def __init__(self, storage_config: Any, _: object = None) -> None:
        check_version()
        options, self._rank = StorageOptions.parse(storage_config.extra_config), server.rank()
        if context.get_model().load_format == "dummy" and not options.model_id:
            raise InvalidArgumentError('dummy weights cannot be told apart; name them with "model_id"')
        storage_config.extra_config["interface_v1"] = 1  # Or SGLang would copy each page once more.
        self._replicated, identity = storage_config.is_rank_replicated, str(server.identity(options))
        self._stack, self._stage, self._has_kv = contextlib.ExitStack(), "", False
        engine, store = self._stack.enter_context(
            opened(options, STORE_NAMESPACE, self._rank.number, quiet=self._rank.number > 0)
        )
        assert store
        self._storage = Storage(engine, store, options, self._rank, identity, server.observer())
        _in_use.add(self._storage)
        hook_now(f"{_UPDATER}._observe_weight_load", _before_new_weights)

    def close(self) -> None:
        self._stack.close()

    def clear(self) -> None:
        raise InvalidArgumentError('kvflow\'s store cannot be cleared; to start afresh, set a new "model_id"')

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        first = getattr(mem_pool_host, "start_layer", 0)
        self._stage = f"stage {self._rank.stage} of {self._rank.stages}, from layer {first}"
        # DeepSeek V4's main pool only hands out indices.
        self._has_kv = getattr(mem_pool_host, "kv_buffer", None) is not None
        if self._has_kv:
            self._storage.register(self._described(_KV, mem_pool_host), self._stage)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: object) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        if (name := str(host_pool_name)) != _KV:
            self._storage.register(self._described(name, host_pool), self._stage)

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return self._counted(keys, self._match(keys))

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: object = None) -> list[bool]:
        return self._storage.load(_KV, keys, host_indices) if self._has_kv else [True] * len(keys)

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: object = None) -> list[bool]:
        return self._storage.save(_KV, keys, host_indices) if self._has_kv else [True] * len(keys)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: object = None
    ) -> Any:
        found = keys[: self._match(keys)]
        hits, ends = {base.PoolName.KV: len(found)}, set(range(1, len(found) + 1))
        for transfer in pool_transfers or ():
            own = ends_of(transfer, self._storage.exist(str(transfer.name), found))
            hits[transfer.name] = max(own, default=0)
            ends.intersection_update(own)
        return base.PoolTransferResult(self._counted(keys, max(ends, default=0)), hits, sorted(ends))

    def batch_get_v2(self, transfers: list[Any], extra_info: object = None) -> dict[Any, list[bool]]:
        return {t.name: self._storage.load(str(t.name), t.keys, t.host_indices) for t in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: object = None) -> dict[Any, list[bool]]:
        return {t.name: self._storage.save(str(t.name), t.keys, t.host_indices) for t in transfers}

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def _by_value(self, *_: object, **__: object) -> None:
        raise NotImplementedError("kvflow moves pages in place, with the calls that end in _v1 and _v2")

    get = set = batch_get = batch_set = _by_value

    def _match(self, keys: list[str]) -> int:
        return self._storage.match(_KV, keys) if self._has_kv else len(keys)

    def _counted(self, keys: list[str], hits: int) -> int:
        page_size = self.mem_pool_host.page_size
        self._storage.count_lookup(len(keys) * page_size, hits * page_size)
        return hits

    def _described(self, name: str, pool: Any) -> HostPool:
        page_size = getattr(pool, "storage_page_span", None) or pool.page_size

        def pieces(page: int) -> list[tuple[int, int]]:
            slots = torch.arange(page * page_size, (page + 1) * page_size)
            return list(zip(*pool.get_page_buffer_meta(slots), strict=True))

        # Pages keep the order that they have on the device, where it may be head-major or tiled.
        tiled = getattr(getattr(pool, "device_pool", None), "use_fia_nz", False)
        order = "NZ" if tiled else getattr(pool, "storage_format_tag", None)
        form = " ".join(filter(None, (type(pool).__name__, pool.layout, order)))
        described = HostPool(name, pool.size // page_size, page_size, pieces, self._rank.tp_size, form)
        if type(pool) is MHATokenToKVPoolHost and pool.layout in _HEADS_LAST and not order:
            row_nbytes = pool.head_num * pool.head_dim * pool.dtype.itemsize
            return described._replace(heads=server.heads(pool.head_num), row_nbytes=row_nbytes)
        own = name == "mamba" or isinstance(pool, MHATokenToKVPoolHost)
        return described._replace(heads=1) if self._replicated and not own else described


def _before_new_weights(original: Callable[..., Any], *arguments: Any) -> Any:
    """The store's keys name the old weights."""
    for storage in _in_use:
        storage.disable()
    return original(*arguments)

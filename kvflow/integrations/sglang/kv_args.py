"""Reads SGLang's `KVArgs`: flat lists of addresses, which its pools' own objects explain."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .caches import NONE, Indices, Memory, State
from .pools import Buffer, Pool
from .ranks import Rank

# Their pages are known to be (token, head, dim). Subclasses may keep scales or tiles in a page.
_TOKEN_MAJOR = {"MHATokenToKVPool", "NPUMHATokenToKVPool"}


class Model(NamedTuple):
    """What `KVArgs` leave out. `pool`, `draft` and `windows` are SGLang's views of KV pools."""

    pool: Any
    draft: Any
    windows: dict[int, Any]  # By the number of their state entry.
    layers: Sequence[int]  # Of all stages: those in the main pool,
    window_layers: Sequence[int]  # and those in the window's.
    heads: Callable[[int], int]  # From those of one rank, to those of all.
    is_latent: Callable[[Any], bool]  # Whether every rank has the same bytes in that pool, as with MLA.


class _Entries(NamedTuple):
    """One of SGLang's lists of buffers. `ids` has the layer of each, if SGLang gives it."""

    addresses: Sequence[int]
    nbytes: Sequence[int]
    item_nbytes: Sequence[int]
    ids: Sequence[int] = ()

    def part(self, part: slice) -> "_Entries":
        return _Entries(*(each[part] for each in self))


def memory_of(args: Any, model: Model, rank: Rank, *, sends: bool) -> Memory:
    return _Reader(args, model, rank).memory(sends)


class _Reader:
    def __init__(self, args: Any, model: Model, rank: Rank) -> None:
        self._args, self._model, self._rank = args, model, rank
        self._pool = getattr(model.pool, "full_kv_pool", model.pool)
        self._draft_layers = [f"draft {n}" for n in range(model.draft.layer_num if model.draft else 0)]

    def memory(self, sends: bool) -> Memory:
        args, model = self._args, self._model
        entries = _Entries(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens, args.kv_layer_ids)
        split = len(entries.addresses) - args.num_draft_entries
        paged = [
            self._paged("kv", entries.part(slice(split)), self._pool, self._own(model.layers, self._pool)),
            self._paged("draft", entries.part(slice(split, None)), model.draft, self._draft_layers),
        ]
        # Only the last stage samples, and has the hidden state that a draft starts from.
        samples = not sends or self._rank.stage == self._rank.stages - 1
        rows = _Entries(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens)
        aux = Pool("aux", _by_layer(rows, [0] * len(rows.addresses)), heads=1)
        return Memory(_used(*paged), _used(aux) if samples else [], list(self._states()))

    def _states(self) -> Iterator[State]:
        args, model = self._args, self._model
        seen = collections.Counter[str]()
        for number, kind in enumerate(each.value for each in args.state_types):
            name = f"{kind} {seen[kind]}"
            seen[kind] += 1
            lists = args.state_data_ptrs, args.state_data_lens, args.state_item_lens, args.state_layer_ids
            entries = _Entries(*(each[number] for each in lists))
            if kind == "mamba":
                yield State(name, self._recurrent(name, entries, number))
            elif view := model.windows.get(number):
                pool = self._paged(name, entries, view, self._own(model.window_layers, view))
                yield State(name, _used(pool), window=True)
            elif kind == "dsa_tail":
                slots = self._pool.index_kpool + getattr(self._pool, "tail_extra_slots", 0)
                entries = entries._replace(item_nbytes=[each // slots for each in entries.item_nbytes])
                yield State(name, _used(self._other(name, entries, self._indexed(entries, 2))), _tail_rows)
            else:
                layers = self._indexed(entries, 1) if kind == "dsa" else []
                yield State(name, _used(self._other(name, entries, layers)), window=kind.endswith("swa"))

    def _paged(self, name: str, entries: _Entries, view: Any, layers: Sequence[int | str]) -> Pool:
        """Such a pool lists a buffer for each of `layers`, and then does so again: K, and then V."""
        view = getattr(view, "full_kv_pool", view)
        kind, layout = type(view).__name__, getattr(view, "kv_cache_layout", "nhd")
        repeats, rest = divmod(len(entries.addresses), len(layers) or math.inf)
        keys = self._keys(entries, [] if rest else [*layers] * int(repeats))
        if kind in _TOKEN_MAJOR and layout == "nhd":
            buffers = _by_layer(entries, keys, rows=self._args.page_size)
            return Pool(name, buffers, self._model.heads(view.head_num))
        form = f"{kind} {layout}{' NZ' * getattr(view, 'use_fia_nz', False)}"
        return Pool(name, _by_layer(entries, keys), self._opaque_heads(view), form)

    def _other(self, name: str, entries: _Entries, layers: Sequence[int | str]) -> Pool:
        return Pool(name, _by_layer(entries, self._keys(entries, layers)), self._opaque_heads(self._pool))

    def _recurrent(self, name: str, entries: _Entries, number: int) -> list[Pool]:
        """Mamba's states are split along one axis. A convolution's has parts, each split by itself."""
        args, size, keys = self._args, self._rank.tp_size, self._keys(entries, [])
        dims, groups = args.state_dim_per_tensor[number], args.state_conv_shard_groups[number]
        described = list(zip(dims, groups, strict=False))
        # Some models do not say what those parts are.
        if not any(groups) or any(parts and sum(parts) != dim * size for dim, parts in described):
            return _used(Pool(name, _by_layer(entries, keys), heads=size))
        split, whole, heads = collections.defaultdict(list), collections.defaultdict(list), 0
        outer = args.state_slice_outer_counts[number]
        for at, (dim, parts) in enumerate(described):
            buffer = _buffer(entries, at, outer[at] if outer else 1)
            if not dim:  # Every rank has the same.
                whole[keys[at]].append(buffer)
                continue
            address = buffer.address
            for part in parts or [dim * size]:
                nbytes = buffer.row_nbytes // dim * part // size
                split[keys[at]].append(buffer._replace(address=address, row_nbytes=nbytes))
                address, heads = address + nbytes, math.gcd(heads, part)
        return _used(Pool(name, split, heads), Pool(f"{name}, replicated", whole, heads=1))

    def _own(self, layers: Sequence[int], view: Any) -> list[int | str]:
        """This stage's, if the pool is known to list them one by one."""
        if self._args.mla_compression_ratios:  # DeepSeek V4 lists its buffers by their ratio.
            return []
        later = (layer for layer in layers if layer >= self._model.pool.start_layer)
        return list(itertools.islice(later, view.layer_num))

    def _indexed(self, entries: _Entries, repeats: int) -> list[int | str]:
        """An indexer lists the model's layers, and then its draft's."""
        own = self._own(self._model.layers, self._pool) * repeats
        return own if len(own) == len(entries.addresses) else [*own, *self._draft_layers * repeats]

    def _keys(self, entries: _Entries, layers: Sequence[int | str]) -> Sequence[int | str]:
        """Buffers whose layers are unknown pair by position, and so only between equal pipelines."""
        for known in (entries.ids, layers):
            if len(known) == len(entries.addresses):
                return known
        stage = f"stage {self._rank.stage} of {self._rank.stages}"
        return [f"{stage}, buffer {number}" for number in range(len(entries.addresses))]

    def _opaque_heads(self, view: Any) -> int:
        return 1 if self._model.is_latent(view) else self._rank.tp_size


def _buffer(entries: _Entries, at: int, rows: int) -> Buffer:
    item = entries.item_nbytes[at]
    return Buffer.dense(entries.addresses[at], entries.nbytes[at] // item, item, rows)


def _by_layer(entries: _Entries, keys: Sequence[int | str], rows: int = 1) -> dict[int | str, list[Buffer]]:
    layers: dict[int | str, list[Buffer]] = {}
    for at, key in enumerate(keys):
        if entries.nbytes[at]:  # A layer that shares another's has an empty one.
            layers.setdefault(key, []).append(_buffer(entries, at, rows))
    return layers


def _used(*pools: Pool) -> list[Pool]:
    return [pool for pool in pools if pool.layers]


def _tail_rows(payload: Sequence[int] | None) -> Indices:
    """The live slots of a request's ring, which SGLang gives as two runs."""
    if payload is None or not len(payload):
        return NONE
    row, start, count, second_start, second_count, slots = payload
    runs = np.arange(start, start + count), np.arange(second_start, second_start + second_count)
    rows: Indices = row * slots + np.concatenate(runs)
    return rows

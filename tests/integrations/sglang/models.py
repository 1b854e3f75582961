"""One rank's memory, as SGLang describes it to a back end, for models whose every element tells its place."""

import zlib
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from support.memory import new_memory

from kvflow import Shard
from kvflow.integrations.sglang.kv_args import Model

PAGE_SIZE, ITEMS, LAYERS, TAIL_SLOTS = 4, 32, 6, 8
CONV_PARTS = [4, 4, 8]  # Queries, keys and values.


class Shape(NamedTuple):
    """`heads` is None for MLA. Odd layers have `odd` in the place of full attention: "swa" or "mamba"."""

    heads: int | None = 4
    draft_heads: int = 0
    odd: str | None = None
    indexer: bool = False
    conv_parts_known: bool = True
    tiled: bool = False


class MHATokenToKVPool(SimpleNamespace):
    pass


class MLATokenToKVPool(SimpleNamespace):
    index_kpool = TAIL_SLOTS


class Buffer:
    """An item has `rows` of this rank's `units`, such as heads."""

    def __init__(self, name, layer, rows, units, memory):
        self.name, self.layer, self.rows, self.units = name, layer, rows, np.array(units)
        self.memory = new_memory((ITEMS, rows, len(units), 2), "int64", memory)
        self.memory.array[...] = 0
        self.memory.upload()

    def expected(self, seed, positions):
        base = zlib.crc32(f"{seed} {self.name} {self.layer}".encode()) << 30
        position, row = np.array(positions, "int64")[:, None, None], np.arange(self.rows)[:, None]
        return (base + (position << 20) + (row << 10) + self.units)[..., None].repeat(2, -1)


class Pools:
    def __init__(self, shape, rank, memory):
        self._shape, self._rank, self._memory = shape, rank, memory
        own = range(LAYERS * rank.stage // rank.stages, LAYERS * (rank.stage + 1) // rank.stages)
        full = [layer for layer in range(LAYERS) if not (shape.odd and layer % 2)]
        others = [layer for layer in range(LAYERS) if layer not in full]
        own_full, own_others = ([layer for layer in own if layer in kind] for kind in (full, others))
        drafts = shape.draft_heads and rank.stage == rank.stages - 1

        self.kv, pool = self._attention("kv", own_full, shape.heads)
        self.draft, draft = self._attention("draft", [0], shape.draft_heads) if drafts else ([], None)
        self.aux = [Buffer(f"aux {number}", 0, 1, [0], "ordinary") for number in range(3)]
        self.states, windows, pool.start_layer = {}, {}, own.start
        if shape.odd == "swa":
            self.states["swa"], windows[0] = self._attention("swa", own_others, shape.heads)
            pool = SimpleNamespace(full_kv_pool=pool, start_layer=own.start)
        if shape.odd == "mamba":
            self.states["mamba"] = self._recurrent(own_others)
        if shape.indexer:
            layers = [*own_full, *["draft"] * bool(drafts)]
            self.states["dsa"] = [Buffer("index", layer, 1, [0], memory) for layer in layers]
            self.states["dsa_tail"] = [
                Buffer(name, layer, 1, [0], memory)
                for some in (own_full, layers[len(own_full) :])
                for name in ("tail keys", "tail scores")
                for layer in some
            ]
        totals = {len(self._held(heads)): heads for heads in (shape.draft_heads, shape.heads) if heads}
        self.model = Model(
            pool, draft, windows, full, others, totals.get, lambda view: isinstance(view, MLATokenToKVPool)
        )

    def args(self):
        """Its `KVArgs`."""
        args = SimpleNamespace(page_size=PAGE_SIZE, num_draft_entries=len(self.draft))
        args.mla_compression_ratios = None
        args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = _listed(self.kv + self.draft)
        args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens = _listed(self.aux)
        mamba = self.states.get("mamba", [])
        args.kv_layer_ids = [each.layer for each in self.kv] + [LAYERS] * len(self.draft) if mamba else []
        args.state_types = [SimpleNamespace(value=kind) for kind in self.states]
        lists = [
            _listed(buffers, TAIL_SLOTS if "tail" in kind else 1) for kind, buffers in self.states.items()
        ]
        args.state_data_ptrs, args.state_data_lens, args.state_item_lens = (
            [each[at] for each in lists] for at in range(3)
        )
        args.state_layer_ids = [[each.layer for each in mamba], [], []]
        args.state_dim_per_tensor = [[0 if each.name == "shared" else len(each.units) for each in mamba]]
        args.state_slice_outer_counts = [[each.rows for each in mamba]]
        parts = CONV_PARTS if self._shape.conv_parts_known else None
        args.state_conv_shard_groups = [[parts if each.name == "conv" else None for each in mamba]]
        return args

    def _held(self, heads):
        return list(Shard(self._rank.tp, self._rank.tp_size, heads).held)

    def _attention(self, name, layers, heads):
        if heads is None:
            buffers = [Buffer(name, layer, PAGE_SIZE, [0], self._memory) for layer in layers]
            return buffers, MLATokenToKVPool(layer_num=len(layers))
        held, layout = self._held(heads), "vectorized_5d" if self._shape.tiled else "nhd"
        buffers = [
            Buffer(f"{name} {part}", layer, PAGE_SIZE, held, self._memory)
            for part in "KV"
            for layer in layers
        ]
        return buffers, MHATokenToKVPool(layer_num=len(layers), head_num=len(held), kv_cache_layout=layout)

    def _recurrent(self, layers):
        conv = [100 * number + unit for number, part in enumerate(CONV_PARTS) for unit in self._held(part)]
        kinds = [("conv", 3, conv), ("temporal", 1, self._held(8)), ("shared", 1, [0])]
        return [
            Buffer(name, layer, rows, units, self._memory) for name, rows, units in kinds for layer in layers
        ]


def _listed(buffers, items_in_one=1):
    return (
        [each.memory.address() for each in buffers],
        [each.memory.array.nbytes for each in buffers],
        [each.memory.array[0].nbytes * items_in_one for each in buffers],
    )

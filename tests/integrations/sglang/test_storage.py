"""HiCache's host pools in a real store."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from support.ports import holding_a_port

import kvflow
from kvflow.integrations.common.stats import Stats
from kvflow.integrations.common.store import opened
from kvflow.integrations.sglang.hits import ends_of
from kvflow.integrations.sglang.options import StorageOptions
from kvflow.integrations.sglang.ranks import Rank
from kvflow.integrations.sglang.storage import HostPool, Storage

from ..vllm.rig import Rig as VllmRig

PAGES, PAGE_SIZE, LAYERS, HEADS = 8, 4, 3, 4
KEYS = ["a", "b", "c"]
WHOLE = np.random.default_rng(0).random((2, len(KEYS), LAYERS, PAGE_SIZE, HEADS, 2))


def slots(*pages):
    return (np.array(pages)[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()


class Scheduler:
    """Its pool is (K and V, page, layer, token, head, dim), or with `layer_first` has the layers outside."""

    def __init__(self, stack, rank, identity="m", layer_first=False, name="kv", **options):
        options = StorageOptions(**options)
        engine, store = stack.enter_context(opened(options, "sglang", 0))
        self.stats, self.held = Stats(), kvflow.Shard(rank.tp, rank.tp_size, HEADS).held
        self.storage = Storage(engine, store, options, rank, identity, self.stats.merge)
        inner = PAGE_SIZE, len(self.held), 2
        self.pool = np.zeros((2, LAYERS, PAGES, *inner)).swapaxes(1, 2)
        self.pool = self.pool if layer_first else self.pool.copy()

        def pieces(page):
            found = self.pool[:, page]
            return [
                (each.ctypes.data, each.nbytes) for each in ([*found[0], *found[1]] if layer_first else found)
            ]

        pool = HostPool(name, PAGES, PAGE_SIZE, pieces, HEADS, f"{layer_first=}", len(self.held) * 16)
        self.storage.register(pool, "all layers")

    def save(self, name="kv"):
        self.pool[:, [5, 1, 2]] = WHOLE[..., self.held, :]
        return self.storage.save(name, KEYS, slots(5, 1, 2))


@pytest.fixture
def scheduler(monkeypatch):
    monkeypatch.delenv("KVFLOW_SECRET", raising=False)
    with contextlib.ExitStack() as stack:
        shared = {"registry": VllmRig(stack).registry(), "workers": 1}
        Scheduler(stack, Rank(), store_capacity="8MiB", **shared)

        def make(rank=None, **settings):
            return Scheduler(stack, rank or Rank(), **shared | settings)

        yield make


@pytest.mark.parametrize("layer_first", [False, True])
@pytest.mark.parametrize(("saving", "loading"), [(2, 1), (1, 2)])
def test_another_server_loads_the_pages_whatever_its_parallel_size(scheduler, saving, loading, layer_first):
    for tp in range(saving):
        assert scheduler(Rank(tp, saving), layer_first=layer_first).save() == [True] * 3
    for tp in range(loading):
        reader = scheduler(Rank(tp, loading), layer_first=layer_first)
        assert reader.storage.match("kv", [*KEYS[:2], "x", KEYS[2]]) == 2
        assert reader.storage.exist("kv", ["x", "c"]) == [False, True]
        assert reader.storage.load("kv", KEYS, slots(7, 0, 3)) == [True] * 3
        assert np.array_equal(reader.pool[:, [7, 0, 3]], WHOLE[..., reader.held, :])
        assert not reader.pool[:, [1, 2, 4, 5, 6]].any()
        assert reader.stats.transfers["store_load"].nbytes == WHOLE.nbytes // loading


def test_pages_that_the_store_had_count_as_no_bytes(scheduler):
    saver = scheduler()
    assert saver.save() == saver.save() == [True] * 3
    assert saver.stats.transfers["store_save"].nbytes == WHOLE.nbytes


def test_another_model_layout_or_pool_has_no_hit_and_nor_has_half_of_the_heads(scheduler):
    assert all(scheduler().save()) and all(scheduler(Rank(0, 2), identity="half").save())
    for settings in {"identity": "other"}, {"identity": "half"}, {"layer_first": True}, {"name": "draft"}:
        storage, name = scheduler(**settings).storage, settings.get("name", "kv")
        assert storage.match(name, KEYS) == 0 and not any(storage.load(name, KEYS, slots(0, 1, 2)))


def test_after_new_weights_nothing_is_found_or_saved(scheduler):
    changed = scheduler()
    assert all(changed.save())
    changed.storage.disable()
    assert changed.storage.match("kv", KEYS) == 0 and not any(
        changed.storage.load("kv", KEYS, slots(0, 3, 4))
    )
    assert changed.storage.save("kv", ["new"], slots(0)) == [False]
    assert scheduler().storage.exist("kv", ["a", "new"]) == [True, False]


def test_with_the_registry_down_it_starts_and_counts_its_misses_as_failures(scheduler):
    with holding_a_port() as port:
        alone = scheduler(registry=f"tcp://127.0.0.1:{port}")
        assert alone.save() == [False] * 3 and alone.storage.match("kv", KEYS) == 0
    assert alone.stats.lookup_failures == alone.stats.transfers["store_save"].failures == 1


def test_a_pool_whose_pages_are_not_evenly_spaced_is_refused():
    pool = HostPool("odd", 4, 1, lambda page: [(4096 + 64 * page * page, 64)], 1, "")
    with pytest.raises(kvflow.InvalidArgumentError, match="odd are not evenly spaced"):
        pool.described("")


@pytest.mark.parametrize(
    ("policy", "keys", "ends"),
    [
        ("all_pages", None, [1, 2]),
        ("trailing_pages", None, [1, 2, 4, 5, 6]),
        ("trailing_pages", "ab", [1, 2, 5, 6]),
        ("block_groups", None, [2, 4, 6]),
    ],
)
def test_where_a_prefix_may_end(policy, keys, ends):
    transfer = SimpleNamespace(hit_policy=SimpleNamespace(value=policy), keys=keys, block_pages=2)
    assert ends_of(transfer, [True, True, False, True, True, True, False, False]) == ends

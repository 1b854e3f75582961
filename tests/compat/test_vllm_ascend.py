"""vllm-ascend's own back ends, from its wheel, save and load by layers on ours. The rest of it is mocked."""

import importlib
import importlib.abc
import json
import os
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import wheels

from .hosts import pattern
from .originals import on_kvflow

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

STORE = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store"
REAL = re.compile(rf"{STORE}\.(backend\.\w+|buffer)|.*\.utils\.mooncake_transfer_engine")
KEYS, LAYERS, NBYTES = ["a", "b", "c"], 4, 1000


class Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, root):
        self.root = root

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("vllm", "vllm_ascend") and not REAL.fullmatch(name):
            spec = ModuleSpec(name, self, is_package=True)
            spec.submodule_search_locations.append(str(self.root.joinpath(*name.split("."))))
            return spec

    def exec_module(self, module):
        module.__getattr__ = lambda name: (lambda: "127.0.0.1") if name == "get_ip" else mock.MagicMock()


def backend_module(root, name):
    sys.meta_path.insert(0, Mocks(root))
    sys.modules.update(regex=re, torch=mock.MagicMock())
    module = importlib.import_module(f"{STORE}.backend.{name}_backend")
    del sys.modules["torch"]  # Only vllm-ascend is to see it.
    return module


def pools():
    """A source and a target, and for each the address of every layer's blocks."""
    memory = np.stack([pattern(1, LAYERS * 3 * NBYTES), np.zeros(LAYERS * 3 * NBYTES, np.uint8)])
    return memory, *(memory.ctypes.data + NBYTES * np.arange(2 * LAYERS * 3).reshape(2, LAYERS, 3))


def through_mooncake(root, master):
    config = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": master,
        "global_segment_size": "4MB",
    }
    config |= {"preferred_segment": True, "enable_ssd_offload": True, "ssd_offload_path": os.getcwd()}
    Path("config.json").write_text(json.dumps(config))
    os.environ.update(MOONCAKE_CONFIG_PATH="config.json", MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES="64MB")
    module = backend_module(root, "mooncake")
    module.get_global_rank = lambda _: 0
    worker, scheduler = module.MooncakeBackend(None), module.MooncakeBackend(None, contribute_memory=False)
    worker.validate_layerwise_support()
    memory, source, target = pools()

    def copy(call, blocks):
        for layer in range(LAYERS):
            ranges = blocks[layer, :, None].tolist(), [[NBYTES]] * 3, [[layer * NBYTES]] * 3
            assert call(KEYS, *ranges) == [NBYTES] * 3

    assert worker.batch_put_start(KEYS, [LAYERS * NBYTES] * 3) == [0] * 3
    copy(worker.batch_copy_put, source)
    assert not any(scheduler.batch_is_readable(KEYS))
    assert worker.batch_commit(KEYS) == [0] * 3 and all(scheduler.batch_is_readable(KEYS))
    assert worker.batch_get_start(KEYS) == [0] * 3
    copy(worker.batch_copy_get, target)
    assert worker.batch_get_end(KEYS) == 0
    return memory


def through_memcache(root, master):
    Path("local.conf").write_text(
        f"ock.mmc.meta_service_url = {master}\nock.mmc.local_service.dram.size = 4MB"
    )
    os.environ["MMC_LOCAL_CONFIG_PATH"] = "local.conf"
    module = backend_module(root, "memcache")
    worker, scheduler = module.MemcacheBackend(None, 0), module.MemcacheBackend(None, 0, init_bm=False)
    memory, source, target = pools()

    def copy(addresses, blocks, *how):
        for layer in range(LAYERS):
            at = np.array(addresses, np.int64) + layer * NBYTES
            assert worker.store.batch_copy(at, blocks[layer], np.full(3, NBYTES), *how) == 0

    copy(worker.batch_alloc(KEYS, [LAYERS * NBYTES] * 3, 300_000, ["request"] * 3), source, 0)
    assert not any(scheduler.batch_is_readable(KEYS))
    assert worker.batch_write_finish(KEYS, [0] * 3) == [0] * 3 and all(scheduler.batch_is_readable(KEYS))
    addresses = [info.gva_list()[0] for info in scheduler.batch_get_key_info(KEYS)]
    assert scheduler.batch_add_lease(KEYS, 300_000) == [0] * 3
    copy(addresses, target, 1, 1)
    assert scheduler.batch_remove_lease(KEYS) == 0
    return memory


@pytest.mark.parametrize("run", [through_mooncake, through_memcache])
def test_its_back_end_saves_and_loads_by_layers(master, run):
    source, target = on_kvflow(run, wheels.vllm_ascend().parent, master)
    assert source.any() and np.array_equal(source, target)

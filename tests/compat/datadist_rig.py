"""One LLM-DataDist cluster and its memory, the same in the test's process and in a child."""

import ctypes
import functools
import json
import os

import numpy as np
from support.memory import new_memory

from kvflow.compat import llm_datadist as ld

TENSORS, ROWS, ROW_NBYTES = 4, 4, 96
POOL_NBYTES = TENSORS * ROWS * ROW_NBYTES
SUCCESS = ld.LLMStatusCode.LLM_SUCCESS


def contents(seed, shape=(TENSORS, ROWS, ROW_NBYTES)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def described(shape=(TENSORS, ROWS, ROW_NBYTES), placement=ld.Placement.DEVICE):
    return ld.CacheDesc(shape[0], [shape[1], shape[2] // 2], ld.DataType.DT_BF16, placement)


def cluster_info(cluster_id, address=None):
    info = ld.LLMClusterInfo()
    info.remote_cluster_id = cluster_id
    if address:
        host, port = address.split(":")
        info.append_remote_ip_info(host, int(port))
    return info


def status_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except ld.LLMException as error:
        return error.status_code
    return SUCCESS


class Cluster:
    """Stands in a `Side` as its engine, so that the side closes it."""

    def __init__(self, cluster_id, memory, **settings):
        config = ld.LLMConfig()
        config.enable_cache_manager = True
        config.listen_ip_info = "127.0.0.1:0"
        config.sync_kv_timeout = 20_000
        config.mem_pool_cfg = config.host_mem_pool_cfg = json.dumps({"memory_size": POOL_NBYTES})
        for name, value in settings.items():
            setattr(config, name, value)
        self._kind = memory
        self.datadist = ld.LLMDataDist(ld.LLMRole.MIX, cluster_id)
        self.datadist.init(config.generate_options())
        self.manager = self.datadist.cache_manager
        self.caches, self._memories = {}, {}

    @property
    def address(self):
        return self.datadist._cluster.lowlevel.engine.address

    def register(self, seed, key=None, *, paged=True, shape=(TENSORS, ROWS, ROW_NBYTES), **options):
        """A cache that holds `contents(seed, shape)`, and is known by that seed from now on."""
        placement = options.pop("placement", ld.Placement.DEVICE)
        memory = self._memories[seed] = new_memory(shape, np.uint8, self._kind if placement else "host")
        memory.array[:] = contents(seed, shape)
        memory.upload()
        addrs = list(map(memory.address, memory.array))
        register = self.manager.register_blocks_cache if paged else self.manager.register_cache
        self.caches[seed] = register(
            described(shape, placement), addrs, key if paged else key or (), **options
        )
        return self.caches[seed]

    def allocate(self, seed, keys):
        cache = self.caches[seed] = self.manager.allocate_cache(described(placement=ld.Placement.HOST), keys)
        for address, tensor in zip(cache.tensor_addrs, contents(seed), strict=True):
            ctypes.memmove(address, tensor.ctypes.data, tensor.nbytes)
        return cache

    def holds(self, seed):
        return self._memories[seed].download().copy()

    async def close(self):
        self.datadist.finalize()
        vars(self).clear()


def _prepare(secret):
    os.environ.pop("KVFLOW_SECRET", None)
    if secret:
        os.environ["KVFLOW_SECRET"] = secret


class Far:
    """A `Cluster` in a new process. `await far(function)` calls `function(cluster)` there."""

    @classmethod
    async def start(cls, lab, cluster_id, memory, *, secret="", **settings):
        far = cls()
        far.child = await lab.process(prepare=functools.partial(_prepare, secret))
        await far.child.run(lambda side: setattr(side, "engine", Cluster(cluster_id, memory, **settings)))
        far.address = await far(lambda cluster: cluster.address)
        far.info = cluster_info(cluster_id, far.address)
        return far

    def __call__(self, function):
        return self.child.run(lambda side: function(side.engine))

    def register(self, *args, **kwargs):
        return self(lambda cluster: cluster.register(*args, **kwargs))

    def holds(self, seed):
        return self(lambda cluster: cluster.holds(seed))

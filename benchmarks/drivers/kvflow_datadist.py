"""kvflow through its LLM-DataDist layer. A cache there has one block size, so each size is a model."""

from benchmarks.drivers.base import BaseDriver
from kvflow.cli.harness.engine import check_transport
from kvflow.cli.harness.pair import free_port
from kvflow.compat import llm_datadist as ld

INITIATOR, TARGET = 0, 1


class Driver(BaseDriver):
    async def open(self) -> int:
        port, config = free_port(), ld.LLMConfig()
        config.local_comm_res = ""
        config.listen_ip_info = f"127.0.0.1:{port}"
        config.sync_kv_timeout = 30_000
        config.transfer_backend = self.options["path"]
        cluster_id = TARGET if self.role == "target" else INITIATOR
        self.datadist = ld.LLMDataDist(ld.LLMRole.MIX, cluster_id)
        self.datadist.init(config.generate_options())
        self.manager = self.datadist.cache_manager
        self.caches = {}
        for model_id, shape in enumerate(dict.fromkeys(tensor.shape for tensor in self.pool.tensors)):
            addrs = [tensor.ctypes.data for tensor in self.pool.tensors if tensor.shape == shape]
            self.caches[ld.BlocksCacheKey(TARGET, model_id)] = self.manager.register_blocks_cache(
                ld.CacheDesc(len(addrs), shape, ld.DataType.DT_UINT8),
                addrs,
                ld.BlocksCacheKey(cluster_id, model_id),
            )
        return port

    async def connect(self, remote: int) -> None:
        if self.role == "target":
            return
        cluster = ld.LLMClusterInfo()
        cluster.remote_cluster_id = TARGET
        cluster.append_remote_ip_info("127.0.0.1", remote)
        status, _ = self.datadist.link_clusters([cluster], 30_000)
        if status != ld.LLMStatusCode.LLM_SUCCESS:
            raise RuntimeError(f"link_clusters gave {status}")
        (peer,) = self.datadist._cluster.lowlevel.engine.peers.values()
        check_transport(peer.transport, self.options["path"])

    def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        for key, cache in self.caches.items():
            if op == "pull":
                self.manager.pull_blocks(key, cache, remote, local)
            else:
                self.manager.push_blocks(key, cache, local, remote)

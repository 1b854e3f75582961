"""One cluster: its start and end, and its links."""

import atexit
import threading
from collections.abc import Mapping, Sequence
from typing import ClassVar

from .._absent import absent_members
from ._checks import INT32, UINT32, UINT64, each_typed, integer, require, typed
from ._cluster import LocalCluster
from ._collective import RegisterMemStatus
from ._config import LLMClusterInfo, LLMRole, unpacked
from ._links import Outcome
from ._manager import CacheManager
from ._options import Options, listen_address
from ._status import LLMException, raises_llm_exceptions

OLD_INTERFACE = "it belongs to the older interface; use LLMDataDist.cache_manager"

_MAX_COMM_NAME = 127


@raises_llm_exceptions
class LLMDataDist:
    """A cluster's engine. A process has one at a time, which is finalized at exit.

    Calls block, and any thread may make them. Ctrl-C cancels any but `finalize`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, or does not fit the original's C type.
        LLMException: anything else failed. Its `status_code` is LLM_PARAM_INVALID for a wrong argument.
        RuntimeError: the call came before `init` or after `finalize`.
    """

    _live: ClassVar[LocalCluster | None] = None
    _changing: ClassVar[threading.RLock] = threading.RLock()  # A signal handler may finalize too.

    def __init__(self, role: LLMRole, cluster_id: int) -> None:
        typed(role, "role", LLMRole)
        self._cluster_id = integer(cluster_id, "cluster_id", UINT64)
        self._manager: CacheManager | None = None

    @property
    def cluster_id(self) -> int:
        return self._cluster_id

    @property
    def cache_manager(self) -> CacheManager:
        if self._manager is None:
            raise RuntimeError("this LLMDataDist is not initialized; call init() first")
        return self._manager

    __getattr__ = absent_members({"kv_cache_manager": OLD_INTERFACE})

    @property
    def _cluster(self) -> LocalCluster:
        return self.cache_manager._cluster

    def init(self, options: dict[str, str]) -> None:
        """Start, and listen if the options say where. A second call does nothing."""
        with self._changing:
            if self._manager:
                return
            if self._live and self._live.runner.running:
                raise LLMException("init failed: finalize this process's other LLMDataDist first")
            LLMDataDist._live = LocalCluster(self._cluster_id, Options(options))
            self._manager = CacheManager(LLMDataDist._live)
            atexit.register(self.finalize)

    def finalize(self) -> None:
        """Abort what is in flight, end all links and let go of all memory."""
        with self._changing:
            manager, self._manager = self._manager, None
            if manager:
                atexit.unregister(self.finalize)
                manager._cluster.close()

    def link_clusters(self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000) -> Outcome:
        """Dial them all at once, for `timeout` ms. Gives the first failure, and a code for each."""
        local, targets = self._cluster, []
        for cluster_id, cluster in zip(_ids(clusters), clusters, strict=True):
            require(
                len(cluster.remote_ip_info_list) == 1,
                f"cluster {cluster_id} needs one call of append_remote_ip_info",
            )
            targets.append((cluster_id, unpacked(*cluster.remote_ip_info_list[0])))
        return local.run(local.links.link_all(targets, _seconds(timeout)))

    def unlink_clusters(
        self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000, force: bool = False
    ) -> Outcome:
        """End the links at both ends once their transfers have finished. `force` needs no live peer.

        Without it, a link that both ends asked for lasts until both have unlinked.
        """
        local, ids = self._cluster, _ids(clusters)
        return local.run(local.links.unlink_all(ids, _seconds(timeout), typed(force, "force", bool)))

    def check_link_status(self, remote_cluster_id: int) -> None:
        """Raise LLM_NOT_YET_LINK unless that cluster is linked."""
        self._cluster.links.peer(integer(remote_cluster_id, "remote_cluster_id", UINT64))

    def switch_role(self, role: LLMRole, switch_options: dict[str, str] | None = None) -> None:
        """Listen where the options say, or else stop listening. Raises LLM_EXIST_LINK if a link is open."""
        local = self._cluster
        typed(role, "role", LLMRole)
        options = typed(switch_options, "switch_options", dict, type(None)) or {}
        local.run(local.links.listen_at(listen_address(options)))

    def link(self, comm_name: str, cluster_rank_info: Mapping[int, int], rank_table: str) -> int:
        """Begin to link to the others, which call this too. Gives the id for `query_register_mem_status`."""
        local = self._cluster
        require(
            0 < len(typed(comm_name, "comm_name", str)) <= _MAX_COMM_NAME,
            f"comm_name must have 1 to {_MAX_COMM_NAME} characters",
        )
        ranks = {
            integer(cluster, "a cluster id", UINT64): integer(rank, "a rank", UINT32)
            for cluster, rank in typed(cluster_rank_info, "cluster_rank_info", dict).items()
        }
        require(
            self._cluster_id in ranks and len(set(ranks.values())) == len(ranks) > 1,
            f"cluster {self._cluster_id} and at least one other need distinct ranks, unlike {ranks}",
        )
        return local.run(local.comms.link(comm_name, ranks, typed(rank_table, "rank_table", str)))

    def query_register_mem_status(self, comm_id: int) -> RegisterMemStatus:
        """Say at once how far a `link` has come. Raises LLM_NOT_YET_LINK for an unknown id."""
        return self._cluster.run(self._cluster.comms.status(integer(comm_id, "comm_id", UINT64)))

    def unlink(self, comm_id: int) -> None:
        """End a `link`'s links once their transfers have finished, but for those that another uses."""
        self._cluster.run(self._cluster.comms.unlink(integer(comm_id, "comm_id", UINT64)))


def _ids(clusters: Sequence[LLMClusterInfo]) -> list[int]:
    clusters = each_typed(clusters, "clusters", LLMClusterInfo)
    return [integer(cluster.remote_cluster_id, "remote_cluster_id", UINT64) for cluster in clusters]


def _seconds(timeout: int) -> float:
    require(integer(timeout, "timeout", INT32) > 0, f"timeout must be above 0 ms, not {timeout}")
    return timeout / 1000

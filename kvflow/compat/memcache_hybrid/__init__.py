"""`memcache_hybrid`, on kvflow's store. The meta service is kvflow's registry."""

from ._config import LocalConfig, MetaConfig
from ._conventions import AUTO, G2H, G2L, H2G, L2G
from ._meta import MetaService
from ._store import DistributedObjectStore, KeyInfo, ReplicateConfig

__all__ = [
    "AUTO",
    "G2H",
    "G2L",
    "H2G",
    "L2G",
    "DistributedObjectStore",
    "KeyInfo",
    "LocalConfig",
    "MetaConfig",
    "MetaService",
    "ReplicateConfig",
]

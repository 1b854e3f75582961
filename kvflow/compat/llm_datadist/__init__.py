"""LLM-DataDist's cache-manager interface, on kvflow."""

from .._failures import unsupported as _unsupported
from ._caches import Cache, CacheDesc, DataType, KvCache, MemInfo, Memtype, Placement
from ._collective import RegisterMemStatus
from ._config import LLMClusterInfo, LlmConfig, LLMRole
from ._datadist import OLD_INTERFACE as _OLD_INTERFACE
from ._datadist import LLMDataDist
from ._keys import BlocksCacheKey, CacheKey, CacheKeyByIdAndIndex
from ._layerwise import CacheTask, LayerSynchronizer
from ._status import LLMException, LLMStatusCode, Status
from ._transfer_configs import TransferConfig, TransferWithCacheKeyConfig

LLMConfig = LlmConfig
KvCacheManager = _unsupported("KvCacheManager", _OLD_INTERFACE)
Tensor = _unsupported("Tensor", _OLD_INTERFACE)
TensorDesc = _unsupported("TensorDesc", _OLD_INTERFACE)

__all__ = [
    "BlocksCacheKey",
    "Cache",
    "CacheDesc",
    "CacheKey",
    "CacheKeyByIdAndIndex",
    "CacheTask",
    "DataType",
    "KvCache",
    "KvCacheManager",
    "LLMClusterInfo",
    "LLMConfig",
    "LLMDataDist",
    "LLMException",
    "LLMRole",
    "LLMStatusCode",
    "LayerSynchronizer",
    "LlmConfig",
    "MemInfo",
    "Memtype",
    "Placement",
    "RegisterMemStatus",
    "Status",
    "Tensor",
    "TensorDesc",
    "TransferConfig",
    "TransferWithCacheKeyConfig",
]

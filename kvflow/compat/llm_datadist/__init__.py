"""LLM-DataDist's cache-manager interface, on kvflow."""

from .._absent import absent_names as _absent_names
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
__getattr__ = _absent_names(__name__, {"KvCacheManager|Tensor|TensorDesc": _OLD_INTERFACE})

__all__ = [
    "BlocksCacheKey",
    "Cache",
    "CacheDesc",
    "CacheKey",
    "CacheKeyByIdAndIndex",
    "CacheTask",
    "DataType",
    "KvCache",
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
    "TransferConfig",
    "TransferWithCacheKeyConfig",
]

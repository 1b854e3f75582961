"""What `kv_connector_extra_config` may say."""

import dataclasses

from ..._util.time import seconds
from ..common.options import CommonOptions

STORE_NAMESPACE = "vllm"  # Layouts, with their tags, keep models apart.
# vllm-ascend's recipes have these, and it reads them itself, whichever connector runs.
VLLM_ASCEND_KEYS = ("prefill", "decode", "ascend_local_comm_res_path", "use_ascend_direct")


@dataclasses.dataclass(frozen=True)
class Options(CommonOptions):
    SOURCE = "kv_connector_extra_config"
    FOREIGN_KEYS = VLLM_ASCEND_KEYS
    HOST_VARIABLE = "VLLM_HOST_IP"

    ttl: float = 30
    immutable_adapters: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        seconds(self.ttl, "ttl", positive=True)

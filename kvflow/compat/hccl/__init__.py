"""Communication groups over `torch.distributed`: HCCL on an NPU, and the world's own back end elsewhere."""

from ._buffers import calc_moe_hccl_buffer_size, get_global_routed_expert_num
from ._groups import get_default_group, get_group_name, init_comm_group, init_comm_group_by_ranks

__all__ = [
    "calc_moe_hccl_buffer_size",
    "get_default_group",
    "get_global_routed_expert_num",
    "get_group_name",
    "init_comm_group",
    "init_comm_group_by_ranks",
]

"""Caches and their descriptions, as the caller sees them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self

from ._checks import INT32, INT64, UINT32, integer, integers, require, typed
from ._status import NamedInt


class Placement(NamedInt):
    HOST = 0
    DEVICE = 1


class Memtype(Enum):
    MEM_TYPE_DEVICE = 0
    MEM_TYPE_HOST = 1


class DataType(Enum):
    DT_FLOAT = 0
    DT_FLOAT16 = 1
    DT_INT8 = 2
    DT_INT32 = 3
    DT_UINT8 = 4
    DT_INT16 = 6
    DT_UINT16 = 7
    DT_UINT32 = 8
    DT_INT64 = 9
    DT_UINT64 = 10
    DT_DOUBLE = 11
    DT_BOOL = 12
    DT_STRING = 13
    DT_BF16 = 27


_ELEMENT_NBYTES = {
    **dict.fromkeys((DataType.DT_INT8, DataType.DT_UINT8, DataType.DT_BOOL), 1),
    **dict.fromkeys((DataType.DT_FLOAT16, DataType.DT_BF16, DataType.DT_INT16, DataType.DT_UINT16), 2),
    **dict.fromkeys((DataType.DT_FLOAT, DataType.DT_INT32, DataType.DT_UINT32), 4),
    **dict.fromkeys((DataType.DT_DOUBLE, DataType.DT_INT64, DataType.DT_UINT64), 8),
}


@dataclass
class MemInfo:
    mem_type: Memtype
    addr: int
    size: int

    def __post_init__(self) -> None:
        typed(self.mem_type, "mem_type", Memtype)
        typed(self.addr, "addr", int)
        typed(self.size, "size", int)


@dataclass(eq=False)
class CacheDesc:
    """`num_tensors` tensors of one shape, whose first dimension counts blocks or batch rows."""

    num_tensors: int
    shape: Sequence[int]
    data_type: DataType
    placement: Placement = Placement.DEVICE
    batch_dim_index: int = 0
    seq_len_dim_index: int = -1
    kv_tensor_format: str | None = None

    def __post_init__(self) -> None:
        self.num_tensors = integer(self.num_tensors, "num_tensors", UINT32)
        shape = typed(self.shape, "shape", list, tuple)
        self.shape = [integer(size, "each of shape", INT64) for size in shape]
        typed(self.data_type, "data_type", DataType)
        typed(self.placement, "placement", Placement)
        typed(self.kv_tensor_format, "kv_tensor_format", str, type(None))
        for what, least in ("batch_dim_index", 0), ("seq_len_dim_index", -1):
            index = integer(getattr(self, what), what, INT32)
            require(least <= index < len(self.shape), f"{what} {index} is no dimension of {self.shape}")

    @property
    def batch_dim(self) -> int:
        return self.batch_dim_index

    @property
    def batch_size(self) -> int:
        return self.shape[self.batch_dim_index]

    @property
    def size(self) -> int:
        """The bytes in one tensor."""
        require(self.data_type in _ELEMENT_NBYTES, f"{self.data_type} has no fixed size")
        require(min(self.shape) >= 0, f"shape {self.shape} has an unknown dimension")
        return math.prod(self.shape) * _ELEMENT_NBYTES[self.data_type]

    def update_dim(self, dim_index: int, dim_value: int) -> None:
        shape = list(self.shape)
        shape[dim_index] = integer(dim_value, "dim_value", INT64)
        self.shape = shape


def check_layout(desc: CacheDesc) -> None:
    typed(desc, "cache_desc", CacheDesc)
    require(desc.num_tensors and desc.size, f"a cache cannot be empty, as is {desc}")
    # The original takes the first dimension whatever it is told, and so moves the wrong bytes.
    require(
        math.prod(desc.shape[: desc.batch_dim]) == 1,
        f"blocks or rows must be the outermost dimension, not dimension {desc.batch_dim} of {desc.shape}",
    )


def addresses_for(desc: CacheDesc, addrs: Sequence[int]) -> list[int]:
    check_layout(desc)
    addrs = integers(addrs, "addrs")
    require(len(addrs) == desc.num_tensors, f"there are {len(addrs)} addrs for {desc.num_tensors} tensors")
    return addrs


def _host_addresses_for(desc: CacheDesc, addrs: Sequence[int]) -> list[int]:
    addresses = addresses_for(desc, addrs)
    require(desc.placement is Placement.HOST, "a CPU cache needs Placement.HOST")
    return addresses


UNREGISTERED = -1


@dataclass(eq=False)
class Cache:
    """From the cache manager, or from `create_cpu_cache`."""

    cache_id: int
    cache_desc: CacheDesc
    tensor_addrs: list[int] = field(repr=False)
    is_blocks_cache: bool

    @classmethod
    def create_cpu_cache(cls, cache_desc: CacheDesc, addrs: Sequence[int]) -> Self:
        """Host memory for `swap_blocks`, with no registration. The caller keeps it alive."""
        return cls(UNREGISTERED, cache_desc, _host_addresses_for(cache_desc, addrs), True)


@dataclass(eq=False)
class KvCache:
    """The older interface's cache. No call here takes one."""

    cache_id: int
    cache_desc: CacheDesc
    per_device_tensor_addrs: list[list[int]] = field(repr=False)

    @classmethod
    def create_cpu_cache(cls, cache_desc: CacheDesc, addrs: list[Any]) -> Self:
        devices = addrs if typed(addrs, "addrs", list) and isinstance(addrs[0], list) else [addrs]
        return cls(UNREGISTERED, cache_desc, [_host_addresses_for(cache_desc, each) for each in devices])

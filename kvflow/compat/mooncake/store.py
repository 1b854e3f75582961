"""`mooncake.store`, on kvflow's store. `kvflow registry` takes the master's place."""

import enum
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy

from ... import blocking
from ..._util.switches import is_on
from ..._util.text import unquoted
from ...blocking.shared_disk import SharedDisk
from ...engine.rdma import RdmaOptions
from ...errors import ClosedError, InvalidArgumentError, KVFlowError
from ...store.catalogue import OutOfTouchError
from .._disks import disk_at
from .._endpoints import dialable
from .._failures import Codes, on_error, unsupported
from .._objects import (
    Conventions,
    Keys,
    Lists,
    ObjectStore,
    Pieces,
    PutOptions,
    StoreClient,
    binary_nbytes,
    first_failure,
    not_followed,
    views_of,
)
from .._protocols import preferring_rdma, store_transports_for
from ._settings import chosen_protocol, member_address, rdma_devices_for

__all__ = ["BufferHandle", "MooncakeDistributedStore", "ObjectDataType", "ReplicateConfig", "SoftPinAction"]

_ERRORS: Codes[int] = {
    KVFlowError: -800,
    InvalidArgumentError: -600,
    ClosedError: -600,
    OutOfTouchError: -900,
}
_CONVENTIONS = Conventions(
    errors=_ERRORS,
    full=-200,
    missing=-704,
    not_loaded=-704,
    wrong_size=-600,
    leased=-706,
    takes_smaller=True,
    stores_empty=False,
)
_LEASE_SECONDS = 10
_DEFAULTS = {
    "global_segment_size": 16 << 20,
    "local_buffer_size": 16 << 20,
    "protocol": "tcp",
    "rdma_devices": "",
    "master_server_addr": "127.0.0.1:50051",
}
_OPTIONAL = ("enable_ssd_offload", "ssd_offload_path", "tenant_id", "enable_client_http_server")
_DISK_PATH, _DEFAULT_DISK_PATH = "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH", "/data/file_storage"
# Each bounds a member's disk, unless it is 0. These are their defaults.
_DISK_LIMITS = {
    "MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES": 2 << 40,
    "MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE": 0,
    "MOONCAKE_OFFLOAD_BUCKET_MAX_PHYSICAL_BYTES": 0,
}
# As Mooncake's configuration files spell them.
_SYNONYMS = {"master_server_address": "master_server_addr", "device_name": "rdma_devices"}
_OTHER_FAMILIES = re.compile(
    r"\w*(_tensor|_ranges|_session_|mount_|_task|replica_)\w*"
    r"|setup_dummy|init_all|alloc_from_mem_pool|health_check|put_from_with_metadata"
    r"|unmount_and_free_segment|get_offload_rpc_read_count"
)


class SoftPinAction(enum.IntEnum):
    PRESERVE = 0
    ENABLE = 1
    DISABLE = 2


class ObjectDataType(enum.IntEnum):
    UNKNOWN = 0
    KVCACHE = 1
    TENSOR = 2
    WEIGHT = 3
    SAMPLE = 4
    ACTIVATION = 5
    GRADIENT = 6
    OPTIMIZER_STATE = 7
    METADATA = 8
    GENERAL = 9


@dataclass(slots=True)
class ReplicateConfig:
    """It has no `group_ids`: programs look for that field to learn whether groups are supported."""

    replica_num: int = 1
    with_hard_pin: bool = False
    soft_pin_action: SoftPinAction = SoftPinAction.PRESERVE
    soft_pin_ttl_ms: int | None = None
    preferred_segment: str = ""
    preferred_segments: list[str] = field(default_factory=list)
    prefer_alloc_in_same_node: bool = False
    data_type: ObjectDataType = ObjectDataType.UNKNOWN
    dfs_replica_num: int = 0
    nof_replica_num: int = 0
    preferred_nof_segments: list[str] = field(default_factory=list)


class BufferHandle(bytearray):
    """A copy of a value, which `memoryview` takes."""

    def ptr(self) -> int:
        return int(numpy.frombuffer(self, numpy.uint8).ctypes.data)

    def size(self) -> int:
        return len(self)


class MooncakeDistributedStore(ObjectStore):
    """Calls give 0, a count or a negative code, and the cause of a failure is logged. Any thread may call.

    Leave a call's buffers alone until it returns. A get that fails may leave them partly written.
    """

    def __init__(self) -> None:
        self._client = StoreClient(_CONVENTIONS)

    def __getattr__(self, name: str) -> Any:
        if _OTHER_FAMILIES.fullmatch(name):
            return unsupported(name, "only the calls on bytes and on raw buffers are served")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @on_error("setup", _ERRORS)
    def setup(self, *args: Any, **kwargs: Any) -> int:
        """Join the store. It takes one dict, `config`, or these:

        local_hostname, metadata_server, global_segment_size, local_buffer_size, protocol, rdma_devices,
        master_server_addr, engine=None, and the optional ones after it, such as tenant_id="default".
        """
        if len(args) + len(kwargs) == 1 and kwargs.keys() <= {"config"}:
            args, kwargs = (), _arguments_in(*args, **kwargs)
        with self._client.changing:
            self._join(*args, **kwargs)
        return 0

    def get_hostname(self) -> str:
        """Where this member listens. It is empty for one that holds no values, or is not set up."""
        return self._client.address or ""

    def unregister_buffer(self, buffer_ptr: int) -> int:
        return self._client.unregister(buffer_ptr)

    def put(self, key: str, value: Any, config: ReplicateConfig | None = None) -> int:
        return self._client.put([key], views_of([value]), _options(config))[0]

    def put_parts(self, key: str, *parts: Any, config: ReplicateConfig | None = None) -> int:
        views = [memoryview(part) for part in parts]
        if not any(view.nbytes for view in views):
            return 0  # The original has nothing to do either.
        return self._client.put([key], [views], _options(config))[0]

    def put_batch(self, keys: Keys, values: Sequence[Any], config: ReplicateConfig | None = None) -> int:
        return self._put_batch(keys, values, _options(config))

    def put_from(self, key: str, buffer_ptr: int, size: int, config: ReplicateConfig | None = None) -> int:
        return self.batch_put_from([key], [buffer_ptr], [size], config)[0] if size else 0

    def batch_put_from(
        self,
        keys: Keys,
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        config: ReplicateConfig | None = None,
    ) -> list[int]:
        return self._client.put(keys, Pieces.flat(buffer_ptrs, sizes), _options(config))

    def batch_put_from_multi_buffers(
        self, keys: Keys, all_buffer_ptrs: Lists, all_sizes: Lists, config: ReplicateConfig | None = None
    ) -> list[int]:
        return self._client.put(keys, Pieces(all_buffer_ptrs, all_sizes), _options(config))

    def upsert(self, key: str, value: Any, config: ReplicateConfig | None = None) -> int:
        return self.upsert_parts(key, value, config=config)

    def upsert_parts(self, key: str, *parts: Any, config: ReplicateConfig | None = None) -> int:
        views = [memoryview(part) for part in parts]
        return self._client.put([key], [views], _options(config, replace=True))[0]

    def upsert_batch(self, keys: Keys, values: Sequence[Any], config: ReplicateConfig | None = None) -> int:
        return self._put_batch(keys, values, _options(config, replace=True))

    def upsert_from(self, key: str, buffer_ptr: int, size: int, config: ReplicateConfig | None = None) -> int:
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0]

    def batch_upsert_from(
        self,
        keys: Keys,
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        config: ReplicateConfig | None = None,
    ) -> list[int]:
        return self._client.put(keys, Pieces.flat(buffer_ptrs, sizes), _options(config, replace=True))

    def get_buffer(self, key: str) -> BufferHandle | None:
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: Keys) -> list[BufferHandle | None]:
        return [None if value is None else BufferHandle(value) for value in self._client.get(keys)]

    def get_size(self, key: str) -> int:
        return self._client.sizes([key])[0]

    def get_into(self, key: str, buffer_ptr: int, size: int) -> int:
        return self.batch_get_into([key], [buffer_ptr], [size])[0]

    def batch_get_into(self, keys: Keys, buffer_ptrs: Sequence[int], sizes: Sequence[int]) -> list[int]:
        return self._client.get_into(keys, Pieces.flat(buffer_ptrs, sizes))

    def batch_get_into_multi_buffers(
        self, keys: Keys, all_buffer_ptrs: Lists, all_sizes: Lists, prefer_alloc_in_same_node: bool = False
    ) -> list[int]:
        return self._client.get_into(keys, Pieces(all_buffer_ptrs, all_sizes))

    def is_exist(self, key: str) -> int:
        return self._client.exist([key])[0]

    def batch_is_exist(self, keys: Keys) -> list[int]:
        return self._client.exist(keys)

    def remove(self, key: str, force: bool = False) -> int:
        return self.batch_remove([key], force)[0]

    def batch_remove(self, keys: Keys, force: bool = False) -> list[int]:
        return self._client.remove(keys, 0 if force else _LEASE_SECONDS)

    @on_error("remove_by_regex", _ERRORS)
    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        try:
            pattern = re.compile(regex_pattern, re.ASCII)
        except re.error as error:
            raise InvalidArgumentError(f"the pattern is malformed: {error}") from None
        return self._client.remove_where(
            lambda name: pattern.search(name.decode(errors="replace")), 0 if force else _LEASE_SECONDS
        )

    def remove_all(self, force: bool = False) -> int:
        return self.remove_by_regex("", force)

    def _join(
        self,
        local_hostname: str,
        metadata_server: str,
        global_segment_size: int | str,
        local_buffer_size: int | str,
        protocol: str,
        rdma_devices: str,
        master_server_addr: str,
        engine: object = None,
        enable_ssd_offload: bool = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
        enable_client_http_server: bool = False,
        client_http_port: int = 9300,
    ) -> None:
        if is_on(enable_client_http_server, "enable_client_http_server"):
            unsupported("enable_client_http_server", "a member serves no HTTP")()
        if self._client.joined:
            raise InvalidArgumentError("the store is set up already; close it first")
        capacity = binary_nbytes(global_segment_size, "global_segment_size")
        registry, protocol = dialable(master_server_addr), chosen_protocol(protocol)
        listen = member_address(local_hostname, registry) if capacity else None
        offloads = is_on(enable_ssd_offload, "enable_ssd_offload")
        if offloads and not capacity:
            not_followed("enable_ssd_offload", "a member with no global_segment_size holds no values")
        disk = _disk_for(ssd_offload_path) if offloads and capacity else None

        def join(rdma: RdmaOptions | None) -> None:
            ours = blocking.Engine(
                listen=listen, registry=registry, transports=store_transports_for(protocol), rdma=rdma
            )
            self._client.join(ours, f"mooncake/{tenant_id or 'default'}", capacity, disk)

        preferring_rdma(rdma_devices_for(protocol, rdma_devices), join)

    @on_error("a put", _ERRORS)
    def _put_batch(self, keys: Keys, values: Sequence[Any], options: PutOptions) -> int:
        views = views_of(values)
        if len(keys) != len(views) or not all(view.nbytes for (view,) in views):
            raise InvalidArgumentError("each key needs one value that is not empty")
        return first_failure(self._client.put(keys, views, options))


def _arguments_in(config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError(f"setup takes one dict, or at least seven arguments, not {type(config).__name__}")
    required = ("local_hostname", "metadata_server")
    if lacking := [name for name in required if not config.get(name)]:
        raise InvalidArgumentError(f"the configuration has no {lacking[0]}")
    synonyms = {_SYNONYMS[name]: config[name] for name in _SYNONYMS if name in config}
    given = {name: config[name] for name in (*required, *_DEFAULTS, *_OPTIONAL) if name in config}
    return _DEFAULTS | synonyms | given


def _disk_for(path: str) -> SharedDisk:
    path = path or unquoted(os.environ.get(_DISK_PATH, "")) or _DEFAULT_DISK_PATH
    limits = [
        binary_nbytes(unquoted(os.environ.get(name, "")) or 0, name) or default
        for name, default in _DISK_LIMITS.items()
    ]
    return disk_at([path], f"ssd_offload_path or {_DISK_PATH}", limit=min(filter(None, limits)))


def _options(config: ReplicateConfig | None, *, replace: bool = False) -> PutOptions:
    if config is None:
        return PutOptions(replace=replace)
    if config.dfs_replica_num or config.nof_replica_num:
        unsupported("dfs_replica_num and nof_replica_num", "values are held only by members")()
    for hint in "preferred_segment", "preferred_segments", "prefer_alloc_in_same_node":
        if getattr(config, hint):
            not_followed(hint)
    if config.soft_pin_action == SoftPinAction.ENABLE:
        not_followed("a soft pin", "the least recently used value goes first; with_hard_pin is followed")
    return PutOptions(config.replica_num, math.inf if config.with_hard_pin else 0, replace)

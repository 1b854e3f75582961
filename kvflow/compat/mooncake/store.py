"""`mooncake.store`, on kvflow's store. `kvflow registry` takes the master's place."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy

from ... import blocking
from ..._util.switches import is_on
from ..._util.text import unquoted
from ...blocking.shared_disk import SharedDisk
from ...control.address import parse_address
from ...errors import InvalidArgumentError
from ...store.catalogue import PutOptions
from .._absent import absent_members, absent_names, refuse
from .._addresses.values import Lists, Pieces
from .._disks import disk_at
from .._endpoints import confined, registry_url, without_device
from .._failures import on_error
from .._objects import Keys, binary_nbytes, first_failure, not_followed, views_of
from .._protocols import preferring_rdma, store_transports_for
from ._allocator import MooncakeHostMemAllocator
from ._conventions import ERRORS, ObjectDataType, ReplicateConfig, SoftPinAction, put_options
from ._sessions import SessionStore
from ._settings import chosen_protocol, member_address, rdma_options

__all__ = [
    "BufferHandle",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ReplicateConfig",
    "SoftPinAction",
]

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
_ABSENT = {
    r"\w*_tensor\w*|put_from_with_metadata": "values are bytes; use put_from and get_into",
    r"\w*_ranges\w*": "use batch_get_session_start and batch_get_into_multi_buffer_ranges",
    r"\w*(mount_|_task|replica_)\w*|unmount_and_free_segment": "members place and move values by themselves",
    "setup_dummy|init_all|alloc_from_mem_pool": "there is no separate client process; use setup",
    "health_check|get_offload_rpc_read_count": "see kvflow's metrics instead",
}
__getattr__ = absent_names(__name__, {"BufferPool": "any memory can be put from; use register_buffer"})


class BufferHandle(bytearray):
    """A copy of a value, which `memoryview` takes."""

    def ptr(self) -> int:
        return int(numpy.frombuffer(self, numpy.uint8).ctypes.data)

    def size(self) -> int:
        return len(self)


def _also_from_a_dict(setup: Callable[..., int]) -> Callable[..., int]:
    """It keeps the signature, in which vllm-ascend looks for the options that are supported."""

    @functools.wraps(setup)
    def either(self: object, *args: Any, **kwargs: Any) -> int:
        if len(args) + len(kwargs) == 1 and kwargs.keys() <= {"config"}:
            args, kwargs = (), _arguments_in(*args, **kwargs)
        return setup(self, *args, **kwargs)

    return either


def _arguments_in(config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError(f"setup takes one dict, or at least seven arguments, not {type(config).__name__}")
    required = ("local_hostname", "metadata_server")
    if lacking := [name for name in required if not config.get(name)]:
        raise InvalidArgumentError(f"the configuration has no {lacking[0]}")
    synonyms = {_SYNONYMS[name]: config[name] for name in _SYNONYMS if name in config}
    given = {name: config[name] for name in (*required, *_DEFAULTS, *_OPTIONAL) if name in config}
    return _DEFAULTS | synonyms | given


class MooncakeDistributedStore(SessionStore):
    """Calls give 0, a count or a negative code, and the cause of a failure is logged. Any thread may call.

    Leave a call's buffers alone until it returns. A get that fails may leave them partly written.
    """

    _hostname = ""

    __getattr__ = absent_members(_ABSENT)

    @on_error("setup", ERRORS)
    @_also_from_a_dict
    def setup(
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
    ) -> int:
        """Join the store. The arguments may also come as one dict, `config`."""
        if is_on(enable_client_http_server, "enable_client_http_server"):
            refuse("enable_client_http_server", "a member serves no HTTP")
        capacity = binary_nbytes(global_segment_size, "global_segment_size")
        registry, protocol = registry_url(master_server_addr), chosen_protocol(protocol)
        named = member_address(local_hostname, registry) if capacity else None
        listen, namespace = named and confined(named, registry), f"mooncake/{tenant_id or 'default'}"
        offloads = is_on(enable_ssd_offload, "enable_ssd_offload")
        if offloads and not capacity:
            not_followed("enable_ssd_offload", "a member with no global_segment_size holds no values")
        disk = _disk_for(ssd_offload_path) if offloads and capacity else None

        def join(**transports: Any) -> None:
            ours = blocking.Engine(listen=listen, registry=registry, **transports)
            self._client.join(ours, namespace, capacity, disk, protocol)

        with self._client.changing:
            if self._client.joined:
                raise InvalidArgumentError("the store is set up already; close it first")
            preferring_rdma(store_transports_for(protocol), rdma_options(protocol, rdma_devices), join)
            self._hostname = self._client.address or local_hostname
            if named and named != listen:
                self._hostname = str(named._replace(port=parse_address(self._hostname).port))
            self._client.announce(
                [self._hostname, local_hostname, without_device(local_hostname)] if named else []
            )
        return 0

    def get_hostname(self) -> str:
        """This member's name as a `preferred_segment`: its host and its port. It is empty before `setup`."""
        return self._hostname if self._client.joined else ""

    def unregister_buffer(self, buffer_ptr: int) -> int:
        return self._client.unregister(buffer_ptr)

    def put(self, key: str, value: Any, config: ReplicateConfig | None = None) -> int:
        return self._client.put([key], views_of([value]), put_options(config))[0]

    def put_parts(self, key: str, *parts: Any, config: ReplicateConfig | None = None) -> int:
        views = [memoryview(part) for part in parts]
        if not any(view.nbytes for view in views):
            return 0  # The original has nothing to do either.
        return self._client.put([key], [views], put_options(config))[0]

    def put_batch(self, keys: Keys, values: Sequence[Any], config: ReplicateConfig | None = None) -> int:
        return self._put_batch(keys, values, put_options(config))

    def put_from(self, key: str, buffer_ptr: int, size: int, config: ReplicateConfig | None = None) -> int:
        return self.batch_put_from([key], [buffer_ptr], [size], config)[0] if size else 0

    def batch_put_from(
        self,
        keys: Keys,
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        config: ReplicateConfig | None = None,
    ) -> list[int]:
        return self._client.put(keys, Pieces.flat(buffer_ptrs, sizes), put_options(config))

    def batch_put_from_multi_buffers(
        self, keys: Keys, all_buffer_ptrs: Lists, all_sizes: Lists, config: ReplicateConfig | None = None
    ) -> list[int]:
        return self._client.put(keys, Pieces(all_buffer_ptrs, all_sizes), put_options(config))

    def upsert(self, key: str, value: Any, config: ReplicateConfig | None = None) -> int:
        return self.upsert_parts(key, value, config=config)

    def upsert_parts(self, key: str, *parts: Any, config: ReplicateConfig | None = None) -> int:
        views = [memoryview(part) for part in parts]
        return self._client.put([key], [views], put_options(config, replace=True))[0]

    def upsert_batch(self, keys: Keys, values: Sequence[Any], config: ReplicateConfig | None = None) -> int:
        return self._put_batch(keys, values, put_options(config, replace=True))

    def upsert_from(self, key: str, buffer_ptr: int, size: int, config: ReplicateConfig | None = None) -> int:
        return self.batch_upsert_from([key], [buffer_ptr], [size], config)[0]

    def batch_upsert_from(
        self,
        keys: Keys,
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        config: ReplicateConfig | None = None,
    ) -> list[int]:
        return self._client.put(keys, Pieces.flat(buffer_ptrs, sizes), put_options(config, replace=True))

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

    @on_error("remove_by_regex", ERRORS)
    def remove_by_regex(self, regex_pattern: str, force: bool = False) -> int:
        try:
            pattern = re.compile(regex_pattern, re.ASCII)
        except re.error as error:
            raise InvalidArgumentError(f"the pattern is malformed: {error}") from None
        return self._client.remove_where(
            lambda name: pattern.search(name.decode(errors="replace")), 0 if force else _LEASE_SECONDS
        )

    def remove_all(self, force: bool = False) -> int:
        """Leases keep nothing: SGLang clears its cache without `force`, and takes that for done."""
        return self.remove_by_regex("", force=True)

    @on_error("a put", ERRORS)
    def _put_batch(self, keys: Keys, values: Sequence[Any], options: PutOptions) -> int:
        views = views_of(values)
        if len(keys) != len(views) or not all(view.nbytes for (view,) in views):
            raise InvalidArgumentError("each key needs one value that is not empty")
        return first_failure(self._client.put(keys, views, options))


def _disk_for(path: str) -> SharedDisk:
    path = path or unquoted(os.environ.get(_DISK_PATH, "")) or _DEFAULT_DISK_PATH
    limits = [
        binary_nbytes(unquoted(os.environ.get(name, "")) or 0, name) or default
        for name, default in _DISK_LIMITS.items()
    ]
    return disk_at([path], f"ssd_offload_path or {_DISK_PATH}", limit=min(filter(None, limits)))

"""`DistributedObjectStore` and its value types."""

import contextlib
import copy
import enum
import ipaddress
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ... import blocking
from ...control.address import Address, host_towards
from ...control.interfaces import interface_hosts
from ...errors import ClosedError, InvalidArgumentError, KVFlowError
from ...store.catalogue import OutOfTouchError
from .._endpoints import dialable, endpoint_of, listening_address
from .._failures import Codes, code_for, on_error, unsupported
from .._objects import (
    Conventions,
    Keys,
    Lists,
    ObjectStore,
    Pieces,
    PutOptions,
    StoreClient,
    Views,
    binary_nbytes,
    first_failure,
    names_of,
    not_followed,
    views_of,
)
from .._protocols import protocol_of, store_transports_for
from ._config import LocalConfig, LocalFile, disk_of, from_file, refuse_unsupported

_ERROR, _INVALID = -1, -3000
_ERRORS: Codes[int] = {
    KVFlowError: _ERROR,
    InvalidArgumentError: _INVALID,
    ClosedError: -3019,
    OutOfTouchError: -3017,
}
_CONVENTIONS = Conventions(
    errors=_ERRORS,
    full=-3013,
    missing=-3102,
    not_loaded=_ERROR,
    wrong_size=_ERROR,
    leased=-3104,
    takes_smaller=False,
    stores_empty=True,
)
_MAX_KEYS, _MAX_KEY_NBYTES, _MAX_PIECES, _MAX_REPLICAS = 16384, 256, 255, 8
_DRAM = 1
_PROTOCOLS = (
    *("host_rdma", "host_tcp", "host_shm", "host_urma"),
    *("device_rdma", "device_sdma", "device_urma", "device_uboe"),
)
_NETMASK = re.compile(r"(?<=[\d\]])/\d+")
_NO_GLOBAL_ADDRESSES = "values have no global address; use batch_put_from_layers and batch_get_into_layers"
_NO_MOVES = "each node moves values between its memory and its disk by itself"


class BmCopyType(enum.IntEnum):
    L2G = 0
    G2L = 1
    G2H = 2
    H2G = 3
    AUTO = 9


L2G, G2L, G2H, H2G, AUTO = BmCopyType
# Where memory lies is found from its address, so only the direction counts.
_PUTS, _GETS = (L2G, H2G, AUTO), (G2L, G2H, AUTO)


@dataclass(slots=True)
class ReplicateConfig:
    replicaNum: int = 1
    preferredLocalServiceIDs: list[int] = field(default_factory=list)


class KeyInfo:
    def __init__(self, sizes: dict[int, int]) -> None:
        self._sizes = sizes

    def __repr__(self) -> str:
        return f"KeyInfo(size={self.size()}, loc_list={self.loc_list()})"

    def size(self) -> int:
        return next(iter(self._sizes.values()), 0)

    def loc_list(self) -> list[int]:
        """The `get_local_service_id()` of each member that holds a copy."""
        return list(self._sizes)

    def type_list(self) -> list[int]:
        return [_DRAM] * len(self._sizes)

    gva_list = unsupported("gva_list", _NO_GLOBAL_ADDRESSES)


class DistributedObjectStore(ObjectStore):
    """Calls give 0 or a negative code, and the cause of a failure is logged. Any thread may call.

    Leave a call's buffers alone until it returns. A get that fails may leave them partly written.
    """

    def __init__(self) -> None:
        self._client = StoreClient(_CONVENTIONS)
        self._config: LocalConfig | None = None

    @on_error("setup", _ERRORS)
    def setup(self, config: LocalConfig) -> int:
        refuse_unsupported(config)
        _engine_for(config, _capacity_of(config))  # It checks its arguments, and starts nothing.
        self._config = copy.copy(config)
        return 0

    @on_error("init", _ERRORS)
    def init(self, device_id: int = 0, init_bm: bool = True) -> int:
        """Join the store, and with `init_bm` give it memory. Without `setup`, read MMC_LOCAL_CONFIG_PATH."""
        with self._client.changing:
            if not self._client.joined:
                if not (config := self._config or from_file(LocalFile, "MMC_LOCAL_CONFIG_PATH")):
                    raise InvalidArgumentError("call setup first, or set MMC_LOCAL_CONFIG_PATH")
                capacity = _capacity_of(config) if init_bm else 0
                disk = disk_of(config) if capacity else None
                self._client.join(_engine_for(config, capacity), "memcache", capacity, disk)
        return 0

    def get_local_service_id(self) -> int:
        return self._client.number()

    def unregister_buffer(self, buffer_ptr: int, size: int) -> int:
        return self._client.unregister(buffer_ptr)

    def put(self, key: str, buf: Any, replicateConfig: ReplicateConfig | None = None) -> int:
        return self._put([key], views_of([buf]), H2G, replicateConfig, _ERROR)[0]

    def put_batch(
        self, keys: Keys, values: Sequence[Any], replicateConfig: ReplicateConfig | None = None
    ) -> int:
        views = views_of(values)
        if len(keys) != len(views):
            return _refused("a put", "the lists of keys and values differ in length", _INVALID, 1)[0]
        return first_failure(self._put(keys, views, H2G, replicateConfig, _INVALID))

    def put_from(
        self,
        key: str,
        buffer_ptr: int,
        size: int,
        direct: int = H2G,
        replicateConfig: ReplicateConfig | None = None,
    ) -> int:
        return self.batch_put_from([key], [buffer_ptr], [size], direct, replicateConfig)[0]

    def batch_put_from(
        self,
        keys: Keys,
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        direct: int = H2G,
        replicateConfig: ReplicateConfig | None = None,
    ) -> list[int]:
        return self._put(keys, Pieces.flat(buffer_ptrs, sizes), direct, replicateConfig, _ERROR)

    def put_from_layers(
        self,
        key: str,
        buffer_ptrs: Sequence[int],
        sizes: Sequence[int],
        direct: int = H2G,
        replicateConfig: ReplicateConfig | None = None,
    ) -> int:
        return self.batch_put_from_layers([key], [buffer_ptrs], [sizes], direct, replicateConfig)[0]

    def batch_put_from_layers(
        self,
        keys: Keys,
        buffer_ptrs: Lists,
        sizes: Lists,
        direct: int = H2G,
        replicateConfig: ReplicateConfig | None = None,
    ) -> list[int]:
        return self._put(keys, Pieces(buffer_ptrs, sizes), direct, replicateConfig, _INVALID)

    def get_into(self, key: str, buffer_ptr: int, size: int, direct: int = G2H) -> int:
        return self.batch_get_into([key], [buffer_ptr], [size], direct)[0]

    def batch_get_into(
        self, keys: Keys, buffer_ptrs: Sequence[int], sizes: Sequence[int], direct: int = G2H
    ) -> list[int]:
        return self._get(keys, Pieces.flat(buffer_ptrs, sizes), direct, _ERROR)

    def get_into_layers(
        self, key: str, buffer_ptrs: Sequence[int], sizes: Sequence[int], direct: int = G2H
    ) -> int:
        return self.batch_get_into_layers([key], [buffer_ptrs], [sizes], direct)[0]

    def batch_get_into_layers(
        self, keys: Keys, buffer_ptrs: Lists, sizes: Lists, direct: int = G2H
    ) -> list[int]:
        return self._get(keys, Pieces(buffer_ptrs, sizes), direct, _INVALID)

    def is_exist(self, key: str) -> int:
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Keys) -> list[int]:
        return _checked("a look-up", keys, self._client.exist)

    def get_key_info(self, key: str, flag: int = 1) -> KeyInfo:
        return self.batch_get_key_info([key], flag)[0]

    def batch_get_key_info(self, keys: Keys, flag: int = 1) -> list[KeyInfo]:
        return list(map(KeyInfo, self._client.holders(keys)))

    def remove(self, key: str) -> int:
        return self.remove_batch([key])[0]

    def remove_batch(self, keys: Keys) -> list[int]:
        return _checked("a removal", keys, self._client.remove)

    def remove_all(self) -> int:
        return min(self._client.remove_where(lambda _: True), 0)

    batch_alloc = unsupported("batch_alloc", _NO_GLOBAL_ADDRESSES)
    batch_copy = unsupported("batch_copy", _NO_GLOBAL_ADDRESSES)
    batch_copy_layers = unsupported("batch_copy_layers", _NO_GLOBAL_ADDRESSES)
    batch_write_finish = unsupported("batch_write_finish", _NO_GLOBAL_ADDRESSES)
    batch_add_lease = unsupported("batch_add_lease", _NO_GLOBAL_ADDRESSES)
    batch_remove_lease = unsupported("batch_remove_lease", _NO_GLOBAL_ADDRESSES)
    prefetch = unsupported("prefetch", _NO_MOVES)
    evict = unsupported("evict", _NO_MOVES)

    def _put(
        self,
        keys: Keys,
        values: Pieces | Views,
        direct: int,
        config: ReplicateConfig | None,
        refusal: int,
    ) -> list[int]:
        config = config or ReplicateConfig()
        mistake = _mistake(keys, values, direct, _PUTS)
        if not 0 < config.replicaNum <= _MAX_REPLICAS or len(config.preferredLocalServiceIDs) > _MAX_REPLICAS:
            mistake = f"a value has 1 to {_MAX_REPLICAS} replicas, which {config} does not fit"
        if mistake:
            return _refused("a put", mistake, refusal, len(keys))
        if config.preferredLocalServiceIDs:
            not_followed("preferredLocalServiceIDs")
        return _checked(
            "a put", keys, lambda names: self._client.put(names, values, PutOptions(config.replicaNum))
        )

    def _get(self, keys: Keys, into: Pieces, direct: int, refusal: int) -> list[int]:
        if mistake := _mistake(keys, into, direct, _GETS):
            return _refused("a get", mistake, refusal, len(keys))
        return [
            min(got, 0) for got in _checked("a get", keys, lambda names: self._client.get_into(names, into))
        ]


def _checked(call: str, keys: Keys, work: Callable[[list[bytes]], list[int]]) -> list[int]:
    if len(keys) > _MAX_KEYS:
        # For each key: the original's one code would leave the rest unanswered in a `zip`.
        return _refused(call, f"a call takes at most {_MAX_KEYS:,} keys", _INVALID, len(keys))
    try:
        names = names_of(keys)
        if not all(0 < len(name) <= _MAX_KEY_NBYTES for name in names):
            raise InvalidArgumentError(f"a key has 1 to {_MAX_KEY_NBYTES} bytes")
    except InvalidArgumentError as error:
        return [code_for(call, error, _ERRORS)] * len(keys)
    return work(names)


def _mistake(keys: Keys, values: Pieces | Views, direct: int, directions: Sequence[BmCopyType]) -> str | None:
    if direct not in directions:
        return f"direct must be one of {', '.join(each.name for each in directions)}, not {direct!r}"
    if not isinstance(values, Pieces):
        return None
    if not len(keys) == len(values.addresses) == len(values.sizes):
        return "the lists of keys, addresses and sizes differ in length"
    if not all(0 < len(pieces) <= _MAX_PIECES for pieces in values.addresses):
        return f"a value has 1 to {_MAX_PIECES} pieces"
    return None


def _refused(call: str, why: str, code: int, count: int) -> list[int]:
    return [code_for(call, InvalidArgumentError(why), {KVFlowError: code})] * count


def _capacity_of(config: LocalConfig) -> int:
    if on_device := binary_nbytes(config.hbm_size, "hbm_size"):
        not_followed("hbm_size", "that much host memory is given instead")
    return binary_nbytes(config.dram_size, "dram_size") + on_device


def _engine_for(config: LocalConfig, capacity: int) -> blocking.Engine:
    if protocol_of(config.protocol) not in _PROTOCOLS:
        raise InvalidArgumentError(f"protocol must be one of {_PROTOCOLS}, not {config.protocol!r}")
    registry = dialable(config.meta_service_url)
    return blocking.Engine(
        listen=listening_address(_hcom_address(config.hcom_url), registry) if capacity else None,
        registry=registry,
        transports=store_transports_for(config.protocol),
        timeout=config.client_timeout_seconds,
    )


def _hcom_address(url: str) -> Address:
    """With a netmask, as in `tcp://10.1.0.0/16:7000`, it is this host's address in that network."""
    if not (mask := _NETMASK.search(url)):
        return endpoint_of(url)
    named = endpoint_of(_NETMASK.sub("", url))
    if named.wildcard:
        return named
    network = named.host + mask[0]
    hosts = interface_hosts(ipv6=":" in named.host)
    with contextlib.suppress(OSError):
        hosts.insert(0, host_towards(named))  # It may be an interface's second address.
    with contextlib.suppress(ValueError):
        for host in hosts:
            if ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False):
                return Address(host, 0)
    raise InvalidArgumentError(f"hcom_url names the network {network}, in which this host has no address")

"""`DistributedObjectStore` and its value types."""

import contextlib
import copy
import functools
import ipaddress
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ... import blocking
from ...control.address import Address, host_towards
from ...control.interfaces import interface_hosts
from ...errors import InvalidArgumentError, KVFlowError
from ...store.catalogue import PutOptions
from .._absent import absent_members
from .._addresses.values import Lists, Pieces
from .._endpoints import confined, endpoint_of, listening_address, registry_url
from .._failures import code_for, on_error
from .._objects import Keys, Views, binary_nbytes, first_failure, names_of, not_followed, views_of
from .._protocols import protocol_of, store_transports_for
from ._config import LocalConfig, LocalFile, disk_of, from_file, refuse_unsupported
from ._conventions import ERROR, ERRORS, G2H, GETS, H2G, INVALID, PUTS, BmCopyType, checked_names
from ._global_addresses import ENTRY
from ._layerwise import LayerwiseStore

_MAX_PIECES, _MAX_REPLICAS = 255, 8
_DRAM = 1
_PROTOCOLS = (
    *("host_rdma", "host_tcp", "host_shm", "host_urma"),
    *("device_rdma", "device_sdma", "device_urma", "device_uboe"),
)
_NETMASK = re.compile(r"(?<=[\d\]])/\d+")


@dataclass(slots=True)
class ReplicateConfig:
    replicaNum: int = 1
    preferredLocalServiceIDs: list[int] = field(default_factory=list)


class KeyInfo:
    def __init__(self, sizes: dict[int, int], address: Callable[[], int]) -> None:
        self._sizes, self._address = sizes, address

    def __repr__(self) -> str:
        return f"KeyInfo(size={self.size()}, loc_list={self.loc_list()})"

    def size(self) -> int:
        return next(iter(self._sizes.values()), 0)

    def loc_list(self) -> list[int]:
        """The `get_local_service_id()` of each member that holds a copy."""
        return list(self._sizes)

    def type_list(self) -> list[int]:
        return [_DRAM] * len(self._sizes)

    def gva_list(self) -> list[int]:
        """The value's global address, once for each copy. Take a lease on the key before using it."""
        return [address] * len(self._sizes) if self._sizes and (address := self._address()) else []


class DistributedObjectStore(LayerwiseStore):
    """Calls give 0 or a negative code, and the cause of a failure is logged. Any thread may call.

    Leave a call's buffers alone until it returns. A get that fails may leave them partly written.
    """

    def __init__(self) -> None:
        super().__init__()
        self._config: LocalConfig | None = None

    @on_error("setup", ERRORS)
    def setup(self, config: LocalConfig) -> int:
        refuse_unsupported(config)
        _engine_for(config, _capacity_of(config))  # It checks its arguments, and starts nothing.
        self._config = copy.copy(config)
        return 0

    @on_error("init", ERRORS)
    def init(self, device_id: int = 0, init_bm: bool = True) -> int:
        """Join the store, and with `init_bm` give it memory. Without `setup`, read MMC_LOCAL_CONFIG_PATH."""
        with self._client.changing:
            if not self._client.joined:
                if not (config := self._config or from_file(LocalFile, "MMC_LOCAL_CONFIG_PATH")):
                    raise InvalidArgumentError("call setup first, or set MMC_LOCAL_CONFIG_PATH")
                capacity = _capacity_of(config) if init_bm else 0
                disk = disk_of(config) if capacity else None
                self._client.join(_engine_for(config, capacity), "memcache", capacity, disk)
                self._client.announce([str(self.get_local_service_id())] if capacity else [])
        return 0

    def get_local_service_id(self) -> int:
        return self._client.number()

    def unregister_buffer(self, buffer_ptr: int, size: int) -> int:
        return self._client.unregister(buffer_ptr)

    def put(self, key: str, buf: Any, replicateConfig: ReplicateConfig | None = None) -> int:
        return self._put([key], views_of([buf]), H2G, replicateConfig, ERROR)[0]

    def put_batch(
        self, keys: Keys, values: Sequence[Any], replicateConfig: ReplicateConfig | None = None
    ) -> int:
        views = views_of(values)
        if len(keys) != len(views):
            return _refused("a put", "the lists of keys and values differ in length", INVALID, 1)[0]
        return first_failure(self._put(keys, views, H2G, replicateConfig, INVALID))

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
        return self._put(keys, Pieces.flat(buffer_ptrs, sizes), direct, replicateConfig, ERROR)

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
        return self._put(keys, Pieces(buffer_ptrs, sizes), direct, replicateConfig, INVALID)

    def get_into(self, key: str, buffer_ptr: int, size: int, direct: int = G2H) -> int:
        return self.batch_get_into([key], [buffer_ptr], [size], direct)[0]

    def batch_get_into(
        self, keys: Keys, buffer_ptrs: Sequence[int], sizes: Sequence[int], direct: int = G2H
    ) -> list[int]:
        return self._get(keys, Pieces.flat(buffer_ptrs, sizes), direct, ERROR)

    def get_into_layers(
        self, key: str, buffer_ptrs: Sequence[int], sizes: Sequence[int], direct: int = G2H
    ) -> int:
        return self.batch_get_into_layers([key], [buffer_ptrs], [sizes], direct)[0]

    def batch_get_into_layers(
        self, keys: Keys, buffer_ptrs: Lists, sizes: Lists, direct: int = G2H
    ) -> list[int]:
        return self._get(keys, Pieces(buffer_ptrs, sizes), direct, INVALID)

    def is_exist(self, key: str) -> int:
        return self.batch_is_exist([key])[0]

    def batch_is_exist(self, keys: Keys) -> list[int]:
        return _checked("a look-up", keys, self._client.exist)

    def get_key_info(self, key: str, flag: int = 1) -> KeyInfo:
        return self.batch_get_key_info([key], flag)[0]

    def batch_get_key_info(self, keys: Keys, flag: int = 1) -> list[KeyInfo]:
        holders, keys = self._client.holders(keys), list(keys)

        @functools.cache  # Giving out addresses writes to the store, and most callers want only the sizes.
        def addresses() -> list[int]:
            return self._addresses.assign(names_of(keys), [max(each.values(), default=0) for each in holders])

        def address(row: int) -> int:
            return addresses()[row]

        return [KeyInfo(sizes, functools.partial(address, row)) for row, sizes in enumerate(holders)]

    def remove(self, key: str) -> int:
        return self.remove_batch([key])[0]

    def remove_batch(self, keys: Keys) -> list[int]:
        return _checked("a removal", keys, self._client.remove)

    def remove_all(self) -> int:
        # Leases and writes that are under way still need their addresses.
        return min(self._client.remove_where(lambda name: not name.startswith(ENTRY)), 0)

    __getattr__ = absent_members(
        {"prefetch|evict": "each node moves values between its memory and its disk by itself"}
    )

    def _put(
        self,
        keys: Keys,
        values: Pieces | Views,
        direct: int,
        config: ReplicateConfig | None,
        refusal: int,
    ) -> list[int]:
        config = config or ReplicateConfig()
        mistake = _mistake(keys, values, direct, PUTS)
        if not 0 < config.replicaNum <= _MAX_REPLICAS or len(config.preferredLocalServiceIDs) > _MAX_REPLICAS:
            mistake = f"a value has 1 to {_MAX_REPLICAS} replicas, which {config} does not fit"
        if mistake:
            return _refused("a put", mistake, refusal, len(keys))
        options = PutOptions(config.replicaNum, preferred=list(map(str, config.preferredLocalServiceIDs)))
        return _checked("a put", keys, lambda names: self._client.put(names, values, options))

    def _get(self, keys: Keys, into: Pieces, direct: int, refusal: int) -> list[int]:
        if mistake := _mistake(keys, into, direct, GETS):
            return _refused("a get", mistake, refusal, len(keys))
        return [
            min(got, 0) for got in _checked("a get", keys, lambda names: self._client.get_into(names, into))
        ]


def _checked(call: str, keys: Keys, work: Callable[[list[bytes]], list[int]]) -> list[int]:
    try:
        names = checked_names(keys)
    except InvalidArgumentError as error:
        # For each key: the original's one code would leave the rest unanswered in a `zip`.
        return [code_for(call, error, ERRORS)] * len(keys)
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
    registry = registry_url(config.meta_service_url)
    listen = listening_address(_hcom_address(config.hcom_url), registry) if capacity else None
    return blocking.Engine(
        listen=listen and confined(listen, registry),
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

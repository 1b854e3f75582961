"""What a program fills in before it calls `init` or `link_clusters`."""

import json
import socket
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from ...control.address import Address
from ._checks import INT32, UINT16, UINT32, UINT64, each_typed, integer, require, typed
from ._status import NamedInt

T = TypeVar("T")


class LLMRole(NamedInt):
    """Only a label: whichever side listens can be linked to, and either may then pull or push."""

    PROMPT = 1
    DECODER = 2
    MIX = 3


# A type, a range of C integers, or a function of the value and its name.
Check = type | range | Callable[[Any, str], object]


class _Checked(Generic[T]):
    """An attribute that is checked when it is set. `option` is its key among the generated options."""

    def __init__(self, default: T, check: Check, option: str | None = None) -> None:
        self.default, self.check, self.option = default, check, option

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> T:
        value: T = self.default if instance is None else vars(instance).get(self.name, self.default)
        return value

    def __set__(self, instance: object, value: T | None) -> None:
        if value is None:
            vars(instance).pop(self.name, None)
            return
        if isinstance(self.check, type):
            typed(value, self.name, self.check)
        elif isinstance(self.check, range):
            integer(value, self.name, self.check)
        else:
            self.check(value, self.name)
        vars(instance)[self.name] = value


def _between(least: float, most: float, kind: type = int) -> Check:
    return lambda value, what: require(
        least <= typed(value, what, kind) <= most, f"{what} must be from {least} to {most}, not {value}"
    )


def _check_devices(ids: Any, what: str) -> None:
    ids = ids if isinstance(ids, list | tuple) else [ids]
    require(ids and all(integer(each, what, INT32) >= 0 for each in ids), f"{what} must be 0 or above")


def _check_milliseconds(value: int | str, what: str) -> None:
    positive = str(typed(value, what, int, str)).isdecimal() and integer(int(value), what, INT32)
    require(positive, f"{what} must be a number of milliseconds above 0, not {value!r}")


def _check_texts(options: dict[str, str], what: str) -> None:
    each_typed([*typed(options, what, dict), *options.values()], what, str)


class LlmConfig:
    """Settings for `LLMDataDist.init`. Each is checked when it is set, and None unsets it."""

    device_id = _Checked[int | Sequence[int] | None](None, _check_devices)
    ge_options = _Checked[dict[str, str]]({}, _check_texts)
    listen_ip_info = _Checked("", str, "llm.listenIpInfo")
    sync_kv_timeout = _Checked[int | str | None](None, _check_milliseconds, "llm.SyncKvCacheWaitTime")
    enable_cache_manager = _Checked(False, bool, "llm.EnableCacheManager")
    enable_remote_cache_accessible = _Checked(False, bool, "llm.EnableRemoteCacheAccessible")
    enable_switch_role = _Checked(False, bool, "llm.EnableSwitchRole")
    local_comm_res = _Checked("", str, "llm.LocalCommRes")
    transfer_backend = _Checked("", str, "llm.TransferBackend")
    global_resource_config = _Checked("", str, "llm.GlobalResourceConfig")
    mem_pool_cfg = _Checked("", str, "llm.MemPoolConfig")
    host_mem_pool_cfg = _Checked("", str, "llm.HostMemPoolConfig")
    buf_pool_cfg = _Checked("", str, "llm.BufPoolCfg")
    rdma_traffic_class = _Checked[int | None](None, UINT32, "llm.RdmaTrafficClass")
    rdma_service_level = _Checked[int | None](None, UINT32, "llm.RdmaServiceLevel")
    link_total_time = _Checked(0, _between(0, UINT32[-1]), "llm.LinkTotalTime")
    link_retry_count = _Checked(1, _between(1, 100), "llm.LinkRetryCount")
    mem_utilization = _Checked(0.95, _between(0, 1, float), "llm.MemoryUtilization")
    deploy_res_path = _Checked("", str, "llm.deployResPath")
    cluster_info = _Checked("", lambda text, what: json.loads(typed(text, what, str)), "llm.ClusterInfo")
    output_max_size = _Checked[int | None](None, int, "llm.OutputMaxSize")

    def __init__(self) -> None:
        self.ge_options = {}
        self.mem_utilization = 0.95
        self.options: dict[str, str] = {}

    def generate_options(self) -> dict[str, str]:
        """The options for `LLMDataDist.init`: those that have been set."""
        options = dict(self.ge_options)
        if self.device_id is not None:
            ids = self.device_id if isinstance(self.device_id, Sequence) else [self.device_id]
            options |= {"ge.exec.deviceId": ";".join(map(str, ids)), "ge.session_device_id": str(ids[0])}
        for name, value in vars(self).items():
            option = getattr(vars(LlmConfig).get(name), "option", None)
            # Even an empty local_comm_res says something: it turns remote access on.
            if option and (value != "" or name == "local_comm_res"):
                options[option] = str(int(value) if isinstance(value, bool) else value)
        self.options |= options
        return self.options

    gen_options = generate_options


class LLMClusterInfo:
    """Another cluster, and where it listens. Addresses are kept as `(packed IPv4, port)`."""

    remote_cluster_id = _Checked[int | None](None, UINT64)
    remote_role_type = _Checked[int | None](None, int)

    def __init__(self) -> None:
        self.local_ip_info_list: list[tuple[int, int]] = []
        self.remote_ip_info_list: list[tuple[int, int]] = []

    def append_local_ip_info(self, ip: str | int, port: int) -> None:
        self.local_ip_info_list.append(_packed(ip, port))

    def append_remote_ip_info(self, ip: str | int, port: int) -> None:
        self.remote_ip_info_list.append(_packed(ip, port))


def _packed(ip: str | int, port: int) -> tuple[int, int]:
    if isinstance(ip, str):
        try:
            ip = int.from_bytes(socket.inet_aton(ip), "little")
        except (OSError, ValueError):
            raise RuntimeError(f"{ip!r} is not an IPv4 address") from None
    return integer(ip, "ip", UINT32), integer(port, "port", UINT16)


def unpacked(ip: int, port: int) -> Address:
    return Address(socket.inet_ntoa(ip.to_bytes(4, "little")), port)

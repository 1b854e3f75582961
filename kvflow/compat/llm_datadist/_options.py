"""Reads the options that `init` and `switch_role` are given."""

import json

from ..._util.switches import is_on
from ..._util.text import unquoted
from ...control.address import Address, parse_address
from ...errors import InvalidArgumentError
from .._endpoints import confined
from .._failures import log
from .._objects import binary_nbytes
from .._protocols import transports_for
from ._budgets import MemoryBudget
from ._caches import Placement
from ._checks import typed

_POOLS = {Placement.DEVICE: "llm.MemPoolConfig", Placement.HOST: "llm.HostMemPoolConfig"}
_FOR_THE_DEVICES_NIC = ("llm.RdmaTrafficClass", "llm.RdmaServiceLevel", "llm.GlobalResourceConfig")
_REMOTE_ACCESS = "llm.EnableRemoteCacheAccessible"
_HCCL_CONNECT_TIMEOUT = 120


class Options:
    def __init__(self, options: dict[str, str]) -> None:
        self.listen = listen_address(typed(options, "options", dict))
        if ignored := [key for key in _FOR_THE_DEVICES_NIC if key in options]:
            log.warning("ignoring %s: kvflow passes no such option to the NPU's NIC", ", ".join(ignored))
        implied = "llm.LocalCommRes" in options or "llm.TransferBackend" in options
        device = _number(options, "ge.session_device_id")
        self.transports = transports_for(options.get("llm.TransferBackend", ""))
        self.remote_access = is_on(options.get(_REMOTE_ACCESS), _REMOTE_ACCESS, default=implied)
        self.transfer_timeout = (_number(options, "llm.SyncKvCacheWaitTime") or 1000) / 1000
        self.link_timeout = _number(options, "llm.LinkTotalTime") or _HCCL_CONNECT_TIMEOUT
        self.budgets = {
            placement: MemoryBudget(placement, _pool_nbytes(key, options[key]), device)
            for placement, key in _POOLS.items()
            if options.get(key)
        }


def listen_address(options: dict[str, str]) -> Address | None:
    return confined(parse_address(text)) if (text := options.get("llm.listenIpInfo")) else None


def _number(options: dict[str, str], key: str) -> int | None:
    if key not in options:
        return None
    if not (text := unquoted(str(options[key]))).isdecimal():
        raise InvalidArgumentError(f"option {key} must be a whole number, not {options[key]!r}")
    return int(text)


def _pool_nbytes(key: str, text: str) -> int:
    try:
        size = json.loads(text)["memory_size"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InvalidArgumentError(
            f'option {key} must be JSON such as {{"memory_size": 1024}}, not {text!r}'
        ) from None
    return binary_nbytes(size, f"the memory_size of option {key}")

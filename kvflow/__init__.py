"""Move an LLM's KV cache between processes and hosts, from asyncio."""

import importlib
from typing import TYPE_CHECKING

from .errors import (
    AccessDeniedError,
    CapacityError,
    ClosedError,
    DeadlineError,
    DeviceError,
    ExpiredError,
    InvalidArgumentError,
    KVFlowError,
    NotFoundError,
    PeerLostError,
    ProtocolError,
)

# Each part is imported when it is first named, so a program pays only for those that it uses.
if TYPE_CHECKING:
    from . import blocking
    from .engine.engine import Engine
    from .engine.handoff.handles import Offer, Reservation
    from .engine.handoff.tickets import ticket
    from .engine.peer import Peer
    from .engine.rdma import RdmaOptions
    from .engine.transfers import Transfer
    from .group import Group
    from .memory.handles import Cache, Region
    from .memory.layout import Layout, Shard
    from .memory.pointer import Pointer
    from .memory.selection import Selection
    from .memory.shared import empty
    from .metrics import Metrics
    from .registry import Registry
    from .store import Store, block_keys
else:
    _HOMES = {
        "Cache": ".memory.handles",
        "Engine": ".engine.engine",
        "Group": ".group",
        "Layout": ".memory.layout",
        "Metrics": ".metrics",
        "Offer": ".engine.handoff.handles",
        "Peer": ".engine.peer",
        "Pointer": ".memory.pointer",
        "RdmaOptions": ".engine.rdma",
        "Region": ".memory.handles",
        "Registry": ".registry",
        "Reservation": ".engine.handoff.handles",
        "Selection": ".memory.selection",
        "Shard": ".memory.layout",
        "Store": ".store",
        "Transfer": ".engine.transfers",
        "block_keys": ".store",
        "empty": ".memory.shared",
        "ticket": ".engine.handoff.tickets",
    }

    def __getattr__(name: str) -> object:
        if name == "blocking":
            return importlib.import_module(".blocking", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'kvflow' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name], __name__), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "AccessDeniedError",
    "Cache",
    "CapacityError",
    "ClosedError",
    "DeadlineError",
    "DeviceError",
    "Engine",
    "ExpiredError",
    "Group",
    "InvalidArgumentError",
    "KVFlowError",
    "Layout",
    "Metrics",
    "NotFoundError",
    "Offer",
    "Peer",
    "PeerLostError",
    "Pointer",
    "ProtocolError",
    "RdmaOptions",
    "Region",
    "Registry",
    "Reservation",
    "Selection",
    "Shard",
    "Store",
    "Transfer",
    "block_keys",
    "blocking",
    "empty",
    "ticket",
]

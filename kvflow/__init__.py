"""Move an LLM's KV cache between processes and hosts, from asyncio."""

from . import blocking
from .engine.engine import Engine
from .engine.handoff.handles import Offer, Reservation
from .engine.handoff.tickets import ticket
from .engine.peer import Peer
from .engine.rdma import RdmaOptions
from .engine.transfers import Transfer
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
from .group import Group
from .memory.handles import Cache, Region
from .memory.layout import Layout, Shard
from .memory.pointer import Pointer
from .memory.selection import Selection
from .memory.shared import empty
from .metrics import Metrics
from .registry import Registry
from .store import Store, block_keys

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

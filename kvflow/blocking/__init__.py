"""kvflow for code with no event loop. Every class here is thread-safe."""

from .engine import Engine, Peer
from .group import Group
from .handoff import Offer, Reservation
from .runner import Call
from .store import Store

__all__ = ["Call", "Engine", "Group", "Offer", "Peer", "Reservation", "Store"]

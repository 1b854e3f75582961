"""kvflow for code with no event loop. Every class here is thread-safe."""

from .engine import Engine, Peer
from .handoff import Offer, Reservation
from .runner import Call

__all__ = ["Call", "Engine", "Offer", "Peer", "Reservation"]

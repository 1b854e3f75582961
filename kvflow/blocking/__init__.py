"""kvflow for code with no event loop. Every class here is thread-safe."""

from .engine import Engine, Peer
from .runner import Call

__all__ = ["Call", "Engine", "Peer"]

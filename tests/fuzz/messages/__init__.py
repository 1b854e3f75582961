"""Every msgpack message that a peer can send: only the documented errors come of it."""

from . import compat, engine, group, handoff, handshake, registry, store
from .stage import TARGET

__all__ = ["TARGET", "compat", "engine", "group", "handoff", "handshake", "registry", "store"]

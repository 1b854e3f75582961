"""A cache of KV blocks, spread over the memory of its members."""

from .keys import block_keys
from .store import Store

__all__ = ["Store", "block_keys"]

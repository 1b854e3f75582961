"""Memory that is known by raw addresses: transfers for the two engines, and values for the two stores."""

from .batch import UnequalListsError, scalar
from .memory import OverlapError, check_host
from .space import AddressSpace

__all__ = ["AddressSpace", "OverlapError", "UnequalListsError", "check_host", "scalar"]

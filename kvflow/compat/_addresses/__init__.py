"""Transfers between raw addresses, on which memfabric's and Mooncake's engines both stand."""

from .batch import UnequalListsError, whole
from .memory import OverlapError, check_host
from .peers import endpoint_of
from .space import AddressSpace

__all__ = ["AddressSpace", "OverlapError", "UnequalListsError", "check_host", "endpoint_of", "whole"]

"""Leased membership with watches: in this process, in kvflow's own registry, or in etcd."""

from .backends import membership_of
from .membership import Membership, View
from .server import Registry

__all__ = ["Membership", "Registry", "View", "membership_of"]

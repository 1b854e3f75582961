"""Leased membership with watches: in this process, in kvflow's own registry, or in etcd."""

from .drivers import membership_of
from .membership import Membership
from .routes import host_facing
from .server import Registry
from .view import View

__all__ = ["Membership", "Registry", "View", "host_facing", "membership_of"]

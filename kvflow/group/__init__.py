"""Barriers and small collectives among a fixed set of ranks."""

from .group import Group

__all__ = ["Group"]

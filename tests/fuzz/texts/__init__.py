"""Every text and stream that kvflow parses: only the documented errors, and what it prints it reads back."""

from . import arguments, compat, etcd, proxy
from .target import TARGET

__all__ = ["TARGET", "arguments", "compat", "etcd", "proxy"]

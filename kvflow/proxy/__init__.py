"""An OpenAI-compatible front for prefill and decode workers."""

from .fleet.discovery import announce
from .proxy import Proxy

__all__ = ["Proxy", "announce"]

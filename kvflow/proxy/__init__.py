"""An OpenAI-compatible front for prefill and decode workers."""

from .discovery import announce
from .proxy import Proxy

__all__ = ["Proxy", "announce"]

"""A KV connector for vLLM: hand-off from prefill to decode, and prefixes shared through the store."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .connector import KVFlowConnector

__all__ = ["KVFlowConnector"]


def __getattr__(name: str) -> object:
    # Importing `connector` needs vLLM, and the rest can be used without it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .connector import KVFlowConnector

    return KVFlowConnector

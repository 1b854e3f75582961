"""The ways in which engines hand a request from prefill to decode."""

from ..._util.text import unquoted
from .base import Flow
from .bootstrap import Bootstrap
from .layerwise import Layerwise
from .pull import Pull
from .transfer_id import TransferId

__all__ = ["FLOWS", "Flow", "flow_name"]

FLOWS: dict[str, type[Flow]] = {
    "pull": Pull,
    "transfer-id": TransferId,
    "layerwise": Layerwise,
    "bootstrap": Bootstrap,
}


def flow_name(given: object) -> str:
    """As `FLOWS` would spell it."""
    return unquoted(str(given)).lower().replace("_", "-")

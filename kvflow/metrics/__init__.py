"""What engines, stores, registries and proxies count. Only `kvflow.Metrics` is public."""

from .collector import Metrics
from .sheet import Reading, Sheet, cause_of

__all__ = ["Metrics", "Reading", "Sheet", "cause_of"]

"""What engines, stores, registries and proxies count. Only `kvflow.Metrics` is public."""

from .collector import Metrics
from .metric_set import MetricSet, Reading, cause_of

__all__ = ["MetricSet", "Metrics", "Reading", "cause_of"]

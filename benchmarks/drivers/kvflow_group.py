"""`kvflow.Group`, for the barrier workload."""

from kvflow.cli.harness.engine import Rank

__all__ = ["Rank"]

"""The ways in which a measurement ends early."""

from kvflow.errors import KVFlowError


class MeasurementError(KVFlowError):
    """A process under test raised, died, hung or delivered wrong bytes."""


class NoPathError(MeasurementError):
    """The two ends cannot use this transport, or cannot reach a port that the workload needs."""

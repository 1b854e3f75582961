"""The ways in which a measurement ends early."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvflow import CapacityError, KVFlowError
from kvflow.cli.bench.method.pool import WrongBytesError


class BenchError(KVFlowError):
    """The measurement failed."""


class UnavailableError(BenchError):
    """This cannot run between these two ends. It is skipped, unless the user asked for it by name."""


@contextmanager
def explained() -> Iterator[None]:
    """Turn what is not a `KVFlowError`, but needs no traceback, into one."""
    try:
        yield
    except WrongBytesError as error:
        raise BenchError(f"{error}; this is a fault in kvflow or in the hardware") from error
    except KVFlowError:
        raise
    except MemoryError as error:
        raise CapacityError("out of memory") from error
    except OSError as error:
        raise BenchError(str(error)) from error

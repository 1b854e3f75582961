"""What the host may do with memory that someone else has mapped. Touching it to find out would crash."""

from collections.abc import Sequence

from .._native import faulting_address
from ..errors import InvalidArgumentError

# An address, and the bounds of the bytes from there.
Extent = tuple[int, int, int]


def check_readable(extents: Sequence[Extent]) -> None:
    if (address := faulting_address(extents, False)) is not None:
        raise InvalidArgumentError(
            f"the host cannot read {address:#x}: it is not this process's memory, lies past the end of a "
            "mapped file, or is on a device that kvflow does not support"
        )


def is_writable(extents: Sequence[Extent]) -> bool:
    """Memory that cannot even be read is refused."""
    if faulting_address(extents, True) is None:
        return True
    check_readable(extents)
    return False


def check_access(extents: Sequence[Extent], *, writing: bool) -> None:
    if not writing:
        check_readable(extents)
    elif not is_writable(extents):
        raise InvalidArgumentError("the destination is read-only memory")

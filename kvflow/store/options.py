"""A node's options, checked."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._util.sizes import nbytes_of
from .._util.time import seconds
from ..errors import CapacityError, InvalidArgumentError
from .wire import GRANULE

Folder = str | os.PathLike[str]
Folders = Folder | Sequence[Folder] | None
Size = int | str

_MAX_NBYTES = 1 << 60


class NodeOptions(NamedTuple):
    capacity: int
    folders: list[bytes]
    disk_capacity: int
    disk_write_rate: int  # 0 for no bound.
    repair_rate: int
    drain_timeout: float


def node_options(
    capacity: Size,
    disk: Folders,
    disk_capacity: Size,
    disk_write_rate: Size | None,
    repair_rate: Size,
    drain_timeout: float,
) -> NodeOptions:
    options = NodeOptions(
        nbytes_of(capacity, "capacity"),
        [] if disk is None else _folders(disk),
        nbytes_of(disk_capacity, "disk_capacity"),
        0 if disk_write_rate is None else _rate(disk_write_rate, "disk_write_rate"),
        _rate(repair_rate, "repair_rate"),
        seconds(drain_timeout, "drain_timeout"),
    )
    if 0 < options.capacity < GRANULE:
        raise InvalidArgumentError(f"capacity must be 0, or at least {GRANULE} bytes, not {capacity!r}")
    if options.capacity >= _MAX_NBYTES:
        raise CapacityError(f"no host has a capacity of {capacity!r}")
    if options.folders and not options.capacity:
        raise InvalidArgumentError("a disk is read and written through memory, so it needs a capacity too")
    if options.folders and not 0 < options.disk_capacity < _MAX_NBYTES:
        raise InvalidArgumentError(f"a disk needs a disk_capacity, such as '500GiB', not {disk_capacity!r}")
    if not options.folders and (options.disk_capacity or options.disk_write_rate):
        raise InvalidArgumentError("disk_capacity and disk_write_rate need a disk, the folder to use")
    return options


def _rate(value: Size, what: str) -> int:
    rate = nbytes_of(value.strip().removesuffix("/s") if isinstance(value, str) else value, what)
    if not rate:
        raise InvalidArgumentError(f"{what} must be above 0 bytes a second")
    return min(rate, _MAX_NBYTES)


def _folders(disk: Any) -> list[bytes]:
    try:
        folders = list(map(os.fsencode, disk if isinstance(disk, list | tuple) else [disk]))
    except (TypeError, UnicodeError):
        folders = []
    if not folders or not all(folder and b"\0" not in folder for folder in folders):
        raise InvalidArgumentError(f"disk must be a folder's path, or a list of them, not {disk!r:.200}")
    return [os.path.abspath(os.path.expanduser(folder)) for folder in folders]

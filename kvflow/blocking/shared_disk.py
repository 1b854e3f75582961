"""Gives each of the store nodes that were told the same path a numbered folder of its own there."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ..errors import CapacityError, InvalidArgumentError
from .engine import Engine
from .store import Store

_MAX_NODES = 1024
_USABLE = 0.9  # File systems slow down as they fill, and other programs write too.


@dataclass(frozen=True)
class SharedDisk:
    """`capacity` is for each node. With `fit_among`, it is cut so that this many nodes fit on the disk."""

    paths: Sequence[Path]
    capacity: int
    write_rate: int | str | None = None
    fit_among: int | None = None

    def capacity_in(self, folders: Sequence[Path]) -> int:
        if not self.fit_among:
            return self.capacity
        devices = [folder.stat().st_dev for folder in folders]
        rooms = [
            _nbytes_in(folder) + shutil.disk_usage(folder).free / devices.count(device) / self.fit_among
            for folder, device in zip(folders, devices, strict=True)
        ]
        if not (room := int(_USABLE * min(rooms) * len(rooms))):
            raise CapacityError(f"the disk of {folders[rooms.index(min(rooms))]} has no room for the store")
        return min(self.capacity, room)


def start_store(
    engine: Engine,
    namespace: str,
    capacity: int | str,
    disk: SharedDisk | None,
    make: Callable[..., Store] = Store,
) -> Store:
    """Take the first number that no node has locked. So after a restart the same folders are taken."""
    if disk is None:
        return make(engine, namespace=namespace, capacity=capacity).start()
    for number in range(_MAX_NODES):
        folders = [path / f"kvflow-{quote(namespace, safe='')}-{number}" for path in disk.paths]
        try:
            for folder in folders:
                folder.mkdir(0o700, parents=True, exist_ok=True)
            disk_capacity = disk.capacity_in(folders)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot make a folder for the store's disk: {error}") from error
        try:
            return make(
                engine,
                namespace=namespace,
                capacity=capacity,
                disk=folders,
                disk_capacity=disk_capacity,
                disk_write_rate=disk.write_rate,
            ).start()
        except InvalidArgumentError as error:
            if not _is_locked(error, folders):
                raise
    raise InvalidArgumentError(f"{_MAX_NODES:,} store nodes use {disk.paths[0]} already")


def _is_locked(error: InvalidArgumentError, folders: Sequence[Path]) -> bool:
    text = str(error)
    for folder in folders:  # A path may have the same words in it.
        text = text.replace(str(folder), "")
    return "in use" in text


def _nbytes_in(folder: Path) -> int:
    nbytes = 0
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another node may be running there.
            nbytes += file.stat().st_blocks * 512
    return nbytes

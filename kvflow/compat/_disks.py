"""What the two object stores' SSD settings have in common."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..blocking.shared_disk import SharedDisk
from ..errors import InvalidArgumentError


def disk_at(paths: Sequence[str], setting: str, *, limit: int = sys.maxsize, nodes: int = 1) -> SharedDisk:
    """No path is made: a missing one may be a device, or a disk that is not mounted."""
    for path in paths:
        if not os.path.isdir(path):
            raise InvalidArgumentError(
                f"{setting} must name a folder that exists, not {path!r}; "
                "to use a device, mount a file system on it"
            )
    return SharedDisk([Path(path) for path in paths], limit, fit_among=nodes)

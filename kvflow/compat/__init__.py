"""The interfaces of LLM-DataDist, memfabric, memcache and Mooncake, on kvflow."""

import sys

from ..errors import InvalidArgumentError
from . import _imports

__all__ = ["install"]


def install() -> None:
    """From now on in this process, the originals' import names give these layers.

    The modules of an installed original that have no layer can still be imported.
    Raises InvalidArgumentError if an original has been imported already: a program must not mix the two.
    """
    if _imports.aliases in sys.meta_path:
        return
    if loaded := [name for name in _imports.PACKAGES if name in sys.modules]:
        raise InvalidArgumentError(f"{loaded[0]} is already imported; call kvflow.compat.install() first")
    sys.meta_path.insert(0, _imports.aliases)

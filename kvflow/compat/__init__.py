"""The interfaces of LLM-DataDist, memfabric, memcache and Mooncake, on kvflow."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from ..errors import InvalidArgumentError

__all__ = ["install"]

_ORIGINALS = ("llm_datadist", "memcache_hybrid", "memfabric_hybrid", "mooncake")


def install() -> None:
    """From now on in this process, the originals' import names give these layers.

    Raises InvalidArgumentError if an original has been imported already: a program must not mix the two.
    """
    if _aliases in sys.meta_path:
        return
    if loaded := [name for name in _ORIGINALS if name in sys.modules]:
        raise InvalidArgumentError(f"{loaded[0]} is already imported; call kvflow.compat.install() first")
    sys.meta_path.insert(0, _aliases)


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in _ORIGINALS:
            return None
        if importlib.util.find_spec(f"{__name__}.{fullname}") is None:
            return None  # Other finders search only the layer's folder, so no original gets in.
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        # The same module under both names, so that its classes and its state exist once.
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{module.__name__}")


_aliases = _Aliases()

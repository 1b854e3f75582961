"""Gives the layers under the originals' import names, and the rest of an installed original beside them."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

PACKAGES = ("llm_datadist", "memcache_hybrid", "memfabric_hybrid", "mooncake")
_PREFIX = f"{__package__}."

_originals: dict[str, ModuleType] = {}


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # `from memfabric_hybrid import module` looks under the layer's own name, which has the prefix.
        name = fullname.removeprefix(_PREFIX)
        package, _, module = name.partition(".")
        if package not in PACKAGES or "." in module:
            return None
        if PathFinder.find_spec(name, [str(Path(__file__).parent / (package if module else ""))]):
            # Only two of Mooncake's modules are ours, and its others find their files through its package.
            theirs = _find_original(name) if name == "mooncake" else None
            return (theirs or ModuleSpec(fullname, self)) if name == fullname else None
        if package == "mooncake" or not (original := _find_original(package)):
            return None
        if not (spec := PathFinder.find_spec(name, original.submodule_search_locations)):
            return None
        original_of(package)  # Its modules rely on the libraries that it loads.
        return spec if name == fullname else ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        # The same module under both names, so that its classes and its state exist once.
        name = module.__name__
        other = name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else _PREFIX + name
        sys.modules[name] = importlib.import_module(other)


aliases = _Aliases()


def original_of(package: str) -> ModuleType | None:
    """The installed package that a layer has replaced, if there is one. The first call imports it."""
    if package not in _originals and aliases in sys.meta_path and (spec := _find_original(package)):
        assert spec.loader
        # It is listed before it runs, since it may import its own modules.
        _originals[package] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(_originals[package])
        except BaseException:
            del _originals[package]
            raise
    return _originals.get(package)


def _find_original(package: str) -> ModuleSpec | None:
    """By the other finders, since an editable install has one of its own."""
    specs = (finder.find_spec(package, None) for finder in sys.meta_path if finder is not aliases)
    spec = next(filter(None, specs), None)
    return spec if spec and spec.origin and spec.submodule_search_locations else None

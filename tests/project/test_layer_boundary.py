"""The layers above the engine use only its public API and `engine/lowlevel.py`."""

import ast
import importlib.util
import inspect
from pathlib import Path

import pytest

import kvflow
from kvflow import blocking
from kvflow.engine import lowlevel

from .test_import_direction import python_sources
from .test_public_surface import assigned, foreign

LAYERS = "blocking/", "store/", "compat/", "integrations/"
GUARDED = "kvflow.engine.", "kvflow._native."
ALLOWED = {f"kvflow{module}.{name}" for name, module in kvflow._HOMES.items()}
ALLOWED |= {f"{lowlevel.__name__}.{name}" for name in lowlevel.__all__}


def private_members(*kinds):
    owners = {owner for kind in kinds for owner in kind.__mro__ if not foreign(owner)}
    names = {
        name for owner in owners for name in (*vars(owner), *inspect.get_annotations(owner), *assigned(owner))
    }
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


# Types are not inferred, so a layer may not use these names on other objects either, except on `self`.
PRIVATE = private_members(
    *(kvflow.Engine, kvflow.Peer, kvflow.Cache, kvflow.Region, kvflow.Offer, kvflow.Reservation),
    *(kvflow.Selection, lowlevel.LowLevel, lowlevel.Transfers),
)
PRIVATE_TO_TWINS = private_members(blocking.Engine, blocking.Peer, blocking.Store, blocking.Offer)


def imported(path, node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        package = ".".join(("kvflow", *Path(path).parent.parts))
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" for alias in node.names]
    return []


def touched(node):
    match node:
        case ast.Attribute(value=ast.Name(id="self")):
            return None
        case ast.Attribute(attr=name):
            return name
        case ast.Call(func=ast.Name(id="getattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
            return name


def trespasses(path, text):
    private = PRIVATE if path.startswith("blocking/") else PRIVATE | PRIVATE_TO_TWINS
    for node in ast.walk(ast.parse(text)):
        for name in imported(path, node):
            if f"{name}.".startswith(GUARDED) and name not in ALLOWED:
                yield f"imports {name}"
        if (name := touched(node)) in private:
            yield f"touches {name}"


def test_the_layers_keep_out_of_the_engines_insides():
    sources = {path: text for path, text in python_sources().items() if path.startswith(LAYERS)}
    assert {path.partition("/")[0] + "/" for path in sources} == set(LAYERS)
    assert [f"{path} {fault}" for path, text in sources.items() for fault in trespasses(path, text)] == []


@pytest.mark.parametrize(
    ("path", "text", "fault"),
    [
        ("store/a.py", "from ..engine.engine import Engine", None),
        ("store/a.py", "from ..engine.lowlevel import LowLevel, Plan", None),
        ("store/a.py", "from ..engine.lowlevel import Call", "imports kvflow.engine.lowlevel.Call"),
        ("store/a.py", "from ..engine.engine import Settings", "imports kvflow.engine.engine.Settings"),
        ("store/a.py", "from ..engine import context", "imports kvflow.engine.context"),
        ("store/a.py", "from .. import _native", "imports kvflow._native"),
        ("compat/b/a.py", "def f():\n  from ..._native import Core", "imports kvflow._native.Core"),
        ("integrations/a.py", "import kvflow.engine.links", "imports kvflow.engine.links"),
        ("store/a.py", "self._grant", None),
        ("store/a.py", "self._engine._running()", "touches _running"),
        ("store/a.py", "peer._owner.link", "touches _owner"),
        ("store/a.py", "self._lowlevel._context", "touches _context"),
        ("compat/a.py", "cache._grant", "touches _grant"),
        ("compat/a.py", "getattr(peer, '_ask')", "touches _ask"),
        ("compat/a.py", "engine._runner", "touches _runner"),
        ("blocking/a.py", "engine._runner", None),
        ("blocking/a.py", "self._inner._settings", "touches _settings"),
    ],
)
def test_a_trespass_is_found(path, text, fault):
    assert list(trespasses(path, text)) == ([fault] if fault else [])

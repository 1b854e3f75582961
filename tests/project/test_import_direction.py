"""Imports and includes point one way: down the two tables in docs/architecture.md."""

import ast
import graphlib
import importlib.util
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FACADE = "engine/engine.py"
LOWLEVEL = "engine/lowlevel.py"  # It stands beside the facade, for the layers above.
# A cache makes selections, and `Selection.cache` gives it back. Only that annotation points upwards.
ANNOTATION_ONLY = "memory/selection.py", "memory/handles.py"


def layers_of(folder):
    """The patterns in each row of that folder's table, from the top."""
    page = (ROOT / "docs/architecture.md").read_text()
    rows = page.partition(f"| Part of `{folder}` |")[2].partition("\n\n")[0].splitlines()[2:]
    return [re.findall("`(.*?)`", row.split("|")[1]) for row in rows]


PYTHON, NATIVE = layers_of("kvflow/"), layers_of("_native/")


def sources(root, *suffixes):
    paths = sorted(path for path in root.rglob("*") if path.suffix in suffixes)
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths}


def python_sources():
    return sources(ROOT / "kvflow", ".py", ".pyx", ".pxi")


def native_sources():
    found = sources(ROOT / "kvflow/_native", ".h", ".cpp")
    return {path: text for path, text in found.items() if path != "binding.cpp"}  # Cython writes that one.


def imports(tree):
    """The files that each file imports, wherever in it the statement stands."""
    files = {".".join(("kvflow", *Path(path).with_suffix("").parts)): path for path in tree}
    modules = {name.removesuffix(".__init__"): path for name, path in files.items()}
    graph = {}
    for path, text in tree.items():
        if not path.endswith(".py"):  # Of Cython, only the import lines are Python.
            text = "\n".join(re.findall(r"^ *((?:from \S+ )?import (?:\([^)]*\)|.*))", text, re.M))
        package, names = ".".join(("kvflow", *Path(path).parent.parts)), []
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                named = (f"{base}.{alias.name}" for alias in node.names)
                names += [name if name in modules else base for name in named]
        graph[path] = {modules[name] for name in names if name in modules}
    return graph


def includes(tree):
    graph = {}
    for path, text in tree.items():
        names = re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', text, re.M)
        beside = (Path("/", path).parent.joinpath(name).resolve().as_posix()[1:] for name in names)
        graph[path] = {*names, *beside} & tree.keys()
    return graph


def place_of(path, layers):
    """Its row and its part. A part that is named by file wins over its folder, and a name over a pattern."""
    top, slash, _ = path.partition("/")
    matches = [
        (row, part)
        for row, parts in enumerate(layers)
        for part in parts
        if part == top + slash or (part.count("/") == path.count("/") and fnmatchcase(path, part))
    ]
    return max(matches, key=lambda match: len(match[1]), default=None)


def misdirections(graph, layers):
    places = {path: place_of(path, layers) for path in graph}
    for path, targets in graph.items():
        if not places[path]:
            yield f"{path} has no place in the table"
            continue
        row, part = places[path]
        for target in sorted(filter(places.get, targets)):
            its_row, its_part = places[target]
            if its_row < row:
                yield f"{path} reaches up to {target}"
            elif its_row == row and its_part != part and part.endswith("/"):
                yield f"{path} reaches across to {target}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "a cycle: " + ", ".join(sorted(set(error.args[1])))


def python_faults(tree):
    graph = imports(tree)
    graph.get(ANNOTATION_ONLY[0], set()).discard(ANNOTATION_ONLY[1])
    below = [
        path for path in graph if path.startswith("engine/") and FACADE in graph[path] and path != LOWLEVEL
    ]
    return [*misdirections(graph, PYTHON), *(f"{path} imports Engine from below" for path in below)]


def native_faults(tree):
    bound = [path for path, text in tree.items() if re.search(r"#\s*include.*\bPython\.h", text)]
    graph = includes(tree)
    intrusions = [
        f"{path} reaches into {folder[0]}"
        for path, targets in graph.items()
        for target in sorted(targets)
        if (folder := re.match(r"backends/\w+/", target)) and not path.startswith(folder[0])
    ]
    return [*misdirections(graph, NATIVE), *intrusions, *(f"{path} includes Python.h" for path in bound)]


def test_imports_point_down():
    assert python_faults(python_sources()) == []


def test_includes_point_down_and_leave_python_out():
    assert native_faults(native_sources()) == []


def test_the_tables_name_only_what_exists():
    for tree, layers in (python_sources(), PYTHON), (native_sources(), NATIVE):
        used = {place[1] for path in tree if (place := place_of(path, layers))}
        assert used == {part for parts in layers for part in parts}


def test_the_one_exception_is_for_annotations():
    path, target = ANNOTATION_ONLY
    tree = python_sources()
    assert target in imports(tree)[path]
    tree[path] = re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "", tree[path])
    assert target not in imports(tree)[path]


@pytest.mark.parametrize(
    ("path", "text", "fault"),
    [
        ("store/a.py", "from ..engine.engine import Engine", None),
        ("memory/a.py", "from ..engine import parts", "reaches up to engine/parts.py"),
        ("memory/a.py", "def f():\n  import kvflow.engine.parts", "reaches up to engine/parts.py"),
        ("memory/a.py", "if TYPE_CHECKING:\n  from ..engine.parts import P", "reaches up to engine/parts.py"),
        ("_native/a.pxi", "cdef f():\n  from kvflow.engine import parts", "reaches up to engine/parts.py"),
        ("control/a.py", "from kvflow import Engine", "reaches up to __init__.py"),
        ("group/a.py", "from ..store.node import Node", "reaches across to store/node.py"),
        ("engine/a.py", "from .engine import Engine", "imports Engine from below"),
        ("store/index.py", "from . import node", "a cycle: store/index.py, store/node.py"),
        ("extras/a.py", "", "has no place in the table"),
        ("_extras/a.py", "", "has no place in the table"),
        ("extras.py", "", "has no place in the table"),
    ],
)
def test_a_wrong_import_is_found(path, text, fault):
    tree = {"__init__.py": "", FACADE: "from . import parts", "engine/parts.py": ""}
    tree |= {"store/node.py": "from .index import Index", "store/index.py": "", path: text}
    assert [found.removeprefix(f"{path} ") for found in python_faults(tree)] == ([fault] if fault else [])


@pytest.mark.parametrize(
    ("path", "text", "fault"),
    [
        ("engine/a.h", '#include "staging/pool.h"', None),
        ("host/a.h", '#include "staging/pool.h"', "reaches up to staging/pool.h"),
        ("core/a.cpp", '#include "../staging/pool.h"', "reaches up to staging/pool.h"),
        ("handoff/a.h", "#include <staging/pool.h>", "reaches across to staging/pool.h"),
        ("staging/leg.h", '#include "pool.h"', "a cycle: staging/leg.h, staging/pool.h"),
        ("backends/tcp/a.h", '#include "backends/tcp/lane.h"', None),
        ("backends/rdma/a.h", '#include "backends/tcp/lane.h"', "reaches into backends/tcp/"),
        ("engine/a.h", '#include "backends/tcp/lane.h"', "reaches into backends/tcp/"),
        ("core/a.h", "#include <Python.h>", "includes Python.h"),
        ("gpu/a.h", "", "has no place in the table"),
    ],
)
def test_a_wrong_include_is_found(path, text, fault):
    tree = {
        "staging/pool.h": '#include "staging/leg.h"',
        "staging/leg.h": "",
        "backends/tcp/lane.h": "",
        path: text,
    }
    assert [found.removeprefix(f"{path} ") for found in native_faults(tree)] == ([fault] if fault else [])

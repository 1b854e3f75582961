"""docs/api.md lists exactly what is public, so that nothing is promised or withdrawn by accident."""

import argparse
import ast
import dataclasses
import inspect
import re
import sys
from pathlib import Path

import pytest

import kvflow
import kvflow.proxy
from kvflow import blocking
from kvflow.cli import main
from kvflow.integrations.vllm.options import Options

DOCS = Path(__file__).parents[2] / "docs"
PACKAGE = Path(kvflow.__file__).parent
# Only kvflow makes these, so their constructors are private.
GIVEN = {"Cache", "Call", "Layout", "Offer", "Peer", "Region", "Reservation", "Selection", "Transfer"}


def rows(heading, page="api.md"):
    """For each row of the tables under a heading, the code spans in each of its cells."""
    text = (DOCS / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = (line for line in text.splitlines() if line.startswith("| `"))
    return [[re.findall("`(.*?)`", cell) for cell in line.split("|")[1:]] for line in lines]


def listed(heading, page="api.md"):
    return {span for row in rows(heading, page) for span in row[0]}


def exported(module):
    return {name: value for name in module.__all__ if not inspect.ismodule(value := getattr(module, name))}


def members(kind):
    """Those that kvflow gives a class and its instances, less any that a public base or protocol explains."""
    bases = [base for base in kind.__mro__[1:] if base in exported(kvflow).values() or foreign(base)]
    names = set()
    for owner in kind.__mro__:
        if owner not in bases:
            names |= {*vars(owner), *inspect.get_annotations(owner), *assigned(owner)}
    names -= {name for base in bases for name in dir(base)}
    return {name: getattr(kind, name, None) for name in names if not name.startswith("_")}


def foreign(kind):
    return kind.__module__.partition(".")[0] not in ("kvflow", __name__.partition(".")[0])


def assigned(kind):
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and ast.unparse(node.value) == "self":
            yield node.attr


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    bare = [each for each in bare if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def spelled(name, value):
    """As a caller writes it."""
    if inspect.isclass(value):
        if name in GIVEN or issubclass(value, Exception):
            return "await " * hasattr(value, "__await__") + name
        entered = "async with " * hasattr(value, "__aenter__") + "with " * hasattr(value, "__enter__")
        return entered + name + parameters(value)
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return name
    inner = inspect.unwrap(value)
    awaited = inspect.iscoroutinefunction(inner) or "Coroutine[" in str(inner.__annotations__.get("return"))
    return "async with " * inspect.isasyncgenfunction(inner) + "await " * awaited + name + parameters(value)


def entries(names):
    for name, value in names.items():
        yield name, value
        if inspect.isclass(value):
            yield from ((f"{name}.{key}", member) for key, member in members(value).items())


def surface(names):
    return {spelled(*entry) for entry in entries(names)}


def undocumented(names):
    for name, value in entries(names):
        if inspect.isclass(value):
            if not value.__doc__ or value.__doc__.startswith(f"{name}("):  # as a dataclass makes one up
                yield name
        elif (inspect.isfunction(value) or inspect.ismethod(value)) and not value.__doc__:
            yield name


def names_in(path):
    """Read, not imported: some layers need torch."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return set(ast.literal_eval(node.value))
    return set()


def flags(parser):
    return {
        f"{flag}={action.default}" if action.default and action.nargs != 0 else flag
        for action in parser._actions
        for flag in action.option_strings or [action.dest.upper()]
        if action.dest not in ("help", "command")
    }


@pytest.mark.parametrize("module", [kvflow, kvflow.proxy], ids=lambda module: module.__name__)
def test_the_page_has_every_name_member_and_parameter(module):
    assert surface(exported(module)) == listed(f"`{module.__name__}`")


def test_the_blocking_twins_differ_only_as_the_page_says():
    def plain(spans):
        return {span.removeprefix("await ").removeprefix("async ") for span in spans}

    twins = {name: value for name, value in exported(kvflow).items() if name in blocking.__all__}
    assert plain(surface(exported(blocking))) == plain(surface(twins)) | listed("`kvflow.blocking`")


def test_the_page_has_the_other_modules_names():
    found = {}
    for path in [*PACKAGE.glob("compat/**/*.py"), *PACKAGE.glob("integrations/**/*.py")]:
        module = ".".join(("kvflow", *path.relative_to(PACKAGE).with_suffix("").parts))
        if "._" not in (module := module.removesuffix(".__init__")) and (names := names_in(path)):
            found[module] = names
    assert found == {module: set(names) for (module,), names, *_ in rows("Other projects' interfaces")}


def test_the_page_has_every_command_and_flag(monkeypatch):
    def parser_for(*argv):
        with pytest.raises(SystemExit) as stopped:
            main(argv)
        return stopped.value.code

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda parser, _: sys.exit(parser))
    top = parser_for()
    (commands,) = (action.choices for action in top._actions if action.dest == "command")
    found = {"kvflow": flags(top)} | {f"kvflow {name}": flags(parser_for(name)) for name in commands}
    assert found == {command: set(spans) for (command,), spans, *_ in rows("Commands")}


def test_the_connectors_options_are_documented():
    assert {field.name for field in dataclasses.fields(Options)} == listed("Options", "vllm.md")


def test_the_errors_have_their_documented_bases():
    errors = {name: value for name, value in exported(kvflow).items() if name.endswith("Error")}
    found = {name: {base.__name__ for base in error.__bases__} for name, error in errors.items()}
    del found["KVFlowError"]
    documented = {name: set(bases) for (name,), bases, *_ in rows("Errors", "engine.md")}
    assert {name: bases - {"KVFlowError"} for name, bases in found.items()} == documented
    assert all(issubclass(error, kvflow.KVFlowError) for error in errors.values())


def test_public_classes_and_functions_have_docstrings():
    assert list(undocumented(exported(kvflow) | exported(kvflow.proxy))) == []
    # A twin's methods are explained by the asyncio class that its own docstring names.
    explained = dict(entries(exported(kvflow)))
    assert [
        name for name in undocumented(exported(blocking)) if "." not in name or name not in explained
    ] == []


class MadeUp:
    def __init__(self, size=1):
        self.size, self._hidden = size, 0

    async def grow(self, by, *, unit="B"):
        self.grown = by, unit


def test_it_sees_attributes_parameters_and_missing_docstrings():
    spans = {"MadeUp(size=1)", "MadeUp.size", "MadeUp.grown", 'await MadeUp.grow(by, *, unit="B")'}
    assert surface({"MadeUp": MadeUp}) == spans
    assert list(undocumented({"MadeUp": MadeUp})) == ["MadeUp", "MadeUp.grow"]

"""Compares our calls' parameters with the originals', which pybind11 gives only in docstrings."""

import ast
import inspect
import re

import pytest


def declared(doc):
    """Each parameter's name, and its default as text or ""."""
    listed = doc.partition("(")[2].partition(") ->")[0]
    return re.findall(r"(\*args|\w+)(?:: [^=,]+)?(?: = ([^,]+))?(?:, |$)", listed)


def parameters(call):
    """Of a call of either kind, as `["name", "name=default"]`. Nameless ones are `argN`."""
    if inspect.isfunction(call):
        found = [
            f"arg{index}" if each.kind is each.POSITIONAL_ONLY else str(each.replace(annotation=each.empty))
            for index, each in enumerate(inspect.signature(call).parameters.values(), -1)
        ]
    else:
        found = [f"{name}={default}" if default else name for name, default in declared(call.__doc__)]
    return [each for each in found if each not in ("self", "arg-1")]


def assert_absent(owner, name, why=""):
    """Each way that engines probe finds nothing, and asking for it says why."""
    assert not hasattr(owner, name) and name not in dir(owner)
    assert inspect.getattr_static(owner, name, None) is None
    with pytest.raises(NotImplementedError, match=f"kvflow does not support {name}: .*{why}"):
        getattr(owner, name)


def assert_same_parameters(ours, doc):
    """Names, order and plain defaults. Ours may have more defaults."""
    theirs, own = declared(doc), inspect.signature(ours).parameters.values()
    assert len(theirs) == len(own), doc
    for (name, default), parameter in zip(theirs, own, strict=True):
        assert name == parameter.name or re.fullmatch(r"\*args|arg\d", name), doc
        if default:  # A default configuration is None here.
            assert parameter.default == (None if default[0] == "<" else ast.literal_eval(default)), doc

"""Pickled messages between a test and its child, functions written in the test included."""

import builtins
import dis
import importlib
import io
import marshal
import pickle
import types


def _global_names(code):
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _rebuild(code, names, defaults, keyword_defaults, captured):
    closure = tuple(types.CellType(value) for value in captured)
    function = types.FunctionType(
        marshal.loads(code), names | {"__builtins__": builtins}, None, defaults, closure
    )
    function.__kwdefaults__ = keyword_defaults
    return function


class _Pickler(pickle.Pickler):
    """Sends a test's functions by value, so lambdas and closures work and the child imports no test."""

    def reducer_override(self, value):
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.FunctionType) and (
            value.__module__.rpartition(".")[2].startswith("test_") or "<" in value.__qualname__
        ):
            code, scope = value.__code__, value.__globals__
            names = {name: scope[name] for name in ("__name__", *_global_names(code)) if name in scope}
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return _rebuild, (marshal.dumps(code), names, value.__defaults__, value.__kwdefaults__, captured)
        return NotImplemented


def encode(value):
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.tell().to_bytes(8, "little") + buffer.getvalue()


async def receive(reader):
    """The next message, or None once the other end has gone."""
    try:
        nbytes = int.from_bytes(await reader.readexactly(8), "little")
        return pickle.loads(await reader.readexactly(nbytes))
    except (EOFError, ConnectionError):
        return None

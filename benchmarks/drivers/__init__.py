"""One module for each library, or for each way of using kvflow.

A module defines `Driver`, a subclass of `base.BaseDriver`. For the barrier workload it also defines
`Rank(rank, size)`, with the `join` and `collectives` of `kvflow.cli.harness.engine.Rank`.
"""

from importlib import import_module


def load(module: str, compat: bool, name: str, *args: object) -> object:
    if compat:
        import_module("kvflow.compat").install()
    return getattr(import_module(f"{__name__}.{module}"), name)(*args)

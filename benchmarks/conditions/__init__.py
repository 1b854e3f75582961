"""What a row can be run under. The row `kvflow-tcp@one-core` is `kvflow-tcp` under `one-core`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from benchmarks.conditions import cpu, network
from benchmarks.conditions.stage import Stage

CONDITIONS: dict[str, Callable[[], AbstractContextManager[Stage]]] = {
    "": partial(nullcontext, Stage()),
    "small-pages": partial(nullcontext, Stage({"thp": "0"})),
    "torch": partial(nullcontext, Stage({"memory": "torch"})),
    "one-core": cpu.one_core,
    "quota": cpu.quota,
    "veth": network.veth,
    "delay": network.delay,
}

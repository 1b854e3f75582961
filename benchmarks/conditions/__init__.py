"""What a row can be run under. The row `kvflow-tcp@one-core` is `kvflow-tcp` under `one-core`.

`small-pages` sets PR_SET_THP_DISABLE in both processes. With `torch`, each pool is one plain `torch.empty`
tensor, with the alignment and the pages that torch gives it. A condition that the machine or the user's
rights do not allow is reported as not run, and does not change the exit status.
"""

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

"""Hooks into SGLang's own functions, and the versions that they fit."""

import functools
from collections.abc import Callable
from typing import Any

from ...errors import InvalidArgumentError

# SGLang's schedulers use more of a back end than its base classes declare, and that changes between series.
_SERIES = "1.0."


def check_version() -> None:
    from sglang import __version__

    if not __version__.startswith(_SERIES):
        raise InvalidArgumentError(
            f"kvflow's back ends fit SGLang {_SERIES}x, and this is {__version__}; install that, or run "
            "SGLang's mooncake back end on kvflow.compat"
        )


@functools.cache
def hook(target: str, around: Callable[..., Any]) -> None:
    """From now on, `around` is called in the place of `target`, with it as its first argument."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(target, around, HookType.AROUND)


def hook_now(target: str, around: Callable[..., Any]) -> None:
    """For hooks that only a server which has chosen kvflow gets."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    hook(target, around)
    HookRegistry.apply_hooks()

"""A plug-in that times whichever transfer back end an SGLang scheduler runs. A flush writes what it found."""

import functools
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvflow.integrations.sglang import plugin

FOLDER_VARIABLE = "PROBE_FOLDER"
_CALLS = "__init__", "init", "pop_decode_prefix_len", "send", "send_metadata", "get_transfer_metric", "clear"


class _Findings:
    def __init__(self) -> None:
        self.last_chunks: dict[int, float] = {}  # By room.
        self.first_steps: dict[int, float] = {}
        self.call_seconds = 0.0
        self.began = _other_threads_seconds()


def _other_threads_seconds() -> float:
    return time.process_time() - time.thread_time()


_found = _Findings()


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    plugin.register()  # First, so that its classes are timed too.
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    HookRegistry.register("sglang.srt.disaggregation.utils.get_kv_class", _class_found, HookType.AFTER)
    HookRegistry.register(f"{scheduler}.run_batch", _stepping, HookType.BEFORE)
    HookRegistry.register(f"{scheduler}.flush_cache", _flushing, HookType.BEFORE)


def _class_found(found: type, backend: Any, kind: Any) -> type:
    return _timed_class(found) if kind.value in ("sender", "receiver") and backend.value != "fake" else found


@functools.cache
def _timed_class(original: type) -> type:
    """Polls are left out: an idle scheduler makes as many as it has time for."""
    timed = {name: _timed(name, getattr(original, name)) for name in _CALLS if hasattr(original, name)}
    return type(original.__name__, (original,), timed)


def _timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, *arguments: Any, **named: Any) -> Any:
        if name == "send":
            _found.last_chunks[self.bootstrap_room] = time.monotonic()
        began = time.thread_time()
        result = method(self, *arguments, **named)
        if threading.current_thread() is threading.main_thread():
            _found.call_seconds += time.thread_time() - began
        return result

    return call


def _stepping(scheduler: Any, batch: Any, *_: object, **__: object) -> None:
    if batch.forward_mode.is_decode():
        for request in batch.reqs:
            _found.first_steps.setdefault(request.bootstrap_room, time.monotonic())


def _flushing(scheduler: Any, *_: object, **__: object) -> None:
    global _found
    figures = vars(_found) | {"thread_seconds": _other_threads_seconds() - _found.began}
    Path(os.environ[FOLDER_VARIABLE], f"{scheduler.disaggregation_mode.value}.json").write_text(
        json.dumps(figures)
    )
    _found = _Findings()

"""Makes vLLM end one request with an error.

Its connector interface has no call for that: a failed load is recomputed for all requests or for none, and
the client is told no cause. But its scheduler has a list of waiting requests to fail after the current step,
which it keeps for grammars that do not compile.
"""

import inspect
from typing import Any

from .refusals import Refusal

_PENDING = "grammar_compile_error_reqs"


def calling_scheduler() -> Any:
    """The scheduler of vLLM's that is making the connector, or None if no caller has that list."""
    frame = inspect.currentframe()
    while frame and not _is_scheduler(frame.f_locals.get("self")):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _is_scheduler(caller: object) -> bool:
    # The list is set only after the connector has been made, so look for its name in the constructors.
    constructors = (getattr(vars(kind).get("__init__"), "__code__", None) for kind in type(caller).__mro__)
    return any(code and _PENDING in code.co_names for code in constructors)


def refuse(scheduler: Any, request: Any, refusal: Refusal) -> None:
    pending = getattr(scheduler, _PENDING)
    if isinstance(pending, set):  # 0.27, whose errors have no message.
        pending.add(request.request_id)
        return
    from vllm.outputs import RequestError

    code = "validation_error" if refusal.status == 400 else "kv_transfer_error"
    pending[request.request_id] = RequestError(code, refusal.message, retryable=refusal.retryable)
    # With a limit, as for prompt logprobs, vLLM would not let the connector hold the request back meanwhile.
    request.prefix_cache_hit_limit = None

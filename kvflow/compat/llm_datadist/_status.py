"""Status codes, and the exception that carries one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import TypeVar

from ... import errors
from .._failures import code_for

T = TypeVar("T")


class NamedInt(IntEnum):
    """Prints as `Class.NAME`, where an IntEnum prints its number."""

    __str__ = Enum.__str__


class LLMStatusCode(NamedInt):
    LLM_SUCCESS = 0
    LLM_FAILED = 0xFFFFFFFF
    LLM_UNKNOWN_ERROR = -1
    LLM_DEVICE_MEM_ERROR = 507053
    LLM_SUSPECT_REMOTE_ERROR = 507057
    LLM_WAIT_PROCESS_TIMEOUT = 0x5010B001
    LLM_KV_CACHE_NOT_EXIST = 0x5010B002
    LLM_REPEAT_REQUEST = 0x5010B003
    LLM_REQUEST_ALREADY_COMPLETED = 0x5010B004
    LLM_PARAM_INVALID = 0x5010B005
    LLM_ENGINE_FINALIZED = 0x5010B006
    LLM_NOT_YET_LINK = 0x5010B007
    LLM_ALREADY_LINK = 0x5010B008
    LLM_LINK_FAILED = 0x5010B009
    LLM_UNLINK_FAILED = 0x5010B00A
    LLM_NOTIFY_PROMPT_UNLINK_FAILED = 0x5010B00B
    LLM_CLUSTER_NUM_EXCEED_LIMIT = 0x5010B00C
    LLM_PROCESSING_LINK = 0x5010B00D
    LLM_DEVICE_OUT_OF_MEMORY = 0x5010B00E
    LLM_PREFIX_ALREADY_EXIST = 0x5010B00F
    LLM_PREFIX_NOT_EXIST = 0x5010B010
    LLM_SEQ_LENOVERLIMIT = 0x5010B011
    LLM_NO_FREE_BLOCK = 0x5010B012
    LLM_BLOCKS_OUT_OF_MEMORY = 0x5010B013
    LLM_EXIST_LINK = 0x5010B018
    LLM_FEATURE_NOT_ENABLED = 0x5010B019
    LLM_TIMEOUT = 0x5010B01A
    LLM_LINK_BUSY = 0x5010B01B
    LLM_OUT_OF_MEMORY = 0x5010B01C


class LLMException(RuntimeError):
    """A failed call. If kvflow raised an error, that is its `__cause__`."""

    def __init__(self, *args: object, status_code: LLMStatusCode = LLMStatusCode.LLM_FAILED) -> None:
        super().__init__(*args)
        self.status_code = status_code


@dataclass(frozen=True)
class Status:
    status: LLMStatusCode

    @property
    def status_code(self) -> LLMStatusCode:
        return self.status

    def is_ok(self) -> bool:
        return self.status == LLMStatusCode.LLM_SUCCESS


CODES: dict[type[errors.KVFlowError], LLMStatusCode] = {
    errors.KVFlowError: LLMStatusCode.LLM_FAILED,
    errors.InvalidArgumentError: LLMStatusCode.LLM_PARAM_INVALID,
    errors.AccessDeniedError: LLMStatusCode.LLM_PARAM_INVALID,
    errors.NotFoundError: LLMStatusCode.LLM_KV_CACHE_NOT_EXIST,
    errors.PeerLostError: LLMStatusCode.LLM_NOT_YET_LINK,
    errors.DeadlineError: LLMStatusCode.LLM_TIMEOUT,
    errors.CapacityError: LLMStatusCode.LLM_OUT_OF_MEMORY,
    errors.ClosedError: LLMStatusCode.LLM_ENGINE_FINALIZED,
}


def raises_llm_exceptions(cls: type[T]) -> type[T]:
    """Make each public method turn kvflow's errors into the original's."""

    def translated(name: str, method: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(method)
        def call(*args: object, **kwargs: object) -> object:
            try:
                return method(*args, **kwargs)
            except errors.KVFlowError as error:
                code = code_for(name, error, CODES)
                raise LLMException(f"{name} failed with {code}: {error}", status_code=code) from error

        return call

    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            setattr(cls, name, translated(name, method))
    return cls

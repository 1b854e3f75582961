"""What a sender and a receiver share: SGLang polls them, while a task does their work."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from ... import blocking
from ..._util.log import log
from ...errors import KVFlowError
from .messages import Failure
from .node import Node

FAILED, BOOTSTRAPPING, WAITING_FOR_INPUT, TRANSFERRING, SUCCESS = range(5)  # SGLang's `KVPoll`.
_ELSEWHERE = "it failed on another rank"
_SECONDS_FOR_THE_CAUSE = 1


class HandoffError(Exception):
    """`is_from_another_rank` keeps SGLang from logging what that rank has logged."""

    def __init__(self, cause: str | None) -> None:
        super().__init__(cause or _ELSEWHERE)
        self.is_from_another_rank = cause is None


class Polled:
    """SGLang frees a request's pages after `failure_exception` or `clear`. Both return once that is safe.

    Public methods are for the scheduler's thread, except `fail`, which is for any.
    """

    def __init__(self, node: Node, room: int) -> None:
        self.bootstrap_room = room
        self._node = node
        self._state = BOOTSTRAPPING
        self._failure: Failure | None = None
        self._uses_memory = False
        self._call: blocking.Call[None] | None = None

    def fail(self, cause: str, aborted: bool = False) -> None:
        """The first cause counts."""
        if self._failure is None:
            self._failure = Failure(cause, aborted)
            if self._call:
                self._call.cancel()

    def poll(self) -> int:
        return self._state if self._failure is None else FAILED

    def abort(self) -> None:
        self.fail("the request was aborted", aborted=True)

    def failed_by_requested_abort(self) -> bool:
        return self._failure is not None and self._failure.aborted

    def failure_exception(self) -> None:
        cause = self._failure.cause if self._failure else None
        self._stop(_ELSEWHERE)
        raise HandoffError(cause)

    def clear(self) -> None:
        if self.poll() != SUCCESS:
            self._stop("the request has ended")

    @property
    def _counts_as_failure(self) -> bool:
        """An abort does not. Another rank's failure is counted there."""
        return self._failure is not None and not self._failure.aborted and self._failure.cause != _ELSEWHERE

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._call = self._node.post(self._run(work))
        if self._failure is not None:
            self._call.cancel()

    def _stop(self, cause: str) -> None:
        self.fail(cause)
        if self._call and self._uses_memory:
            with contextlib.suppress(asyncio.CancelledError, KVFlowError):
                self._call.result()

    async def _run(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except asyncio.CancelledError:
            self.fail("its engine has closed")
        except KVFlowError as error:
            self.fail(str(error))
        except Exception as error:
            log.exception("The hand-off of room %d failed", self.bootstrap_room)
            self.fail(repr(error))
        self._ended()

    async def _wait_for_the_cause(self) -> None:
        """The other side ends a transfer first, and then says why, which cancels this."""
        await asyncio.sleep(_SECONDS_FOR_THE_CAUSE)

    def _ended(self) -> None:
        """On the loop, once nothing touches the request's memory."""
        raise NotImplementedError

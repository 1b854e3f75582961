"""Event loops, in a process that may have no descriptors for one."""

import asyncio
import contextlib
import os

import uvloop

from ..errors import CapacityError

_DESCRIPTORS_OF_A_LOOP = 12


def new_loop() -> asyncio.AbstractEventLoop:
    try:
        # Tried beforehand, since libuv aborts the process if it runs out at the wrong step.
        with contextlib.ExitStack() as trial:
            for _ in range(_DESCRIPTORS_OF_A_LOOP):
                trial.callback(os.close, os.eventfd(0))
        return uvloop.new_event_loop()
    except OSError as error:
        raise CapacityError(f"cannot start an event loop: {error.strerror}; see `ulimit -n`") from error

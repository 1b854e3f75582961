"""What the Python targets share. An input is a byte that chooses a case, and what that case is to parse."""

import asyncio
import contextlib
import logging
from unittest import mock

from kvflow import PeerLostError
from kvflow.control.connection import Connection

NO_DIALS = "fuzzers dial nothing"


class Target:
    """`stage` is an async context manager, whose value each case is given before its bytes."""

    def __init__(self, stage=contextlib.nullcontext):
        self.cases = []
        self._stage = stage

    def case(self, seeds, *, raises=()):
        """Add an async function. It may raise only `raises`, and for what `seeds(stage)` gives, nothing."""

        def add(function):
            function.seeds, function.raises = seeds, raises
            self.cases.append(function)
            return function

        return add

    @contextlib.contextmanager
    def running(self):
        # Inputs name addresses, and none may be dialled.
        offline = mock.patch.object(Connection, "dial", side_effect=PeerLostError(NO_DIALS))
        quiet = mock.patch.object(logging.Logger, "isEnabledFor", lambda *_: False)
        with offline, quiet, asyncio.Runner() as runner:
            self._loop, self._unhandled = runner.get_loop(), []
            self._loop.set_exception_handler(lambda _, context: self._unhandled.append(context))
            stack = contextlib.AsyncExitStack()
            self._staged = runner.run(stack.enter_async_context(self._stage()))
            try:
                yield self
            finally:
                runner.run(stack.aclose())

    def seeds(self, case):
        """A seed that is refused would leave all that lies behind the refusal unfuzzed."""
        for seed in case.seeds(self._staged):
            self._run(case, seed)
            yield bytes([self.cases.index(case)]) + seed

    def play(self, data):
        if data:
            case = self.cases[data[0] % len(self.cases)]
            with contextlib.suppress(*case.raises):
                self._run(case, data[1:])

    def _run(self, case, data):
        try:
            self._loop.run_until_complete(case(self._staged, data))
        finally:
            if self._unhandled:
                context, self._unhandled = self._unhandled[0], []
                raise AssertionError(context["message"]) from context.get("exception")

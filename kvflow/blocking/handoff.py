"""The blocking twins of `kvflow.Offer` and `kvflow.Reservation`."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec

from ..engine.handoff.handles import Offer as AsyncOffer
from ..engine.handoff.handles import Reservation as AsyncReservation
from ..engine.lowlevel import Lease, Outcome
from ..errors import ClosedError
from .runner import Runner, twin

P = ParamSpec("P")


def _ending(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, Outcome]],
) -> Callable[Concatenate[Any, P], Outcome]:
    """A twin that still answers once the engine has closed, since that has ended the lease."""
    on_the_loop = twin(method)

    @functools.wraps(on_the_loop)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Outcome:
        try:
            return on_the_loop(self, *args, **kwargs)
        except ClosedError:
            if self.outcome is None:
                raise
        try:
            method(self._inner, *args, **kwargs).send(None)
        except StopIteration as returned:
            outcome: Outcome = returned.value
        return outcome

    return call


class _Lease:
    def __init__(self, runner: Runner, inner: Lease) -> None:
        self.ticket = inner.ticket
        self._runner = runner
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def outcome(self) -> Outcome | None:
        """None until the end, and then fixed. Reading it never waits, so a scheduler can poll it."""
        return self._inner.outcome

    renew = twin(Lease.renew)
    revoke = _ending(Lease.revoke)


class Offer(_Lease):
    """`kvflow.Offer`, with `wait()` in the place of `await`."""

    wait = _ending(AsyncOffer.wait)


class Reservation(_Lease):
    """`kvflow.Reservation`, with `wait()` in the place of `await`."""

    wait = _ending(AsyncReservation.wait)
    layer = twin(AsyncReservation.layer)

"""The blocking twins of `kvflow.Offer` and `kvflow.Reservation`."""

import functools
from typing import Any, ParamSpec, TypeVar

from ..engine.handoff.handles import Offer as AsyncOffer
from ..engine.handoff.handles import Reservation as AsyncReservation
from ..engine.lowlevel import Lease, Outcome, ordered
from ..errors import ClosedError
from .runner import Runner
from .threaded import AsyncMethod, Method, blocking, sync_twin, twin

P = ParamSpec("P")
L = TypeVar("L", bound="_Lease")


def issuing(method: Method[P, Lease], kind: type[L]) -> Method[P, L]:
    """The twin of `Engine.offer` or `Engine.reserve`."""

    @ordered
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> L:
        return kind(self._runner, method(self._inner, *args, **kwargs))

    return blocking(call, undo=lambda _, lease: lease.revoke())


def _ending(method: AsyncMethod[P, Outcome]) -> Method[P, Outcome]:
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

    renew = sync_twin(Lease.renew)
    revoke = _ending(Lease.revoke)


class Offer(_Lease):
    """`kvflow.Offer`, with `wait()` in the place of `await`."""

    wait = _ending(AsyncOffer.wait)


class Reservation(_Lease):
    """`kvflow.Reservation`, with `wait()` in the place of `await`."""

    wait = _ending(AsyncReservation.wait)
    layer = twin(AsyncReservation.layer)

"""The blocking twins of `kvflow.Offer` and `kvflow.Reservation`."""

from ..engine.handoff import handles
from .runner import Runner, twin


class _Lease:
    def __init__(self, runner: Runner, inner: handles.Lease) -> None:
        self.ticket = inner.ticket
        self._runner = runner
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def outcome(self) -> handles.Outcome | None:
        """None until the end, and then fixed. Reading it never waits, so a scheduler can poll it."""
        return self._inner.outcome

    renew = twin(handles.Lease.renew)
    revoke = twin(handles.Lease.revoke)


class Offer(_Lease):
    """`kvflow.Offer`, with `wait()` in the place of `await`."""

    wait = twin(handles.Offer.wait)


class Reservation(_Lease):
    """`kvflow.Reservation`, with `wait()` in the place of `await`."""

    wait = twin(handles.Reservation.wait)
    layer = twin(handles.Reservation.layer)

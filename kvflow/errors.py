"""The errors that kvflow raises."""

from typing import Self

from ._util.redaction import redacted


class KVFlowError(Exception):
    """The root of all kvflow's errors.

    `peer` and `name` are the peer and the cache or region that the failed call was about, if any.
    `__cause__` is the underlying error, such as an OSError, if there is one. Tickets and passwords are taken
    out of the message. Catch errors by their class, since the words may change.
    """

    peer: str | None = None
    name: str | None = None

    def __init__(self, *args: object) -> None:
        # Applications log these, and a message may quote whatever was passed.
        super().__init__(*(redacted(arg) if isinstance(arg, str) else arg for arg in args))

    def _during(self, doing: str, *, peer: str | None = None, name: str | None = None) -> Self:
        """A copy that says what was being done. It takes this error's place, and keeps its cause.

        In an `except` block, raise it `from error.__cause__`. `from None` would drop the cause, and
        `from error` would print the same message twice.
        """
        error = type(self)(f"{doing}: {self}")
        error.peer, error.name, error.__cause__ = peer, name, self.__cause__
        return error


class InvalidArgumentError(KVFlowError, ValueError):
    """The call was wrong, and nothing moved. Fix the call: the same one would fail again."""


class NotFoundError(KVFlowError, LookupError):
    """No such name is registered, or the handle's registration has ended. Look the name up again."""


class AccessDeniedError(KVFlowError, PermissionError):
    """The secret or password is wrong, the OS users differ with no secret, or the memory forbids this use."""


class ExpiredError(KVFlowError):
    """The offer or the reservation has ended, so its ticket will never work again."""


class PeerLostError(KVFlowError, ConnectionError):
    """The peer died, fell silent, was unlinked or aborted the call. The next `link` may work.

    A transfer's destination may be partly written.
    """


class ProtocolError(PeerLostError):
    """The other end speaks another version of the protocol, is not kvflow, or sent something malformed.

    Unlike for a plain PeerLostError, `link` does not dial again.
    """


class DeadlineError(KVFlowError, TimeoutError):
    """The call's time ran out, and its work has stopped. A transfer's destination may be partly written."""


class CapacityError(KVFlowError):
    """A limit was reached, such as a mailbox's, memory or descriptors. It may clear in time."""


class DeviceError(KVFlowError):
    """A device failed, or cannot be used."""


class ClosedError(KVFlowError, RuntimeError):
    """The engine, store, group or registry is not started, is closed, or belongs to the parent of a fork."""


# In the order of `Code` in _native/core/status.h. These numbers travel on the wire.
_BY_CODE: dict[int, type[KVFlowError]] = {
    1: InvalidArgumentError,
    2: NotFoundError,
    3: AccessDeniedError,
    4: ExpiredError,
    5: PeerLostError,
    6: DeadlineError,
    7: CapacityError,
    8: DeviceError,
    9: ProtocolError,
    10: ClosedError,
}
_CODES = {kind: code for code, kind in _BY_CODE.items()}


def _error_for(code: int, text: str) -> KVFlowError:
    return _BY_CODE.get(code, ProtocolError)(text)


def _code_of(error: KVFlowError) -> int:
    return _CODES[type(error)]

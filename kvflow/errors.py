"""The errors that kvflow raises."""

from typing import Self

from ._util.redaction import redacted


class KVFlowError(Exception):
    """The root of all kvflow's errors.

    `peer` and `name` are the peer and the cache or region that the failed call was about, if any.
    """

    peer: str | None = None
    name: str | None = None

    def __init__(self, *args: object) -> None:
        # Applications log these, and a message may quote whatever was passed.
        super().__init__(*(redacted(arg) if isinstance(arg, str) else arg for arg in args))

    def _during(self, doing: str, *, peer: str | None = None, name: str | None = None) -> Self:
        error = type(self)(f"{doing}: {self}")
        error.peer, error.name = peer, name
        return error


class InvalidArgumentError(KVFlowError, ValueError):
    """The call was wrong, and nothing moved."""


class NotFoundError(KVFlowError, LookupError):
    """No such name is registered, or the handle's registration has ended."""


class AccessDeniedError(KVFlowError, PermissionError):
    """The secret is wrong, or the memory is not open to this use."""


class ExpiredError(KVFlowError):
    """The offer or the reservation has ended."""


class PeerLostError(KVFlowError, ConnectionError):
    """The peer died, fell silent or was unlinked. The next `link` may work."""


class ProtocolError(PeerLostError):
    """The other end speaks another version of the protocol, or is not kvflow."""


class DeadlineError(KVFlowError, TimeoutError):
    """The call's time ran out."""


class CapacityError(KVFlowError):
    """Something bounded is full: a mailbox, memory, or the process's descriptors."""


class DeviceError(KVFlowError):
    """A device failed, or cannot be used."""


class ClosedError(KVFlowError, RuntimeError):
    """The engine, store or group is not started, is closed, or belongs to the parent of a fork."""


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

"""The proxy's options, checked once."""

from dataclasses import dataclass, field

from ..control.secret import SecretLike, read_secret
from ..control.trust import Encrypt
from ..errors import InvalidArgumentError
from .urls import Role, Url


@dataclass(frozen=True, slots=True)
class Settings:
    given: tuple[tuple[Role, Url], ...]
    flow: str
    registry: str | None
    advertise: Url | None
    bootstrap_port: int
    max_in_flight: int
    max_body_nbytes: int
    max_retries: int
    retry_delay: float
    health_interval: float
    health_timeout: float
    max_waiting_checks: int | None
    worker_timeout: float
    drain_timeout: float
    drain_quiet: float
    min_prefill_tokens: int
    prefill_optional: bool
    access_log: str | None
    encrypt: Encrypt
    secret: SecretLike = field(repr=False)
    api_key: str | None = field(repr=False)
    admin_token: str | None = field(repr=False)
    worker_authorization: bytes = field(repr=False)  # A header line, or nothing.


def check_token(token: object, what: str) -> str | None:
    if token is None:
        return None
    if not (text := read_secret(token, what)).isprintable():
        raise InvalidArgumentError(f"{what} must be one line of text")
    return text

"""Reads the secret and the `insecure` switch, from arguments or the environment."""

import os

from .._util.switches import is_on
from .._util.text import unquoted
from ..errors import InvalidArgumentError


def read_secret(given: object, what: str) -> str:
    """A secret or a key, without the whitespace that a file or a shell leaves around it.

    Bytes that are not UTF-8 come back as surrogates, which `surrogateescape` encodes again.
    """
    if not isinstance(given, str | bytes):
        raise InvalidArgumentError(f"{what} must be text or bytes, not {type(given).__name__}")
    text = given if isinstance(given, str) else given.decode(errors="surrogateescape")
    # `KVFLOW_SECRET=""` in a file for `docker --env-file` gives the two quotes.
    if not unquoted(text := text.strip()):
        raise InvalidArgumentError(f"{what} is blank; give it a long random value, or leave it unset")
    return text


def secret_of(secret: str | bytes | None) -> bytes:
    """The secret that is given, or else KVFLOW_SECRET. It is empty if there is none."""
    what = "KVFLOW_SECRET" if secret is None else "secret"
    if (given := os.environ.get(what) if secret is None else secret) is None:
        return b""
    try:
        return read_secret(given, what).encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} is not valid text; give it as bytes") from None


def is_insecure(chosen: object) -> bool:
    return is_on(chosen, "insecure") or is_on(os.environ.get("KVFLOW_INSECURE"), "KVFLOW_INSECURE")


def may_serve_other_hosts(insecure: object = False) -> bool:
    """For a listener that takes its secret from the environment."""
    return bool(secret_of(None)) or is_insecure(insecure)

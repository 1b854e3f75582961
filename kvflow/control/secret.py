"""Reads the secret, from an argument, a file or the environment."""

import logging
import os
from collections.abc import Callable

from .._util.log import Throttle
from .._util.text import unquoted
from ..errors import InvalidArgumentError

SecretLike = str | bytes | os.PathLike[str] | None
# Gives those that are accepted now. The first is the one to dial with, and it is empty if there is no secret.
Secrets = Callable[[], tuple[bytes, ...]]

_MAX_FILE_NBYTES = 4096
# Each line of a file opens the door, so none may be a comment, or the short end of a wrapped line.
_MIN_LINE_NBYTES = 16


def secrets_of(secret: SecretLike) -> Secrets:
    """Those that are given, or else those of KVFLOW_SECRET or KVFLOW_SECRET_FILE."""
    if isinstance(secret, os.PathLike):
        return _SecretFile(secret)
    if secret is not None:
        return _Fixed(secret, "secret")
    text, path = os.environ.get("KVFLOW_SECRET"), os.environ.get("KVFLOW_SECRET_FILE")
    if path is None:
        return _Fixed(text, "KVFLOW_SECRET")
    if text is not None:
        raise InvalidArgumentError("KVFLOW_SECRET and KVFLOW_SECRET_FILE are both set; unset one")
    if not unquoted(path):
        raise InvalidArgumentError("KVFLOW_SECRET_FILE is blank; give it a file's path, or leave it unset")
    return _SecretFile(unquoted(path))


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


class _Fixed:
    def __init__(self, given: object, what: str) -> None:
        try:
            self._secret = b"" if given is None else read_secret(given, what).encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise InvalidArgumentError(f"{what} is not valid text; give it as bytes") from None

    def __call__(self) -> tuple[bytes, ...]:
        return (self._secret,)


class _SecretFile:
    """It is read for each handshake, so that a fleet can change its secret while it runs."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._secrets = self._read()
        self._warnings = Throttle(logging.WARNING)

    def __call__(self) -> tuple[bytes, ...]:
        try:
            self._secrets = self._read()
        except InvalidArgumentError as error:  # It may be in the middle of being rewritten.
            self._warnings.log("%s; the secrets that it last held stay in use", error)
        return self._secrets

    def _read(self) -> tuple[bytes, ...]:
        what = f"the secret file {self._path!r}"
        try:
            # A pipe could be read only once, and opening it would wait for a writer.
            if os.path.exists(self._path) and not os.path.isfile(self._path):
                raise InvalidArgumentError(f"{what} is not a regular file")
            with open(self._path, "rb") as file:
                content = file.read(_MAX_FILE_NBYTES + 1)
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {what}: {error.strerror}") from error
        lines = tuple(filter(None, map(bytes.strip, content.splitlines())))
        if len(content) > _MAX_FILE_NBYTES or len(lines) not in (1, 2):
            raise InvalidArgumentError(
                f"{what} must have one line, or two while the secret changes, in 4 KiB"
            )
        if any(len(line) < _MIN_LINE_NBYTES or line.startswith(b"#") for line in lines):
            raise InvalidArgumentError(
                f"each line of {what} must be a secret of {_MIN_LINE_NBYTES} characters or more, and not a "
                "comment; `openssl rand -hex 32` makes one"
            )
        return lines

"""Whom an end talks to, and whether it encrypts: its arguments, or else the environment."""

import os
from typing import Literal

from .._util.switches import is_on
from .._util.text import unquoted
from ..errors import InvalidArgumentError
from .secret import SecretLike, Secrets, secrets_of

Encrypt = bool | Literal["on", "off", "always"] | None


class Trust:
    def __init__(self, secret: SecretLike = None, insecure: object = False, encrypt: object = None) -> None:
        self.secrets: Secrets = secrets_of(secret)
        self.insecure = is_on(insecure, "insecure") or is_on(
            os.environ.get("KVFLOW_INSECURE"), "KVFLOW_INSECURE"
        )
        self.encrypt = encryption_of(encrypt)
        self.has_secret = any(self.secrets())  # A file's secrets change, but there always is one.
        # If not, it talks only to its own OS user, and listens only on loopback.
        self.serves_other_hosts = self.has_secret or self.insecure


def encryption_of(chosen: object) -> Literal["on", "off", "always"]:
    """What is chosen, or else KVFLOW_ENCRYPT."""
    what = "KVFLOW_ENCRYPT" if chosen is None else "encrypt"
    given = os.environ.get(what) if chosen is None else chosen
    if unquoted(str(given)).lower() == "always":
        return "always"
    try:
        return "on" if is_on(given, what, default=True) else "off"
    except InvalidArgumentError:
        raise InvalidArgumentError(f"{what} must be on, off or always, not {given!r:.80}") from None

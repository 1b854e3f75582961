"""The secret, and the user's word that none is needed, from arguments or the environment."""

import os

from ..errors import InvalidArgumentError


def secret_of(secret: str | bytes | None) -> bytes:
    if not isinstance(secret, str | bytes | None):
        raise InvalidArgumentError(f"secret must be text or bytes, not {type(secret).__name__}")
    return os.fsencode(os.environ.get("KVFLOW_SECRET", "") if secret is None else secret)


def is_insecure(chosen: object) -> bool:
    if chosen not in (True, False, None):
        raise InvalidArgumentError(f"insecure must be True or False, not {chosen!r}")
    return bool(chosen) or os.environ.get("KVFLOW_INSECURE", "").lower() in ("1", "true", "yes")

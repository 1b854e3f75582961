"""Checks what another process sent, before anything uses it."""

from typing import Annotated, Any

import msgspec

from ..errors import ProtocolError

# What the native code can take.
Whole = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Schema:
    """`form` is a type, with msgspec's constraints. Any other value raises a ProtocolError that names `what`.

    A Struct ignores fields that it does not know, which lets a later release add some. `check` is several
    times faster for a Struct or a NamedTuple than for `tuple[...]`, which msgspec analyses at each call.
    """

    def __init__(self, what: str, form: Any) -> None:
        self._what, self._form = what, form
        self._decode = msgspec.msgpack.Decoder(form).decode

    def unpack(self, packed: bytes) -> Any:
        """Decode msgpack, and check it."""
        try:
            return self._decode(packed)
        except (ValueError, RecursionError) as error:
            raise self.malformed(error) from None

    def check(self, value: object) -> Any:
        """Check a value that is already decoded, and give it as `form`."""
        try:
            return msgspec.convert(value, self._form, builtin_types=[bytes])
        except ValueError as error:
            raise self.malformed(error) from None

    def malformed(self, why: object) -> ProtocolError:
        return ProtocolError(f"{self._what} is malformed: {why!s:.200}")

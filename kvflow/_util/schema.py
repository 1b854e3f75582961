"""Values that another process sent, held to the shape that they must have before anything uses them."""

from typing import Annotated, Any

import msgspec

from ..errors import ProtocolError

# What the native code can take.
Whole = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Shape:
    """`form` is a type, with msgspec's constraints. Another value is a ProtocolError that names `what`."""

    def __init__(self, what: str, form: Any) -> None:
        self._what, self._form = what, form
        self._decode = msgspec.msgpack.Decoder(form).decode

    def unpack(self, packed: bytes) -> Any:
        try:
            return self._decode(packed)
        except (ValueError, RecursionError) as error:
            raise self.malformed(error) from None

    def check(self, value: object) -> Any:
        try:
            return msgspec.convert(value, self._form, builtin_types=[bytes])
        except ValueError as error:
            raise self.malformed(error) from None

    def malformed(self, why: object) -> ProtocolError:
        return ProtocolError(f"{self._what} is malformed: {why!s:.200}")

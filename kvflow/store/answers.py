"""What a node may answer to each verb."""

from collections.abc import Sized
from typing import Annotated, Any, Literal

from msgspec import Meta

from .._util.schema import Count, Schema

_Entry = Annotated[list[Count], Meta(min_length=1)]
_FORMS: dict[object, Any] = {
    "has": list[Annotated[int, Meta(ge=-1, le=2**63 - 1)]],
    "leased": list[bytes],
    "remove": list[bool],
    "labels": tuple[list[bytes], Count],
    "read": tuple[bytes | None, list[_Entry | None]],
    "write": tuple[bytes | None, list[_Entry | Literal["exists", "full"]]],
    "commit": list[bool],
}
SHAPES = {verb: Schema(f"the node's answer to {verb!r}", form) for verb, form in _FORMS.items()}


def counted(query: tuple[Any, ...], answer: Any) -> Any:
    """Check that it speaks of each key that was asked about."""
    match query:
        case ("has" | "remove" as verb, keys, *_):
            return one_each(verb, answer, keys)
        case ("read" | "write" as verb, _, _, keys, *_):
            return answer[0] or b"", one_each(verb, answer[1], keys)
    return answer


def one_each(verb: str, items: list[Any], keys: Sized) -> list[Any]:
    if len(items) != len(keys):
        raise SHAPES[verb].malformed(f"it has {len(items)} items for {len(keys)} keys")
    return items

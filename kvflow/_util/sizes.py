"""Sizes and counts, as people type them."""

import contextlib
import math
import operator
import re
from collections.abc import Iterable
from fractions import Fraction
from itertools import islice
from numbers import Integral
from typing import SupportsIndex, TypeVar, cast

from ..errors import InvalidArgumentError
from .text import unquoted

T = TypeVar("T")

_SIZE = re.compile(
    r"((?:\d[\d_]{0,30}(?:\.\d{0,20})?|\.\d{1,20})(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?)(b?)|b?)", re.I | re.A
)


def nbytes_of(value: object, what: str) -> int:
    """Read a number of bytes, or text. "GB" is a power of 1000; "GiB" and a bare "G" are of 1024."""
    if isinstance(value, str | float) and (found := _SIZE.fullmatch(unquoted(str(value)))):
        number, prefix, binary, spelled_out = found.groups()
        base = 1000 if spelled_out and not binary else 1024
        nbytes = Fraction(number.replace("_", "")) * base ** (" kmgt".index((prefix or " ").lower()))
        # With a unit, the odd part of a byte is dropped. With none, it shows that the unit was left out.
        if nbytes % 1 and (nbytes < 1 or not prefix):
            raise InvalidArgumentError(
                f"{what} is not a whole number of bytes: {value!r:.80}; give it a unit, as in '0.5GiB'"
            )
        return int(nbytes)
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (count := operator.index(cast(SupportsIndex, value))) >= 0:
            return count
    raise InvalidArgumentError(
        f"{what} must be a number of bytes, or text such as '256MiB', not {value!r:.80}"
    )


def at_most(most: int, values: Iterable[T], what: str) -> tuple[T, ...]:
    """Give the values. More than `most` are refused without reading the rest, which may be endless."""
    taken = tuple(islice(values, most + 1))
    if len(taken) > most:
        raise InvalidArgumentError(f"there may be at most {most:,} {what}")
    return taken


def whole_number(value: object, what: str, least: int, most: float = math.inf) -> int:
    if isinstance(value, int | Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    span = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
    raise InvalidArgumentError(f"{what} must be an integer {span}, not {value!r:.100}")

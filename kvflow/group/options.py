"""A group's options, checked once."""

import math
from dataclasses import dataclass, field
from typing import Self

from .._util.sizes import whole_number
from .._util.time import seconds
from ..control.address import Address, AddressLike, parse_address
from ..control.trust import is_insecure, secret_of
from ..errors import InvalidArgumentError
from .messages import MAX_RANKS


@dataclass(frozen=True)
class Options:
    address: Address
    rank: int
    size: int
    secret: bytes = field(repr=False)
    insecure: bool
    timeout: float

    @classmethod
    def checked(
        cls,
        address: AddressLike,
        rank: int,
        size: int,
        secret: str | bytes | None,
        insecure: bool,
        timeout: float | None,
    ) -> Self:
        where = parse_address(address)
        size = whole_number(size, "size", 1, MAX_RANKS)
        if where.port == 0 and size > 1:
            raise InvalidArgumentError(f"the other ranks cannot find rank 0 at {where}; choose a port")
        return cls(
            address=where,
            rank=whole_number(rank, "rank", 0, size - 1),
            size=size,
            secret=secret_of(secret),
            insecure=is_insecure(insecure),
            timeout=math.inf if timeout is None else seconds(timeout, "timeout", positive=True),
        )

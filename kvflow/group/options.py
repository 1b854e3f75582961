"""A group's options, checked once."""

import math

from .._util.sizes import whole_number
from .._util.time import seconds
from ..control.address import AddressLike, parse_address
from ..control.trust import Trust
from ..errors import InvalidArgumentError
from .messages import MAX_RANKS


class Options:
    def __init__(
        self, address: AddressLike, rank: int, size: int, trust: Trust, timeout: float | None
    ) -> None:
        self.address = parse_address(address)
        self.size = whole_number(size, "size", 1, MAX_RANKS)
        if self.address.port == 0 and self.size > 1:
            raise InvalidArgumentError(f"the other ranks cannot find rank 0 at {self.address}; choose a port")
        self.rank = whole_number(rank, "rank", 0, self.size - 1)
        self.trust = trust
        self.timeout = math.inf if timeout is None else seconds(timeout, "timeout", positive=True)

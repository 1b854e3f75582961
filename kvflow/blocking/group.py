"""The blocking twin of `kvflow.Group`."""

from ..control.address import AddressLike
from ..group import Group as AsyncGroup
from .runner import twin
from .threaded import Threaded


class Group(Threaded[AsyncGroup]):
    """`kvflow.Group`, whose calls block. It runs its own event loop on a thread."""

    def __init__(
        self,
        address: AddressLike,
        *,
        rank: int,
        size: int,
        secret: str | bytes | None = None,
        insecure: bool = False,
        timeout: float | None = 30,
    ) -> None:
        inner = AsyncGroup(address, rank=rank, size=size, secret=secret, insecure=insecure, timeout=timeout)
        super().__init__(inner)

    @property
    def rank(self) -> int:
        return self._inner.rank

    @property
    def size(self) -> int:
        return self._inner.size

    barrier = twin(AsyncGroup.barrier)
    all_gather = twin(AsyncGroup.all_gather)
    broadcast = twin(AsyncGroup.broadcast)

"""The blocking twin of `kvflow.Group`."""

from typing import Any

from ..group import Group as AsyncGroup
from .threaded import Threaded, parameters_of, twin


class Group(Threaded[AsyncGroup]):
    """`kvflow.Group`, whose calls block. It runs its own event loop on a thread."""

    @parameters_of(AsyncGroup)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(AsyncGroup(*args, **kwargs))

    @property
    def rank(self) -> int:
        return self._inner.rank

    @property
    def size(self) -> int:
        return self._inner.size

    barrier = twin(AsyncGroup.barrier)
    all_gather = twin(AsyncGroup.all_gather)
    broadcast = twin(AsyncGroup.broadcast)

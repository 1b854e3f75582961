"""The blocking twin of `kvflow.Group`."""

import contextlib
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

from .._time import timeout_or
from ..control.address import AddressLike
from ..errors import ClosedError
from ..group import Group as AsyncGroup
from .runner import Call, Runner, submit, twin

P = ParamSpec("P")
T = TypeVar("T")


class Group:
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
        self._inner = AsyncGroup(
            address, rank=rank, size=size, secret=secret, insecure=insecure, timeout=timeout
        )
        self._runner = Runner()

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def rank(self) -> int:
        return self._inner.rank

    @property
    def size(self) -> int:
        return self._inner.size

    def start(self, *, timeout: float | None = None) -> Self:
        self._runner.start()
        try:
            self._runner.run(self._inner.start(timeout=timeout))
        except BaseException:
            self.close()
            raise
        return self

    def close(self, *, timeout: float | None = None) -> None:
        timeout_or(timeout)  # Refused now, or the loop would stop with the sockets open.
        if self._runner.running:
            try:
                with contextlib.suppress(ClosedError):  # Another thread closed it first.
                    self._runner.run(self._inner.close(timeout=timeout))
            finally:
                self._runner.stop()

    def submit(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        """Start a blocking method, such as `group.barrier`, without waiting for its end."""
        return submit(method, *args, **kwargs)

    barrier = twin(AsyncGroup.barrier)
    all_gather = twin(AsyncGroup.all_gather)
    broadcast = twin(AsyncGroup.broadcast)

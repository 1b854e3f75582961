"""Addresses that a decode worker is told to dial. On another host, loopback would lead it to itself."""

from typing import NamedTuple

from ...control.address import Address, resolve
from ...control.interfaces import is_local
from ...errors import InvalidArgumentError
from ..failures import ProxyError
from ..fleet.workers import Worker
from ..urls import Url


class DialTarget(NamedTuple):
    address: Address
    what: str
    remedy: str

    async def check_at_start(self, decode: list[Url]) -> None:
        if not self.address.loopback:
            return
        for url in decode:
            try:
                found = await resolve(url.address)
            except OSError:  # Its first request will tell.
                continue
            if not any(is_local(where[0]) for _, where in found):
                raise InvalidArgumentError(self._error_message(f"decode worker {url.name}"))

    def check(self, decoder: Worker) -> None:
        """For a worker that has been reached, and may have come after the start."""
        if decoder.on_another_host and self.address.loopback:
            raise ProxyError(502, "loopback_address", self._error_message(decoder), culprit=decoder)

    def _error_message(self, worker: object) -> str:
        return f"{worker} is on another host, and cannot reach {self.what} at {self.address}; {self.remedy}"

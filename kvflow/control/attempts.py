"""Dialing a listener that may not be up yet."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

from ..errors import KVFlowError, PeerLostError, ProtocolError
from .connection import REACH_ADVICE

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_FIRST_PAUSE, _MAX_PAUSE = 0.01, 0.25
# Packets for an address on another network are often dropped with no error.
SILENCE = f"no answer; it is down, frozen or behind a firewall, or {REACH_ADVICE}"


class Attempts:
    """Dials until there is an answer, and remembers why the last dial failed."""

    def __init__(self, doing: str, silence: str = SILENCE) -> None:
        self._doing = doing
        self._cause = silence

    def describe(self) -> str:
        return f"{self._doing} ({self._cause})"

    async def repeat(self, dial: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
        pause = _FIRST_PAUSE
        while True:
            try:
                return await dial(*args)
            except KVFlowError as error:
                if not isinstance(error, PeerLostError) or isinstance(error, ProtocolError):
                    raise error._during(self._doing) from error.__cause__
                self._cause = str(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE)

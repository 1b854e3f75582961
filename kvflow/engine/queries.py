"""Answers the questions that peers put to this engine's Python side."""

from collections.abc import Callable
from dataclasses import dataclass

import msgpack

from .._native import Core
from ..control.handshake import unpack
from ..errors import CapacityError, KVFlowError, PeerLostError, ProtocolError
from .peer import Peer


@dataclass(frozen=True)
class Query:
    """A peer's question, which takes one `answer` or one `refuse`."""

    core: Core
    link: int
    number: int
    peer: Peer

    def answer(self, value: object) -> None:
        self.core.answer(self.link, self.number, None, msgpack.packb(value))

    def refuse(self, error: KVFlowError) -> None:
        self.core.answer(self.link, self.number, error, b"")


class Queries:
    """A query is a list: a verb, then the arguments of that verb's handler, which answers now or later."""

    def __init__(self, core: Core, peer_of: Callable[[int], Peer]) -> None:
        self._core = core
        self._peer_of = peer_of
        self.handlers: dict[str, Callable[..., None]] = {}

    def arrived(self, link: int, number: int, payload: bytes, _: KVFlowError | None) -> None:
        if not self._core.usable:
            return
        query = Query(self._core, link, number, self._peer_of(link))
        try:
            verb, *arguments = unpack(payload)
            self.handlers[verb](query, *arguments)
        except KVFlowError as error:
            query.refuse(error)
        except MemoryError:
            query.refuse(CapacityError("out of memory"))
        except KeyError:
            query.refuse(PeerLostError("it does not serve that, or no longer"))
        except (TypeError, ValueError):
            query.refuse(ProtocolError("the query is malformed"))

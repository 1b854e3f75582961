"""Answers the questions that peers put to this engine's Python side."""

from collections.abc import Callable
from dataclasses import dataclass

import msgpack

from .._native import Core
from ..control.handshake import unpack
from ..errors import CapacityError, KVFlowError, PeerLostError, ProtocolError


@dataclass(frozen=True)
class Query:
    core: Core
    link: int
    number: int

    def answer(self, value: object) -> None:
        self.core.answer(self.link, self.number, None, msgpack.packb(value))

    def refuse(self, error: KVFlowError) -> None:
        self.core.answer(self.link, self.number, error, b"")


class Queries:
    """A query is a list: a verb, then the arguments of that verb's handler, which answers now or later."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.handlers: dict[str, Callable[..., None]] = {}

    def arrived(self, link: int, number: int, payload: bytes, _: KVFlowError | None) -> None:
        if not self._core.usable:
            return
        query = Query(self._core, link, number)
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

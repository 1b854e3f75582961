"""One process's end of the messages, on its engine's loop."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import InitVar, dataclass
from typing import Any

import msgspec

from ... import blocking
from ..._util.log import log
from ..._util.schema import Schema
from ..._util.tasks import Tasks
from ...blocking.threaded import unwrap
from ...engine.peer import Peer
from ...errors import ClosedError, KVFlowError, ProtocolError
from ..common.stats import Stats
from .caches import Caches
from .messages import Message
from .ranks import Rank

_MESSAGE = Schema("a message of SGLang's hand-off", Message)


class Node:
    """Its state belongs to the loop's thread. It runs until its engine closes."""

    def __init__(self, engine: blocking.Engine) -> None:
        self.engine, runner = unwrap(engine)
        self.post = runner.post
        self.tasks = Tasks("kvflow-sglang")
        self._watched: set[Peer] = set()
        self.loop = runner.run(self._start())

    def heard(self, peer: Peer, message: Message) -> None:
        raise NotImplementedError

    def lost(self, peer: Peer) -> None:
        """The link to a peer that was heard or watched has ended."""
        raise NotImplementedError

    def send(self, peer: Peer, message: Message) -> Coroutine[Any, Any, None]:
        return self.engine.send(peer, msgspec.msgpack.encode(message))

    def tell(self, peer: Peer, message: Message) -> None:
        """Send in the background. A peer that cannot be told learns from the end of its link, or of a ttl."""
        self.tasks.start(self._tell(peer, message))

    def watch(self, peer: Peer) -> None:
        if peer not in self._watched:
            self._watched.add(peer)
            self.tasks.start(self._watch(peer))

    async def _start(self) -> asyncio.AbstractEventLoop:
        self.tasks.start(self._listen())
        return asyncio.get_running_loop()

    async def _listen(self) -> None:
        with contextlib.suppress(ClosedError):
            while True:
                try:
                    peer, packed = await self.engine.receive()
                    message = _MESSAGE.unpack(packed if isinstance(packed, bytes) else b"")
                except ProtocolError as error:
                    log.error("%s; run one version of kvflow on all servers", error)
                else:
                    self.watch(peer)
                    self.heard(peer, message)

    async def _tell(self, peer: Peer, message: Message) -> None:
        with contextlib.suppress(KVFlowError):
            await self.send(peer, message)

    async def _watch(self, peer: Peer) -> None:
        with contextlib.suppress(ClosedError):
            await peer.closed()
        self._watched.remove(peer)
        self.lost(peer)


@dataclass(eq=False)
class RankNode(Node):
    """A scheduler's. It begins to listen once its fields, and those of its subclass, are set."""

    blocking_engine: InitVar[blocking.Engine]
    caches: Caches
    rank: Rank
    patience: float
    observe: Callable[[Stats], None]

    def __post_init__(self, blocking_engine: blocking.Engine) -> None:
        super().__init__(blocking_engine)

"""Handles on registered memory, this engine's or a peer's."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .._native import Core, Grant
from ..errors import InvalidArgumentError
from .devices import HOST, Device, Producer
from .footprint import footprint_of
from .geometry import Geometry
from .layout import LayerKey, Layout
from .selection import Selection


@dataclass(frozen=True, slots=True)
class Owner:
    """The engine that has a handle's memory, as this one reaches it. `link` is 0 for the engine's own."""

    core: Core
    link: int = 0
    peer: str | None = None
    in_process: bool = False  # The peer is in this process, so its addresses are ours. It may be this engine.


@dataclass(eq=False, repr=False)
class Handle:
    _kind: ClassVar[str]
    name: str
    access: str
    _owner: Owner
    _grant: Grant
    _writable: bool
    _device: Device = field(default=HOST, kw_only=True)  # Known only for this engine's own memory.
    _producers: tuple[Producer, ...] = field(default=(), kw_only=True)  # While it is registered.

    def __post_init__(self) -> None:
        self._remote = self._owner.link != 0

    def __str__(self) -> str:
        owner = f" of peer {self._owner.peer!r}" if self._remote else ""
        return f"{self._kind} {self.name!r}{owner}"

    def __repr__(self) -> str:
        return f"<kvflow {self}>"

    def _check_writable(self) -> None:
        if not self._writable:
            raise InvalidArgumentError(f"{self} is read-only or broadcast memory")


@dataclass(eq=False, repr=False)
class Region(Handle):
    """`nbytes` flat bytes, from `Engine.register_region` or `Peer.region`.

    A handle only names the memory. Dropping it unregisters nothing.
    """

    _kind = "region"
    nbytes: int


@dataclass(eq=False, repr=False)
class Cache(Handle):
    """A paged KV cache, from `Engine.register_cache` or `Peer.cache`.

    A handle only names the memory. Dropping it unregisters nothing, and none of its own calls blocks or
    touches the memory.
    """

    _kind = "cache"
    _geometry: Geometry

    def select(
        self, blocks: Any, *, tokens: range | None = None, layers: Iterable[LayerKey] | None = None
    ) -> Selection:
        """Name some of a request's KV, for `offer`, `fetch`, `reserve` or `deliver`.

        `tokens` are positions in the request: `blocks[0]` holds `tokens.start`, and position `p` lies at
        offset `p % block_size`. The default is all that the blocks hold, from 0. Blocks after the last token
        are left out. `layers` defaults to all of them. The ids are copied, and no block is reserved.

        Raises:
            InvalidArgumentError: if a block id is not in the cache, `tokens` is not a range of step 1 that
                the blocks can hold, or a layer is unknown or named twice.
        """
        return Selection(self, blocks, tokens, layers)

    @property
    def layout(self) -> Layout:
        """What its blocks hold, in a form that can be compared and sent."""
        return self._geometry.layout

    @property
    def layers(self) -> tuple[LayerKey, ...]:
        """The layers' names or numbers."""
        return self._geometry.layers

    @property
    def num_blocks(self) -> int:
        return self._geometry.blocks

    @property
    def block_size(self) -> int:
        """Tokens in a block; 1 if there is no `token` axis."""
        return self._geometry.block_size

    @property
    def block_nbytes(self) -> int:
        """Bytes in one block, over all layers."""
        return self._geometry.block_nbytes

    @functools.cached_property
    def _overlaps_itself(self) -> bool:
        return footprint_of(self._geometry, self._grant.addresses).overlaps_itself

    def _check_writable(self) -> None:
        if not self._writable:
            super()._check_writable()
        if self._overlaps_itself:
            raise InvalidArgumentError(
                f"{self} cannot be a destination: its blocks or layers overlap in memory; "
                "check its tensors' addresses and strides"
            )

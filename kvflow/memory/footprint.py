"""The bytes that a cache's blocks take up, and how they lie against another cache's. Pure, and cached."""

import enum
import functools

from ..errors import ProtocolError
from .geometry import Geometry, Plane
from .views import View, any_overlap, meet, near_pairs, view_of


class Sharing(enum.Enum):
    """Which blocks of two caches may have a byte in common."""

    NONE = enum.auto()
    SAME_IDS = enum.auto()  # As when a hybrid model's caches draw on one pool.
    ANY = enum.auto()


class Footprint:
    """Made by `footprint_of`. A tensor that several layers share counts once."""

    def __init__(self, geometry: Geometry, addresses: tuple[int, ...]) -> None:
        if len(addresses) != sum(len(specs) for _, specs in geometry.layout.layers):
            raise ProtocolError("a cache's description and its grant differ in their number of tensors")
        self._addresses, self._blocks = addresses, geometry.blocks
        planes = geometry.all_planes if geometry.blocks else []
        self.planes = [plane for plane in planes if not plane.empty and plane.tensor not in geometry.aliases]
        self.views = [self.view(plane, 0) for plane in self.planes]

    @functools.cached_property
    def overlaps_itself(self) -> bool:
        return any_overlap(self.views)

    def view(self, plane: Plane, first: int, count: int | None = None) -> View:
        """`count` of a plane's blocks from the `first`, or all the rest."""
        address = self._addresses[plane.tensor] + plane.offset + first * plane.block_stride
        steps = [(axis.size, axis.stride) for axis in plane.axes]
        blocks = self._blocks - first if count is None else count
        return view_of(address, plane.element_nbytes, [(blocks, plane.block_stride), *steps])

    def later_blocks_meet(self, plane: Plane, other: "Footprint", others: Plane) -> bool:
        """Whether a later block of `plane` meets the first block of the other's."""
        return self._blocks > 1 and meet(self.view(plane, 1), other.view(others, 0, 1))


footprint_of = functools.lru_cache(maxsize=256)(Footprint)


@functools.lru_cache(maxsize=1024)
def sharing(one: Footprint, other: Footprint) -> Sharing:
    found, views, count = Sharing.NONE, one.views + other.views, len(one.views)
    for low, high in map(sorted, near_pairs(views)):
        if low < count <= high and meet(views[low], views[high]):
            ours, theirs = one.planes[low], other.planes[high - count]
            # With one stride, whether two blocks meet depends only on the difference of their ids.
            if (
                ours.block_stride != theirs.block_stride
                or one.later_blocks_meet(ours, other, theirs)
                or other.later_blocks_meet(theirs, one, ours)
            ):
                return Sharing.ANY
            found = Sharing.SAME_IDS
    return found

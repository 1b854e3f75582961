"""The NPUs whose memory an engine has registered."""

from collections.abc import Sequence

from .._native import Npus
from .._util.log import log
from ..errors import KVFlowError
from ..memory.places import common_place
from ..memory.tensors import Tensor
from .operations import Operations
from .settings import Settings

_MAX_RECALL = 3


class Devices:
    def __init__(self, operations: Operations, settings: Settings, in_use: set[int]) -> None:
        self._operations = operations
        self._settings = settings
        self._npus = Npus(operations.core)
        self._in_use = in_use

    def place_of(self, tensors: Sequence[Tensor]) -> int:
        """Where a registration lies. Its device is opened if need be."""
        place = common_place({tensor.place for tensor in tensors}, (tensor.address for tensor in tensors))
        self.use(place)
        return place

    def use(self, place: int) -> None:
        if place >= 0 and place not in self._in_use:
            self._npus.use(place, self._settings.staging, self._settings.liveness)
            self._in_use.add(place)

    async def recall(self) -> None:
        """Give peers a moment to close what they imported: ACL wants them to go first."""
        if self._in_use:
            await self._operations.wait([self._npus.recall(_MAX_RECALL)])

    def failed(self, _: int, __: int, ___: bytes, why: KVFlowError | None) -> None:
        log.error("engine %r has failed: %s", self._settings.name, why)

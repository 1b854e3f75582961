"""`MooncakeHostMemAllocator`, from which SGLang takes its pool in host memory."""

from typing import Any

from ...errors import KVFlowError, NotFoundError
from ...memory.shared import empty
from .._addresses.memory import unsigned
from .._failures import on_error

# As in the original, memory outlives the allocator that gave it.
_allocations: dict[int, Any] = {}


class MooncakeHostMemAllocator:
    @on_error("allocating", {KVFlowError: 0})
    def alloc(self, size: int, /) -> int:
        """The address of zeroed host memory, or 0."""
        if not unsigned(size):
            return 0
        memory = empty(size, "uint8")
        _allocations[address := int(memory.ctypes.data)] = memory
        return address

    @on_error("freeing", {KVFlowError: -1})
    def free(self, address: int, /) -> int:
        """Unregister the memory first."""
        if _allocations.pop(unsigned(address), None) is None:
            raise NotFoundError(f"nothing was allocated at {address:#x}")
        return 0

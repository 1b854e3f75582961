"""Memory that is known only by its address."""

from collections.abc import Sequence

from ..errors import InvalidArgumentError
from .devices import device_at
from .dimensions import dense_strides, integers, shape_of
from .dtypes import dtype_of


class Pointer:
    """Stands for a tensor at `address`, wherever kvflow takes a tensor.

    It does not own the memory. Keep that allocated, and where it is, for as long as it is registered or a
    call uses it. `strides` are in elements, as in torch; the default is row-major. `device` is "cpu" or a
    name such as "cuda:0", and is detected if not given. The address and the device are checked on use.

    Raises:
        InvalidArgumentError: if `address` is not a positive 64-bit integer, `dtype` is unknown, or `shape`
            or `strides` is malformed.
    """

    def __init__(
        self,
        address: int,
        shape: int | Sequence[int],
        dtype: object = "uint8",
        *,
        strides: Sequence[int] | None = None,
        device: str | None = None,
    ) -> None:
        (self.address,) = integers([address], "address")
        self.shape = shape_of(shape)
        self._dtype = dtype_of(dtype)
        self.dtype = self._dtype.name
        self.strides = dense_strides(self.shape) if strides is None else integers(strides, "strides")
        if not 0 < self.address < 1 << 64:
            raise InvalidArgumentError(f"address {self.address:#x} cannot point to memory")
        if len(self.strides) != len(self.shape):
            raise InvalidArgumentError(f"strides {self.strides} do not match shape {self.shape}")
        self._device = None if device is None else str(device)

    @property
    def device(self) -> str:
        """The device as given, or else as detected now. Raises DeviceError if a runtime will not say."""
        return self._device or str(device_at(self.address))

    def __repr__(self) -> str:
        return f"Pointer({self.address:#x}, {self.shape}, {self.dtype!r}, device={self.device!r})"

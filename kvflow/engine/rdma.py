"""The options of the `rdma` transport."""

from collections.abc import Iterable
from dataclasses import dataclass

from .._util.sizes import at_most
from .._util.text import words_of
from ..errors import InvalidArgumentError

_MAX_DEVICES = 256
_MTUS = (256, 512, 1024, 2048, 4096)


@dataclass(frozen=True, kw_only=True)
class RdmaOptions:
    """Overrides what the engine finds by itself. An engine that cannot use these does not start.

    `devices` names devices or single ports, as in `["mlx5_0", "mlx5_1:2"]` or `"mlx5_0,mlx5_1"`.
    """

    devices: Iterable[str] = ()
    gid_index: int | None = None
    mtu: int | None = None
    traffic_class: int = 0
    service_level: int = 0
    pkey_index: int = 0

    def __post_init__(self) -> None:
        given = words_of(self.devices) if isinstance(self.devices, str) else self.devices
        devices = at_most(_MAX_DEVICES, given, "devices") if isinstance(given, Iterable) else (None,)
        if not all(
            isinstance(device, str) and device.isascii() and device.isprintable() and device
            for device in devices
        ):
            raise InvalidArgumentError(
                f"devices must be names such as 'mlx5_0' or 'mlx5_0:1', not {self.devices!r}"
            )
        object.__setattr__(self, "devices", devices)
        for name, allowed, wanted in (
            ("gid_index", (None, *range(256)), "0 to 255"),
            ("mtu", (None, *_MTUS), f"one of {_MTUS}"),
            ("traffic_class", range(256), "0 to 255"),
            ("service_level", range(16), "0 to 15"),
            ("pkey_index", range(1 << 16), "0 to 65535"),
        ):
            value = getattr(self, name)
            if isinstance(value, bool | float) or value not in allowed:
                raise InvalidArgumentError(f"{name} must be {wanted}, not {value!r}")

    def _as_text(self) -> dict[str, str]:
        """For backends/rdma/backend.cpp."""
        numbers = {
            name: str(int(value))
            for name, value in vars(self).items()
            if name != "devices" and value is not None
        }
        return {**numbers, "devices": "\n".join(self.devices)}

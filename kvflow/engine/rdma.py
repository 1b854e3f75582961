"""The options of the `rdma` transport."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .._util.sizes import at_most
from .._util.text import words_of
from .._util.time import seconds
from ..errors import InvalidArgumentError

_MAX_DEVICES = 256
_MTUS = (256, 512, 1024, 2048, 4096)
_MIN_RETRY_TIMEOUT, _MAX_RETRY_TIMEOUT = 0.01, 600


@dataclass(frozen=True, kw_only=True)
class RdmaOptions:
    """Overrides what the engine finds by itself. An engine that cannot use these does not start.

    `devices` names devices or single ports, as in `["mlx5_0", "mlx5_1:2"]` or `"mlx5_0,mlx5_1"`. `gid_index`
    is one number for every port, or a mapping from such names. `queue_pairs` is for each port and peer, and
    `retry_timeout` is how many seconds a READ may go unanswered before its path counts as failed.
    """

    devices: Iterable[str] = ()
    gid_index: int | Mapping[str, int] | None = field(default=None, hash=False)
    mtu: int | None = None
    traffic_class: int = 0
    service_level: int = 0
    pkey_index: int | None = None
    queue_pairs: int = 2
    retry_timeout: float = 0.5

    def __post_init__(self) -> None:
        given = words_of(self.devices) if isinstance(self.devices, str) else self.devices
        object.__setattr__(self, "devices", _port_names(given, "devices"))
        if isinstance(self.gid_index, Mapping):
            names = _port_names(self.gid_index, "the keys of gid_index")
            object.__setattr__(self, "gid_index", {name: self.gid_index[name] for name in names})
        for index in self._gid_indexes().values():
            _check(index, "gid_index", range(256), "0 to 255")
        _check(self.mtu, "mtu", (None, *_MTUS), f"one of {_MTUS}")
        _check(self.traffic_class, "traffic_class", range(256), "0 to 255")
        _check(self.service_level, "service_level", range(16), "0 to 15")
        if self.pkey_index is not None:
            _check(self.pkey_index, "pkey_index", range(1 << 16), "0 to 65535")
        _check(self.queue_pairs, "queue_pairs", range(1, 17), "1 to 16")
        if not _MIN_RETRY_TIMEOUT <= seconds(self.retry_timeout, "retry_timeout") <= _MAX_RETRY_TIMEOUT:
            raise InvalidArgumentError(
                f"retry_timeout must be {_MIN_RETRY_TIMEOUT} to {_MAX_RETRY_TIMEOUT} seconds, "
                f"not {self.retry_timeout!r}"
            )

    def _gid_indexes(self) -> Mapping[str, int]:
        """By name. The empty one stands for every port."""
        if isinstance(self.gid_index, Mapping):
            return self.gid_index
        return {} if self.gid_index is None else {"": self.gid_index}

    def _as_text(self) -> dict[str, str]:
        """For backends/rdma/backend.cpp."""
        texts = {
            "devices": "\n".join(self.devices),
            "gid_index": "\n".join(f"{int(index)} {name}" for name, index in self._gid_indexes().items()),
            "retry_timeout": str(float(self.retry_timeout)),
        }
        numbers = {name: value for name, value in vars(self).items() if name not in texts}
        return texts | {name: str(int(value)) for name, value in numbers.items() if value is not None}


def _port_names(given: Iterable[str], what: str) -> tuple[str, ...]:
    names = at_most(_MAX_DEVICES, given, what) if isinstance(given, Iterable) else ("",)
    if not all(isinstance(name, str) and name.isascii() and name.isprintable() and name for name in names):
        raise InvalidArgumentError(f"{what} must be names such as 'mlx5_0' or 'mlx5_0:1', not {given!r}")
    return names


def _check(value: object, name: str, allowed: range | tuple[int | None, ...], wanted: str) -> None:
    if isinstance(value, bool | float) or value not in allowed:
        raise InvalidArgumentError(f"{name} must be {wanted}, not {value!r}")

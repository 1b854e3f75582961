"""What `kv_connector_extra_config` may say, checked once."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ... import blocking
from ..._sizes import nbytes_of, whole_number
from ..._time import seconds
from ...control.address import Address, parse_address
from ...engine.rdma import RdmaOptions
from ...errors import InvalidArgumentError

STORE_NAMESPACE = "vllm"  # Layouts, with their tags, keep models apart.


@dataclasses.dataclass(frozen=True)
class Options:
    """There is no option for the secret, since vLLM logs its configuration."""

    listen: str = "127.0.0.1:0"
    advertise: str | None = None
    insecure: bool = False
    transports: Sequence[str] | None = None
    rdma: RdmaOptions | None = None
    staging: int | str = "256MiB"
    timeout: float = 30
    ttl: float = 30
    model_id: str | None = None
    registry: str | None = None
    announce: str | None = None
    store: bool = False
    store_capacity: int | str = 0
    lookup_timeout: float = 2
    metrics_port: int | None = None

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> Self:
        given, known = dict(extra_config), [field.name for field in dataclasses.fields(cls)]
        try:
            if unknown := sorted(given.keys() - known):
                raise InvalidArgumentError(f"unknown option {unknown[0]!r}; use {', '.join(known)}")
            if given.get("rdma") is not None:
                given["rdma"] = _rdma_options(given["rdma"])
            return cls(**given)
        except InvalidArgumentError as error:
            raise error._during("kv_connector_extra_config") from None

    def __post_init__(self) -> None:
        for name in ("timeout", "ttl", "lookup_timeout"):
            seconds(getattr(self, name), name, positive=True)
        for name in ("insecure", "store"):
            if not isinstance(value := getattr(self, name), bool):
                raise InvalidArgumentError(f"{name} must be true or false, not {value!r}")
        if nbytes_of(self.store_capacity, "store_capacity") and not self.store:
            raise InvalidArgumentError('store_capacity needs "store": true')
        if self.metrics_port is not None:
            whole_number(self.metrics_port, "metrics_port", 0, 65535)
        for name in ("store", "announce"):
            if getattr(self, name) and not self.registry:
                raise InvalidArgumentError(f"{name} needs a registry")

    def metrics_address(self, worker: int) -> Address:
        """On the host where that worker's engine listens."""
        host = parse_address(self.listen, default_port=0).host
        return parse_address(_of_worker(str(Address(host, self.metrics_port or 0)), worker))

    def engine(self, worker: int | None = None) -> blocking.Engine:
        """The engine of a server's `worker`-th worker, or its scheduler's, which does not listen."""
        return blocking.Engine(
            listen=_of_worker(self.listen, worker),
            advertise=_of_worker(self.advertise, worker),
            insecure=self.insecure,
            transports=self.transports,
            rdma=self.rdma,
            staging=self.staging,
            registry=self.registry,
            timeout=self.timeout,
        )


def _of_worker(address: str | None, worker: int | None) -> str | None:
    """Workers take consecutive ports, from the one that is given."""
    if address is None or worker is None:
        return None
    host, port = parse_address(address, default_port=0)
    return str(Address(host, port and port + worker))


def _rdma_options(fields: Any) -> RdmaOptions:
    try:
        return RdmaOptions(**fields)
    except TypeError:
        raise InvalidArgumentError(f"rdma takes the fields of kvflow.RdmaOptions, not {fields!r}") from None

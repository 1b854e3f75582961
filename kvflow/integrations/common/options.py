"""What an operator may tell kvflow inside an engine, checked once."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from ... import blocking
from ..._util.sizes import nbytes_of, whole_number
from ..._util.switches import is_on
from ..._util.time import seconds
from ...blocking.shared_disk import SharedDisk
from ...blocking.threaded import unwrap
from ...control.address import Address, parse_address
from ...control.trust import Encrypt, Trust, encryption_of
from ...engine.lowlevel import LowLevel
from ...engine.rdma import RdmaOptions
from ...errors import InvalidArgumentError, PeerLostError
from ...registry import host_facing
from ...store.writes import MAX_REPLICAS

_LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class CommonOptions:
    """There is no option for the secret, since engines log their configuration."""

    SOURCE: ClassVar[str]  # Where an operator writes them.
    FOREIGN_KEYS: ClassVar[tuple[str, ...]] = ()  # Written in the same place, for someone else.
    HOST_VARIABLE: ClassVar[str]  # In which the engine is told this host's address.

    listen: str | None = None
    advertise: str | None = None
    insecure: bool = False
    encrypt: Encrypt = None
    transports: Sequence[str] | str | None = None
    rdma: RdmaOptions | None = None
    staging: int | str = "256MiB"
    workers: int | None = None
    timeout: float = 30
    model_id: str | None = None
    registry: str | None = None
    announce: str | None = None
    store: bool = False
    store_capacity: int | str = 0
    store_disk: Sequence[str] | str | None = None
    store_disk_capacity: int | str | None = None
    store_disk_write_rate: int | str | None = None
    replicas: int = 1
    lookup_timeout: float = 2
    metrics_port: int | None = None

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> Self:
        given = {key: value for key, value in extra_config.items() if key not in cls.FOREIGN_KEYS}
        known = [field.name for field in dataclasses.fields(cls)]
        try:
            if unknown := sorted(given.keys() - known):
                raise InvalidArgumentError(f"unknown option {unknown[0]!r}; use {', '.join(known)}")
            if given.get("rdma") is not None:
                given["rdma"] = _rdma_options(given["rdma"])
            for field in dataclasses.fields(cls):
                if isinstance(field.default, bool):
                    given[field.name] = is_on(given.get(field.name), field.name, default=field.default)
            return cls(**given)
        except InvalidArgumentError as error:
            raise error._during(cls.SOURCE) from error.__cause__

    def __post_init__(self) -> None:
        for name in ("timeout", "lookup_timeout"):
            seconds(getattr(self, name), name, positive=True)
        if self.model_id is not None and not (isinstance(self.model_id, str) and self.model_id.strip()):
            raise InvalidArgumentError(f"model_id must be text that is not blank, not {self.model_id!r}")
        if nbytes_of(self.store_capacity, "store_capacity") and not self.store:
            raise InvalidArgumentError('store_capacity needs "store": true')
        if whole_number(self.replicas, "replicas", 1, MAX_REPLICAS) > 1 and not self.store:
            raise InvalidArgumentError('replicas needs "store": true')
        self.disk()
        encryption_of(self.encrypt)
        if self.metrics_port is not None:
            whole_number(self.metrics_port, "metrics_port", 0, 65535)
        for name in ("store", "announce"):
            if getattr(self, name) and not self.registry:
                raise InvalidArgumentError(f"{name} needs a registry")

    def disk(self) -> SharedDisk | None:
        if self.store_disk is None:
            for name in ("store_disk_capacity", "store_disk_write_rate"):
                if getattr(self, name) is not None:
                    raise InvalidArgumentError(f"{name} needs store_disk")
            return None
        paths = self.store_disk if isinstance(self.store_disk, list | tuple) else [self.store_disk]
        if not (paths and all(isinstance(path, str) and path.strip() for path in paths)):
            raise InvalidArgumentError(
                f"store_disk must be a path or a list of paths, not {self.store_disk!r}"
            )
        for name in ("store_capacity", "store_disk_capacity"):
            if not nbytes_of(getattr(self, name) or 0, name):
                raise InvalidArgumentError(f"store_disk needs {name}")
        rate = self.store_disk_write_rate
        return SharedDisk(
            [Path(str(path)) for path in paths],
            nbytes_of(self.store_disk_capacity, "store_disk_capacity"),
            None if rate is None else nbytes_of(rate, "store_disk_write_rate"),
        )

    def trust(self) -> Trust:
        return Trust(insecure=self.insecure, encrypt=self.encrypt)

    def metrics_address(self, worker: int) -> Address:
        """Metrics have no password, so they leave loopback only if `listen` says so."""
        host = parse_address(self.listen or _LOOPBACK, default_port=0).host
        return parse_address(_of_worker(str(Address(host, self.metrics_port or 0)), worker))

    @contextlib.contextmanager
    def engine(self, worker: int | None = None) -> Iterator[blocking.Engine]:
        """The engine of a server's `worker`-th worker, or its scheduler's, which does not listen.

        It does not wait for the registry.
        """
        engine = blocking.Engine(
            advertise=_of_worker(self.advertise, worker) if self.advertise and worker is not None else None,
            insecure=self.insecure,
            encrypt=self.encrypt,
            transports=self.transports,
            rdma=self.rdma,
            staging=self.staging,
            workers=self.workers,
            registry=self.registry,
            timeout=self.timeout,
        )
        LowLevel(unwrap(engine)[0]).make_registry_optional()
        with engine:
            if worker is not None:
                engine.listen(_of_worker(self.listen or str(Address(self._default_host(), 0)), worker))
            yield engine

    def _default_host(self) -> str:
        if self.advertise:  # It may be a gateway's address, which this host cannot listen on.
            advertised = parse_address(self.advertise, default_port=0)
            wildcard = "::" if ":" in advertised.host else "0.0.0.0"
            return advertised.host if advertised.loopback else wildcard
        trust, outward = self.trust(), os.environ.get(self.HOST_VARIABLE, "").strip() or "0.0.0.0"
        try:
            facing = host_facing(self.registry)
        except PeerLostError:  # The name of a registry that is down may not resolve.
            facing = outward
        if trust.serves_other_hosts and not Address(facing, 0).loopback:
            return facing
        # Nothing says where the other servers are. Only with a secret is it safe to let all hosts in.
        return outward if trust.has_secret else _LOOPBACK


def _of_worker(address: str, worker: int) -> str:
    """Workers take consecutive ports, from the one that is given."""
    host, port = parse_address(address, default_port=0)
    return str(Address(host, port and port + worker))


def _rdma_options(fields: Any) -> RdmaOptions:
    try:
        return RdmaOptions(**fields)
    except TypeError:
        raise InvalidArgumentError(f"rdma takes the fields of kvflow.RdmaOptions, not {fields!r}") from None

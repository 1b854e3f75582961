"""An engine's options, checked once."""

import math
import os
import re
import secrets
import socket
from collections.abc import Iterable

from .._native import BACKENDS, DEFAULT_TRANSPORTS
from .._util.cores import usable_cores
from .._util.sizes import at_most, nbytes_of, whole_number
from .._util.text import unquoted, words_of
from .._util.time import seconds
from ..control.address import Address, parse_address
from ..control.trust import Trust
from ..errors import InvalidArgumentError
from .rdma import RdmaOptions

TRANSPORTS = tuple(dict.fromkeys(BACKENDS.values()))  # Best first.
# What these carry stays on the host, or can be encrypted. The others' payloads bypass the CPU.
PRIVATE_TRANSPORTS = "local", "tcp"
_MAX_NAME_LENGTH = 255
_MAX_WORKERS = 256
_SURROGATE = re.compile("[\ud800-\udfff]")  # UTF-8 cannot encode one.


def check_name(name: object, what: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH) or _SURROGATE.search(name):
        raise InvalidArgumentError(
            f"{what} must be text of 1 to {_MAX_NAME_LENGTH} characters, not {name!r:.300}"
        )
    return name


class Settings:
    def __init__(
        self,
        name: str | None,
        advertise: str | None,
        trust: Trust,
        transports: Iterable[str] | None,
        rdma: RdmaOptions | None,
        staging: int | str,
        registry: str | None,
        timeout: float | None,
        liveness: float,
        workers: int | None,
    ) -> None:
        if not isinstance(rdma, RdmaOptions | None):
            raise InvalidArgumentError(f"rdma must be a kvflow.RdmaOptions, not {rdma!r}")
        # Tells this engine from an earlier or later one with its name and address.
        self.incarnation = secrets.token_hex(8)
        if name is None:
            name = f"{socket.gethostname()}-{os.getpid()}-{self.incarnation[:6]}"
        if workers is None:
            workers = _workers(usable_cores())
        self.name = check_name(name, "an engine's name")
        self.advertise = None if advertise is None else _advertised(advertise)
        self.trust = trust
        self.transports = _transports(transports)
        if trust.encrypt == "always":
            self.transports = _private(self.transports)
        self.backend_options = {"rdma": rdma._as_text()} if rdma else {}
        self.staging = _staging(staging)
        self.registry = registry
        self.registry_optional = False  # See `LowLevel.make_registry_optional`.
        self.timeout = math.inf if timeout is None else seconds(timeout, "timeout", positive=True)
        self.liveness = seconds(liveness, "liveness", positive=True)
        self.workers = whole_number(workers, "workers", 1, _MAX_WORKERS)


def _workers(cores: int) -> int:
    """A large host runs an engine for each accelerator, and a quarter of its cores fill its memory bus."""
    return min(cores, max(8, cores // 4), 64)


def _staging(size: object) -> int:
    if not 32 << 20 <= (nbytes := nbytes_of(size, "staging")) <= 1 << 40:
        raise InvalidArgumentError(f"staging must be from 32MiB, one buffer each way, to 1TiB, not {size!r}")
    return nbytes


def _advertised(text: str) -> Address:
    address = parse_address(text, default_port=0)  # Port 0 stands for the listener's.
    if address.wildcard:
        raise InvalidArgumentError(f"advertise={text!r} is a wildcard, which peers cannot link to")
    return address


def _transports(chosen: Iterable[str] | None) -> tuple[str, ...]:
    if chosen is None:
        return DEFAULT_TRANSPORTS
    given = words_of(chosen) if isinstance(chosen, str) else chosen
    listed = at_most(16, given, "transports") if isinstance(given, Iterable) else ()
    names = tuple(unquoted(str(name)).lower() for name in listed)
    if not names or any(name not in TRANSPORTS for name in names):
        raise InvalidArgumentError(f"transports must be some of {TRANSPORTS}, not {chosen!r}")
    return tuple(name for name in TRANSPORTS if name in names)


def _private(transports: tuple[str, ...]) -> tuple[str, ...]:
    if kept := tuple(name for name in transports if name in PRIVATE_TRANSPORTS):
        return kept
    raise InvalidArgumentError(
        f'{" and ".join(transports)} cannot be encrypted, and encrypt is "always", which needs "tcp"'
    )

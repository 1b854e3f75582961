"""`Proxy`: its options, and the two ways to run it."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING

from .._util.sizes import nbytes_of, whole_number
from .._util.switches import is_on
from .._util.time import seconds
from ..control.address import AddressLike, parse_address
from ..control.secret import SecretLike
from ..control.trust import Encrypt, Trust
from ..errors import InvalidArgumentError
from ..metrics import MetricSet
from .engines import SGLANG
from .fleet import discovery
from .flows import FLOWS, flow_name
from .processes.team import Team
from .service import Service
from .settings import Settings, check_token
from .urls import ROLES, parse_url, parse_urls

if TYPE_CHECKING:
    from aiohttp import web


class Proxy:
    """Sends each completion to a prefill and a decode worker, and passes on the decode worker's answer.

    Either `serve` it, or run `app` yourself with `handler_cancellation=True`, without which aiohttp does
    not tell of a client that has left. A proxy runs once, on one event loop. Creating it opens nothing.

    `prefill` and `decode` are workers as `host:port` or URLs, and count as healthy from the start. Times are
    seconds. The other options are those of `kvflow proxy`. A request's failure is its client's HTTP error,
    and is never raised to the program that runs the proxy.

    Raises:
        InvalidArgumentError: an option, a worker's URL or the registry's URL is not valid.
    """

    def __init__(
        self,
        prefill: str | Iterable[str] = (),
        decode: str | Iterable[str] = (),
        *,
        flow: str = "pull",
        registry: str | None = None,
        secret: SecretLike = None,
        encrypt: Encrypt = None,
        api_key: str | None = None,
        admin_token: str | None = None,
        worker_api_key: str | None = None,
        advertise: str | None = None,
        bootstrap_port: int = 8998,
        max_in_flight: int = 4096,
        max_body: int | str = "64MiB",
        max_retries: int = 3,
        retry_delay: float = 0.001,
        health_interval: float = 2,
        health_timeout: float = 10,
        max_waiting_checks: int | None = None,
        worker_timeout: float = 1800,
        drain_timeout: float = 30,
        drain_quiet: float = 0,
        min_prefill_tokens: int = 0,
        prefill_optional: bool = False,
        access_log: str | os.PathLike[str] | None = None,
    ) -> None:
        if flow_name(flow) not in FLOWS:
            raise InvalidArgumentError(f"flow must be one of {', '.join(FLOWS)}, not {flow!r:.80}")
        worker_key = check_token(worker_api_key, "worker_api_key")
        if max_waiting_checks is not None:
            whole_number(max_waiting_checks, "max_waiting_checks", 1)
        if (min_prefill_tokens or prefill_optional) and FLOWS[flow_name(flow)].engine is SGLANG:
            raise InvalidArgumentError(
                "min_prefill_tokens and prefill_optional are not for the bootstrap flow: SGLang's decode "
                "workers refuse a request that has no prefill worker"
            )
        if not isinstance(access_log, str | os.PathLike | None) or access_log == "":
            raise InvalidArgumentError(f"access_log is a file's path or '-', not {access_log!r:.80}")
        trust = Trust(secret, encrypt=encrypt)
        if registry is not None:
            discovery.member_of(registry, trust)  # This only checks the URL.
        given = zip(ROLES, map(parse_urls, (prefill, decode)), strict=True)
        self._settings = Settings(
            given=tuple((role, url) for role, urls in given for url in urls),
            flow=flow_name(flow),
            registry=registry,
            advertise=None if advertise is None else parse_url(advertise, here=False),
            bootstrap_port=whole_number(bootstrap_port, "bootstrap_port", 1, 65535),
            max_in_flight=whole_number(max_in_flight, "max_in_flight", 1),
            max_body_nbytes=whole_number(nbytes_of(max_body, "max_body"), "max_body", 1),
            max_retries=whole_number(max_retries, "max_retries", 0),
            retry_delay=seconds(retry_delay, "retry_delay"),
            health_interval=seconds(health_interval, "health_interval", positive=True),
            health_timeout=seconds(health_timeout, "health_timeout", positive=True),
            max_waiting_checks=max_waiting_checks,
            worker_timeout=seconds(worker_timeout, "worker_timeout", positive=True),
            drain_timeout=seconds(drain_timeout, "drain_timeout"),
            drain_quiet=seconds(drain_quiet, "drain_quiet"),
            min_prefill_tokens=whole_number(min_prefill_tokens, "min_prefill_tokens", 0),
            prefill_optional=is_on(prefill_optional, "prefill_optional"),
            access_log=None if access_log is None else os.path.expanduser(access_log),
            worker_authorization=f"Authorization: Bearer {worker_key}\r\n".encode() if worker_key else b"",
            encrypt=trust.encrypt,
            secret=secret,
            api_key=check_token(api_key, "api_key"),
            admin_token=check_token(admin_token, "admin_token"),
        )

    @functools.cached_property
    def _service(self) -> Service:
        return Service(self._settings, Team())

    @property
    def _metric_set(self) -> MetricSet:
        """Where `Metrics` looks for it."""
        return self._service.context.metric_set

    @functools.cached_property
    def app(self) -> "web.Application":
        """The aiohttp application, to run or to mount in another.

        Its startup begins the health checks and joins the registry, and raises as `serve` does for those.
        It neither drains nor checks addresses at the start, which only `serve` does, and it is slower.
        """
        from .http.mounted import application  # `serve` needs no aiohttp.

        async def running(_: object) -> AsyncIterator[None]:
            async with self._service.running():
                yield

        app = application(self._service.front.handle)
        app.cleanup_ctx.append(running)
        return app

    @contextlib.asynccontextmanager
    async def serve(self, listen: AddressLike = "127.0.0.1:8000") -> AsyncIterator[str]:
        """Listen, and give the URL. Port 0 picks a free one.

        Leaving the block normally drains the proxy: new requests get 503, and those in flight get
        `drain_timeout` to finish. With `drain_quiet`, new ones are served too, until it has been idle for so
        long. An error or a cancellation, also during the drain, aborts them at once. Either way, it then
        waits for the blocks of abandoned hand-offs to be released.

        Raises:
            InvalidArgumentError: it cannot listen on `listen` or write the access log, or a decode worker
                could not reach an address that the flow would have it dial.
            AccessDeniedError: the registry refused this process's secret or user.
            CapacityError: the process has no descriptor or thread left for the flow's engine.
        """
        async with self._service.lead(parse_address(listen)) as url:
            yield url

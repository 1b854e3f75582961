"""`Proxy`: its options, its routes, and starting and stopping it."""

import contextlib
import errno
import functools
from collections.abc import AsyncIterator, Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from .._util.sizes import nbytes_of, whole_number
from .._util.time import seconds
from ..control.address import Address, AddressLike, parse_address, resolve
from ..control.trust import secret_of
from ..errors import InvalidArgumentError
from ..metrics import Metrics
from . import discovery
from .completions import Completions
from .context import Context
from .failures import Failure, ProxyError
from .fleet_routes import FleetRoutes
from .flows import FLOWS, flow_name
from .runner import running
from .settings import Settings, check_token
from .urls import Role, Url, parse_url, parse_urls

_BACKLOG = 4096
# How long requests that a drain has aborted get to send their errors.
_SHUTDOWN_TIMEOUT = 1.0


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
        secret: str | bytes | None = None,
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
    ) -> None:
        if flow_name(flow) not in FLOWS:
            raise InvalidArgumentError(f"flow must be one of {', '.join(FLOWS)}, not {flow!r:.80}")
        worker_key = check_token(worker_api_key, "worker_api_key")
        if max_waiting_checks is not None:
            whole_number(max_waiting_checks, "max_waiting_checks", 1)
        settings = Settings(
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
            worker_authorization=f"Authorization: Bearer {worker_key}\r\n".encode() if worker_key else b"",
            secret=secret_of(secret),
            api_key=check_token(api_key, "api_key"),
            admin_token=check_token(admin_token, "admin_token"),
        )
        self._given: dict[Role, list[Url]] = {"prefill": parse_urls(prefill), "decode": parse_urls(decode)}
        self._registry = registry
        self._membership = None if registry is None else discovery.member_of(registry, secret)
        self._context = Context(settings)
        self._metric_set = self._context.metric_set  # Where `Metrics` looks for it.
        self._flow = FLOWS[flow_name(flow)](self._context)
        self._app = self._make_app()

    @property
    def app(self) -> web.Application:
        """The aiohttp application, to run or to mount in another.

        Its startup begins the health checks and joins the registry, and raises as `serve` does for those.
        It neither drains nor checks addresses at the start, which only `serve` does.
        """
        return self._app

    @contextlib.asynccontextmanager
    async def serve(self, listen: AddressLike = "127.0.0.1:8000") -> AsyncIterator[str]:
        """Listen, and give the URL. Port 0 picks a free one.

        Leaving the block normally drains the proxy: new requests get 503, and those in flight get
        `drain_timeout` to finish. An error or a cancellation, also during the drain, aborts them at once.
        Either way, it then waits for the blocks of abandoned hand-offs to be released.

        Raises:
            InvalidArgumentError: it cannot listen on `listen`, or a decode worker could not reach an
                address that the flow would have it dial.
            AccessDeniedError: the registry refused this process's secret or user.
            DeadlineError: the registry was not reached in 30 s.
            CapacityError: the process has no descriptor or thread left for the flow's engine.
        """
        address = parse_address(listen)
        await self._flow.check_addresses(address, self._given)
        async with running(self._app, _SHUTDOWN_TIMEOUT) as runner:
            try:
                yield f"http://{await self._listen(runner, address)}"
                # The port stays open meanwhile, because requests in flight may await a callback.
                await self._context.admission.drain(self._context.settings.drain_timeout)
            finally:
                self._context.fleet.abort_requests()

    async def _listen(self, runner: web.BaseRunner, address: Address) -> Address:
        try:
            hosts = list(dict.fromkeys(where[0] for _, where in await resolve(address)))
            self._context.auth.exposed = not all(Address(host, 0).loopback for host in hosts)
            if not (self._context.auth.exposed or address.loopback):
                raise InvalidArgumentError(
                    f"{address.host} stands for loopback here, so no other host could reach the proxy; "
                    "listen on an address of its network, or on localhost"
                )
            for host in hosts:
                try:
                    await web.TCPSite(runner, host, address.port, backlog=_BACKLOG).start()
                except OSError as error:
                    # A name such as localhost may stand for IPv6 too, where the machine has none.
                    if len(hosts) == 1 or ":" not in host or error.errno == errno.EADDRINUSE:
                        raise
                else:
                    address = address._replace(port=runner.addresses[0][1])
        except OSError as error:
            raise InvalidArgumentError(f"cannot listen on {address}: {error.strerror}") from error
        return address

    def _make_app(self) -> web.Application:
        completions, fleet = Completions(self._flow), FleetRoutes(self._context, Metrics(self))
        routes = [
            *(web.post(path, functools.partial(completions.handle, path)) for path in self._flow.routes),
            *self._flow.callbacks(),
            web.get("/v1/models", fleet.models),
            web.get("/health", fleet.health),
            web.get("/healthcheck", fleet.healthcheck),
            web.get("/metrics", fleet.metrics),
            web.post("/instances/add", fleet.add),
            web.post("/instances/remove", fleet.remove),
            web.post("/reset_prefix_cache", fleet.reset_prefix_cache),
        ]
        methods = {route.path: route.method for route in routes}
        routes.append(web.route("*", "/{route:.*}", functools.partial(_no_such_route, methods)))
        app = web.Application()
        app.cleanup_ctx.append(self._running)
        app.add_routes(web.route(r.method, r.path, functools.partial(_answer, r.handler)) for r in routes)
        return app

    async def _running(self, _: web.Application) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            self._metric_set.open()
            stack.callback(self._metric_set.close)
            stack.push_async_callback(self._context.fleet.close)
            await self._flow.start(stack)
            for role, urls in self._given.items():
                for url in urls:
                    self._context.fleet.add(role, url, trusted=True)
            if self._membership:
                stack.push_async_callback(self._membership.close)
                await discovery.follow(self._registry, self._membership, self._context.fleet)
            yield


async def _answer(handler: Handler, request: web.Request) -> web.StreamResponse:
    try:
        return await handler(request)
    except Failure as failure:
        return failure.response()


async def _no_such_route(methods: dict[str, str], request: web.Request) -> web.Response:
    if method := methods.get(f"/{request.match_info['route']}"):
        message = f"{request.path} takes {method}"
        raise ProxyError(405, "method_not_allowed", message, headers=[("Allow", method)])
    raise ProxyError(404, "not_found", f"the proxy has no route {request.path!r:.200}")

"""The routes that are about the fleet, and not about one completion."""

import asyncio
import json

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from ..errors import InvalidArgumentError
from ..metrics import Metrics
from .bodies import read_body
from .context import Context
from .failures import Failure, ProxyError, bad_request
from .request import parse_object, value_of, with_query
from .routing import Worker
from .upstream import UpstreamRequest
from .urls import Role, Url, check_role, parse_urls

_MAX_ADMIN_NBYTES = 64 << 10


class FleetRoutes:
    def __init__(self, context: Context, metrics: Metrics) -> None:
        self._fleet, self._settings = context.fleet, context.settings
        self._admission, self._auth = context.admission, context.auth
        self._collectors = CollectorRegistry()
        self._collectors.register(metrics)

    async def healthcheck(self, _: web.Request) -> web.Response:
        """The proxy is alive."""
        counts = {f"{role}_instances": len(workers.ready()) for role, workers in self._fleet.by_role.items()}
        status, code = ("draining", 503) if self._admission.draining else ("ok", 200)
        report = {"status": status, **counts, "request_num": self._admission.in_flight}
        return web.json_response(report, status=code)

    async def health(self, request: web.Request) -> web.Response:
        """The proxy can serve a request."""
        for workers in self._fleet.by_role.values():
            if all(worker.consecutive_failures for worker in workers.ready()):
                raise workers.none_healthy()
        return await self.healthcheck(request)

    async def metrics(self, request: web.Request) -> web.Response:
        self._auth.check_client(request)
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._collectors), headers={"Content-Type": content_type})

    async def models(self, request: web.Request) -> web.Response:
        authorization = self._auth.authorize_client(request)
        failure: Failure = ProxyError(503, "no_healthy_worker", "no worker is healthy")
        ready = self._fleet.decode.ready() + self._fleet.prefill.ready()
        for worker in sorted(ready, key=lambda worker: worker.consecutive_failures):
            try:
                upstream = await self._ask(worker, "GET", "/v1/models", authorization)
                return web.Response(status=upstream.status, headers=upstream.headers, body=upstream.body)
            except Failure as error:
                failure = error
        raise failure

    async def add(self, request: web.Request) -> web.Response:
        role, urls = await self._instances(request)
        workers = [self._fleet.add(role, url, max_checks=self._settings.max_waiting_checks) for url in urls]
        await asyncio.gather(*(self._fleet.check(worker) for worker in workers if not worker.healthy))
        return self._report(
            {worker.url.name: "added" if worker.healthy else "waiting to be healthy" for worker in workers}
        )

    async def remove(self, request: web.Request) -> web.Response:
        role, urls = await self._instances(request)
        states = {}
        for url in urls:
            worker = self._fleet.remove(role, url)
            states[url.name] = ("draining" if worker.load else "removed") if worker else "not known"
        return self._report(states)

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        self._auth.check_admin(request)
        target = with_query("/reset_prefix_cache", request)
        workers, authorization = self._fleet.workers, self._settings.worker_authorization
        asked = [self._ask(worker, "POST", target, authorization) for worker in workers]
        results = zip(workers, await asyncio.gather(*asked, return_exceptions=True), strict=True)
        if failed := [worker.url.name for worker, result in results if not _was_reset(result)]:
            error = ProxyError(500, "reset_failed", f"the prefix cache was not reset on {', '.join(failed)}")
            return web.json_response(json.loads(error.body) | {"failed": failed}, status=500)
        return web.json_response({"status": "ok"})

    async def _ask(self, worker: Worker, method: str, target: str, authorization: bytes) -> UpstreamRequest:
        try:
            async with asyncio.timeout(self._settings.health_timeout):
                return await worker.ask(method, target, authorization)
        except TimeoutError:
            raise ProxyError(504, "worker_timeout", f"{worker} did not answer in time") from None

    async def _instances(self, request: web.Request) -> tuple[Role, list[Url]]:
        self._auth.check_admin(request)
        fields = parse_object(await read_body(request, _MAX_ADMIN_NBYTES))
        try:
            urls = parse_urls(value_of(fields, "instances"))
            return check_role(value_of(fields, "type")), urls
        except InvalidArgumentError as error:
            raise bad_request(f'send {{"type": ..., "instances": ...}}: {error}') from None

    def _report(self, states: dict[str, str]) -> web.Response:
        current = {
            f"current_{role}_instances": [worker.url.name for worker in workers.ready()]
            for role, workers in self._fleet.by_role.items()
        }
        message = "; ".join(f"{name}: {state}" for name, state in states.items())
        return web.json_response({"message": message, **current})


def _was_reset(result: UpstreamRequest | BaseException) -> bool:
    """vLLM refuses with a 200 while it has blocks in use."""
    if not isinstance(result, UpstreamRequest):
        return False
    try:
        return value_of(parse_object(result.body), "success") is not False
    except Failure:
        return True

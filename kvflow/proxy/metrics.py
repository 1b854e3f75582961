"""What the proxy's metrics show of its state, and their route."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from ..metrics import Metrics, Reading
from .auth import Authorizer
from .completions import Admission
from .fleet import Fleet


def readings(fleet: Fleet, admission: Admission) -> Iterator[Reading]:
    yield "proxy_in_flight", (), [admission.in_flight]
    for worker in fleet.workers:
        labels = worker.role, worker.url.name
        yield "proxy_worker_ready", labels, [worker.healthy and not worker.draining]
        yield "proxy_worker_load", labels, [worker.load]


async def scrape(metrics: Metrics, auth: Authorizer, request: web.Request) -> web.Response:
    auth.check_client(request)
    registry = CollectorRegistry()
    registry.register(metrics)
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return web.Response(body=encode(registry), headers={"Content-Type": content_type})

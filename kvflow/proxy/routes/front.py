"""The table of routes, and what every request goes through."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ..._util.log import log
from ..exchange import Exchange
from ..failures import Failure, ProxyError, internal_error
from ..fleet.roster import Roster
from ..flows import Flow
from ..http.downstream import Downstream
from ..protocols import PASSING, PLAIN, STORED, Protocol
from ..record import CLIENT_LEFT
from .admin import Admin
from .completions import Completions
from .status import Status
from .stored import RESPONSE_ID

_PARAMETERS = {"{id}": RESPONSE_ID, "{model}": ".+"}


class _Route(NamedTuple):
    handler: Callable[[Exchange], Awaitable[None]]
    protocol: Protocol = PLAIN
    counted: bool = False  # In the metrics.
    observed: bool = True  # In the access log and in spans. Probes are not.


class Front:
    def __init__(self, flow: Flow, roster: Roster) -> None:
        self._observers, self._admission = flow.context.observers, flow.context.admission
        completions, status = Completions(flow), Status(flow.context)
        admin = Admin(flow.context, roster, completions.running)
        stored = _Route(completions.pass_to_holder, STORED, counted=True)
        routes = {
            **{
                ("POST", path): _Route(completions.generate, each, True)
                for path, each in flow.engine.routes.items()
            },
            **{key: _Route(completions.pass_on, protocol, True) for key, protocol in PASSING.items()},
            **{("POST", path): _Route(handler, observed=False) for path, handler in flow.callbacks().items()},
            ("GET", "/v1/responses/{id}"): stored,
            ("DELETE", "/v1/responses/{id}"): stored,
            ("GET", "/v1/responses/{id}/input_items"): stored,
            ("POST", "/v1/responses/{id}/cancel"): stored,
            ("GET", "/v1/models"): _Route(status.models),
            ("GET", "/v1/models/{model}"): _Route(status.model),
            ("GET", "/health"): _Route(status.health, observed=False),
            ("GET", "/healthcheck"): _Route(status.healthcheck, observed=False),
            ("GET", "/metrics"): _Route(status.metrics, observed=False),
            ("POST", "/instances/add"): _Route(admin.add),
            ("POST", "/instances/remove"): _Route(admin.remove),
            ("POST", "/reset_prefix_cache"): _Route(admin.flush),
            ("POST", "/flush_cache"): _Route(admin.flush),
            ("GET", "/flush_cache"): _Route(admin.flush),
            ("POST", "/abort_request"): _Route(admin.abort),
            ("POST", "/abort_requests"): _Route(admin.abort),
        }
        self._routes: dict[str, dict[str, _Route]] = {}
        for (method, path), route in routes.items():
            self._routes.setdefault(path, {})[method] = route
        self._patterns = [(_pattern_of(path), path) for path in self._routes if "{" in path]

    async def handle(self, client: Downstream) -> None:
        path = client.path if client.path in self._routes else self._template_of(client.path)
        methods = self._routes.get(path, {})
        route = methods.get("GET" if client.method == "HEAD" else client.method) or _refusal(methods)
        exchange = Exchange(client, path, route.protocol, self._observers)
        if self._admission.draining:  # Its next connection then goes to another proxy.
            client.close_afterwards()
        try:
            if route.observed:
                exchange.record.follow(client, exchange.id)
            await route.handler(exchange)
        except Failure as failure:
            await exchange.fail(_aborted() if exchange.aborted else failure)
        except asyncio.CancelledError:
            if not exchange.was_cut_off or exchange.task.uncancel():
                raise
            await exchange.fail(_aborted())
        except Exception:
            log.exception("the proxy failed on request %s", exchange.id)
            await exchange.fail(internal_error())
        finally:
            if route.counted:
                exchange.record.count(client.sent_nbytes)
            exchange.end()

    def _template_of(self, path: str) -> str:
        """Empty for a path that is no route, since that is the client's text."""
        return next((template for pattern, template in self._patterns if pattern.fullmatch(path)), "")


def _pattern_of(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\{\w+\}", lambda name: _PARAMETERS[name[0]], template), re.A)


def _refusal(methods: dict[str, _Route]) -> _Route:
    async def refuse(exchange: Exchange) -> None:
        path, allowed = exchange.client.path, ", ".join(methods)
        if not methods:
            raise ProxyError(404, "not_found", f"the proxy has no route {path!r:.200}")
        raise ProxyError(
            405,
            "method_not_allowed",
            f"{path:.200} takes {allowed}",
            headers=f"Allow: {allowed}\r\n".encode(),
        )

    return _Route(refuse, next((route.protocol for route in methods.values()), PLAIN))


def _aborted() -> ProxyError:
    """Not a 5xx, which clients' libraries send again."""
    return ProxyError(CLIENT_LEFT, "aborted", "an operator aborted the request")

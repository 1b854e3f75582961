"""This host's route to a registry."""

import asyncio
from typing import NamedTuple

from .._util.threads import in_thread
from .._util.time import deadline
from ..control.address import Address, route_to
from ..control.attempts import Attempts
from ..control.connection import OUT_OF_RESOURCES, out_of_resources
from ..control.interfaces import is_local
from ..errors import PeerLostError
from .urls import EtcdUrl, parse_url


class RegistryRoute(NamedTuple):
    source: str = "127.0.0.1"  # This host's address on it, or its name.
    leaves_host: bool = False


def host_facing(registry: str | None) -> str:
    """This host's address on its route to a registry, which the other members can be expected to reach.

    It is loopback with no registry, or one that is reached by loopback. A name blocks to be resolved.
    """
    return best_route(_endpoints(registry)).source


def leaves_host(registry: str | None) -> bool:
    """Whether the registry is on another host. A name blocks to be resolved."""
    return best_route(_endpoints(registry)).leaves_host


async def route_to_registry(registry: str | None, timeout: float) -> RegistryRoute:
    """Waits for a route, since the name of a registry that is down may not resolve."""
    endpoints = _endpoints(registry)
    if all(endpoint.loopback for endpoint in endpoints):
        return RegistryRoute()
    attempts = Attempts("finding the address that faces the registry", "its name has not resolved")
    async with deadline(timeout, attempts.describe):
        return await attempts.repeat(lambda: in_thread("kvflow-resolve", lambda: best_route(endpoints)))


async def route_if_any(registry: str | None, timeout: float) -> RegistryRoute:
    """Looks once. A registry that has no route yet counts as none."""
    try:
        async with asyncio.timeout(timeout):
            return await in_thread("kvflow-resolve", lambda: best_route(_endpoints(registry)))
    except (PeerLostError, TimeoutError):
        return RegistryRoute()


def _endpoints(registry: str | None) -> tuple[Address, ...]:
    if registry is None:
        return ()
    where = parse_url(registry)
    return where.endpoints if isinstance(where, EtcdUrl) else (where,)


def best_route(endpoints: tuple[Address, ...]) -> RegistryRoute:
    """Prefers an endpoint on another host, whose route faces the fleet. A name blocks to be resolved."""
    routes, failure = [], ""
    for endpoint in endpoints:
        try:
            source, destination = route_to(endpoint)
            if endpoint.own_name and Address(source, 0).loopback:
                source = endpoint.host  # The other hosts find the registry by it, and so can find this host.
            routes.append(RegistryRoute(source, not is_local(destination)))
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                raise out_of_resources(error) from error
            failure = f"this host has no route to the registry at {endpoint}: {error.strerror}"
    if failure and not routes:
        raise PeerLostError(failure)
    return max(
        routes,
        key=lambda route: (route.leaves_host, not Address(route.source, 0).loopback),
        default=RegistryRoute(),
    )

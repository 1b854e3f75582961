"""Workers that are listed in a registry."""

import contextlib
import math
import secrets
from collections.abc import AsyncIterator

from ..._util.log import log
from ..._util.text import unquoted
from ..._util.time import deadline, timeout_or
from ...control.secret import SecretLike
from ...control.trust import Encrypt, Trust
from ...errors import InvalidArgumentError
from ...registry import Membership, View, membership_of
from ...registry.background import joining
from ...registry.routes import route_to_registry
from ..urls import Role, Url, check_role, parse_url
from .roster import Roster

_PREFIX = "workers/"
_LEASE = 10.0
_REACH_TIMEOUT = 30.0


@contextlib.asynccontextmanager
async def announce(
    registry: str,
    role: str,
    url: str,
    *,
    weights: str | None = None,
    secret: SecretLike = None,
    insecure: bool = False,
    encrypt: Encrypt = None,
    timeout: float | None = _REACH_TIMEOUT,
) -> AsyncIterator[None]:
    """List the server at `url` as a "prefill" or "decode" worker, for as long as the block runs.

    Proxies on that registry use it once it is healthy, and drain it when the block ends or this process dies.
    The block is entered once the registry has the entry, which is put back after an outage. Leaving the
    block in any way, or cancelling the wait to enter it, withdraws the entry. `timeout` bounds only that
    wait, and None is no limit. Two workers that both name their `weights` are paired only if they agree.

    Raises:
        InvalidArgumentError: an argument is not valid, or other hosts could not reach `url`: it is a
            wildcard, or loopback while the registry is on another host.
        AccessDeniedError: the registry refused this process's secret or user.
        CapacityError: the registry is full.
        DeadlineError: the registry was not reached within `timeout`.
    """
    address = parse_url(url, here=False).address
    entry = {"role": check_role(role), "url": unquoted(url)}
    if weights is not None:
        if not (isinstance(weights, str) and weights):
            raise InvalidArgumentError(f"weights must be a name, not {weights!r:.80}")
        entry["weights"] = weights
    membership = member_of(registry, Trust(secret, insecure, encrypt))
    try:
        async with deadline(timeout_or(timeout), lambda: f"announcing a worker in {membership}"):
            if address.loopback and (route := await route_to_registry(registry, math.inf)).leaves_host:
                raise InvalidArgumentError(
                    f"the registry is on another host, and no other host can reach {address}, which is "
                    f"loopback; serve on {route.source}, which faces the registry, and announce that"
                )
            await membership.publish(_PREFIX + secrets.token_hex(8), entry)
        yield
    finally:
        await membership.close()


def member_of(registry: str, trust: Trust) -> Membership:
    if not isinstance(registry, str):
        raise InvalidArgumentError(f"a registry is a URL such as 'tcp://host:26500', not {registry!r:.80}")
    return membership_of(registry, trust, _LEASE)


@contextlib.asynccontextmanager
async def following(registry: str, trust: Trust, roster: Roster, timeout: float) -> AsyncIterator[None]:
    """Keep the roster in step with the registry. After `timeout`, it is waited for in the background.

    Raises AccessDeniedError if it refuses before that.
    """

    async def watch() -> None:
        route = await route_to_registry(registry, math.inf)
        await membership.watch(_PREFIX, lambda view: roster.replace(registry, _read(view, route.leaves_host)))

    membership = member_of(registry, trust)
    failure = f"the proxy cannot use the workers in {membership}"
    try:
        async with joining([watch], failure, timeout) as reached:
            if not reached:
                log.warning(
                    "%s has not been reached; the proxy serves without its workers until it is", membership
                )
            yield
    finally:
        await membership.close()


def _read(view: View, from_another_host: bool) -> list[tuple[Role, Url]]:
    workers = []
    for key, entry in view.items():
        if "/" in key:  # It belongs to a fleet whose prefix in etcd lies under this one's.
            continue
        try:
            role, url = check_role(entry["role"]), parse_url(entry["url"])
            url = url._replace(weights=url.weights or str(entry.get("weights", "")))
        except (InvalidArgumentError, KeyError, TypeError):
            log.warning("the registry's entry %.80r is not a worker, and is ignored", _PREFIX + key)
            continue
        if from_another_host and url.address.loopback:  # Here, that port may be another model's server.
            log.warning(
                "%s worker %s is ignored, since loopback in another host's registry does not lead to it; "
                "it must serve on, and announce, an address that this host can reach",
                *(role, url.name),
            )
        else:
            workers.append((role, url))
    return workers

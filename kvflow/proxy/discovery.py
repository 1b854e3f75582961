"""Workers that are listed in a registry."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from .._log import log
from .._time import deadline, timeout_or
from ..control.trust import secret_of
from ..errors import InvalidArgumentError
from ..registry import Membership, View, membership_of
from .urls import Role, Url, check_role, parse_url

if TYPE_CHECKING:
    from .fleet import Fleet


_PREFIX = "workers/"
_LEASE = 10.0
_REACH_TIMEOUT = 30.0


@contextlib.asynccontextmanager
async def announce(
    registry: str,
    role: str,
    url: str,
    *,
    secret: str | bytes | None = None,
    timeout: float | None = _REACH_TIMEOUT,
) -> AsyncIterator[None]:
    """List the server at `url` as a "prefill" or "decode" worker, for as long as the block runs.

    Proxies on that registry use it once it is healthy, and drain it when the block ends or this process dies.
    """
    parse_url(url, here=False)
    entry = {"role": check_role(role), "url": url}
    membership = member_of(registry, secret)
    try:
        async with deadline(timeout_or(timeout), lambda: f"announcing a worker in {membership}"):
            await membership.publish(_PREFIX + secrets.token_hex(8), entry)
        yield
    finally:
        await membership.close()


def member_of(registry: str, secret: str | bytes | None) -> Membership:
    if not isinstance(registry, str):
        raise InvalidArgumentError(f"a registry is a URL such as 'tcp://host:26500', not {registry!r:.80}")
    return membership_of(registry, secret_of(secret), _LEASE)


async def follow(membership: Membership, fleet: "Fleet") -> None:
    """Keep the fleet in step with the registry. Workers that the fleet has by now do not depend on it."""
    fixed = {(worker.role, worker.url.name) for worker in fleet.workers}
    listed: set[tuple[Role, Url]] = set()

    def changed(view: View) -> None:
        nonlocal listed
        before, listed = listed, {(role, url) for role, url in _read(view) if (role, url.name) not in fixed}
        staying = {(role, url.name) for role, url in listed}
        for role, url in before:
            if (role, url.name) not in staying:
                fleet.remove(role, url)
        for role, url in listed - before:
            fleet.add(role, url)

    async with deadline(_REACH_TIMEOUT, lambda: f"reaching {membership}"):
        await membership.watch(_PREFIX, changed)


def _read(view: View) -> list[tuple[Role, Url]]:
    workers = []
    for key, entry in view.items():
        try:
            workers.append((check_role(entry["role"]), parse_url(entry["url"])))
        except (InvalidArgumentError, KeyError, TypeError):
            log.warning("the registry's entry %.80r is not a worker, and is ignored", _PREFIX + key)
    return workers

"""Lists a server in the registry, where proxies find it."""

import contextlib
import functools
from collections.abc import Iterator

from ..._util.log import log
from ...blocking.runner import Runner
from ...control.trust import Trust
from ...registry import background


@contextlib.contextmanager
def announced(registry: str, url: str, roles: list[str], weights: str, trust: Trust) -> Iterator[None]:
    """If the registry is down, the block is entered all the same, and the server is listed once it is up."""
    from ...proxy import announce  # It brings all of the proxy.

    async def list_as(role: str) -> None:
        listing = announce(
            registry, role, url, weights=weights, insecure=trust.insecure, encrypt=trust.encrypt, timeout=None
        )
        await listings.enter_async_context(listing)

    runner, listings, attempts = Runner(), contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
    steps = [functools.partial(list_as, role) for role in roles]
    joining = background.joining(steps, "This server cannot be announced", background.START_TIMEOUT)
    runner.start()
    try:
        if not runner.run(attempts.enter_async_context(joining)):
            log.warning("The registry has not been reached, so no proxy finds this server until it is")
        yield
    finally:
        runner.run(attempts.aclose())
        runner.run(listings.aclose())
        runner.stop()

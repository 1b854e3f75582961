"""Lists a server in the registry, where proxies find it."""

import contextlib
from collections.abc import Iterator

from ...blocking.runner import Runner


@contextlib.contextmanager
def announced(registry: str, url: str, roles: list[str], weights: str, *, insecure: bool) -> Iterator[None]:
    from ...proxy import announce  # It brings all of the proxy.

    runner, listings = Runner(), contextlib.AsyncExitStack()
    runner.start()
    try:
        for role in roles:
            runner.run(
                listings.enter_async_context(
                    announce(registry, role, url, weights=weights, insecure=insecure)
                )
            )
        yield
    finally:
        runner.run(listings.aclose())
        runner.stop()

"""Lists a server in the registry, where proxies find it."""

import contextlib
from collections.abc import Iterator

from ...blocking.runner import Runner


@contextlib.contextmanager
def announced(registry: str, url: str, produces: bool, consumes: bool, *, insecure: bool) -> Iterator[None]:
    from ...proxy import announce  # It brings aiohttp.

    runner, listings = Runner(), contextlib.AsyncExitStack()
    runner.start()
    try:
        for role in ["prefill"] * produces + ["decode"] * consumes:
            runner.run(listings.enter_async_context(announce(registry, role, url, insecure=insecure)))
        yield
    finally:
        runner.run(listings.aclose())
        runner.stop()

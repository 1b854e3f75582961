"""`kvflow store` says that it is ready only while a rolling restart may go on to the next node."""

import asyncio
import contextlib
import sys

import aiohttp
from support import WAIT_TIMEOUT, tcp_only

from .values import hits, keys_in, put, until_all_see

KEYS = keys_in(range(50))


@contextlib.asynccontextmanager
async def node_command(lab, registry, *words):
    """Give the process, and a function that waits until its probe gives a status and a cause."""
    metrics = lab.silent_address()
    command = ["store", "--capacity", "4MiB", "--registry", registry, "--metrics-port", metrics, *words]
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "kvflow", *map(str, command))

    async def says(status, cause):
        async with asyncio.timeout(WAIT_TIMEOUT), aiohttp.ClientSession(f"http://{metrics}") as client:
            while True:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    async with client.get("/health") as reply:
                        if reply.status == status and cause in await reply.text():
                            return
                await asyncio.sleep(0.01)

    try:
        yield process, says
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@tcp_only
async def test_a_node_is_ready_only_while_it_is_in_touch_with_the_registry(fleet):
    relay = await fleet.lab.relay(fleet.url.removeprefix("tcp://"))
    relay.refuse()
    async with node_command(fleet.lab, relay.address) as (_, says):
        await says(503, "starting")
        relay.restore()
        await says(200, "ready")
        await relay.cut()
        await says(503, "out of touch with the registry")
        relay.restore()
        await says(200, "ready")


@tcp_only
async def test_a_node_is_not_ready_until_it_has_caught_up_nor_while_it_drains(fleet, tmp_path):
    disk = "--disk", tmp_path, "--disk-capacity", "16MiB"
    store, _ = await fleet.client()
    async with node_command(fleet.lab, fleet.url, *disk) as (process, says):
        await says(200, "ready")
        await until_all_see(1, store)
        await put(store, KEYS)
        process.terminate()
        assert await process.wait() == 0

    other = await fleet.node()
    await other.freeze()
    async with node_command(fleet.lab, fleet.url, *disk) as (process, says):
        await says(503, "not yet caught up")
        other.thaw()
        await says(200, "ready")
        await until_all_see(2, store)
        assert await hits(store, KEYS) == len(KEYS)
        await other.freeze()  # The drain now has to wait.
        process.terminate()
        await says(503, "stopping")
        other.thaw()
        assert await process.wait() == 0

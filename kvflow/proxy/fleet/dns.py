"""A name that stands for a worker at each of its addresses, as a headless Service's does in Kubernetes."""

import asyncio
import socket
from collections.abc import AsyncIterator

from ..._util.log import log
from ...control.address import Address, resolve
from ...errors import KVFlowError
from ..urls import Url

# A Service with no ready pod has no records. Any other error says nothing about the workers.
_NO_RECORDS = (socket.EAI_NONAME, socket.EAI_NODATA)


async def follow(name: Url, interval: float) -> AsyncIterator[list[Url]]:
    """Give the workers after each look-up, for ever."""
    workers: list[Url] = []
    complained = False
    while True:
        try:
            workers, complained = await _look_up(name), False
        except (OSError, KVFlowError) as error:
            if isinstance(error, socket.gaierror) and error.errno in _NO_RECORDS:
                workers = []
            if not complained:
                log.warning(
                    "%s does not resolve, and stands for %d workers: %s", name.name, len(workers), error
                )
            complained = True
        yield workers
        await asyncio.sleep(interval)


async def _look_up(name: Url) -> list[Url]:
    found = await resolve(name.address)
    # A server that has both kinds of address is still one worker.
    found = [each for each in found if each[0] == socket.AF_INET] or found
    addresses = sorted({Address.of(where) for _, where in found})
    return [name._replace(address=address, many=False, host_name=name.address.host) for address in addresses]

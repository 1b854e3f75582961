"""Pull two blocks of a KV cache from one engine into another."""

import asyncio

import numpy as np
from common import PagedMemory, parse_device

import kvflow


async def main(device: str) -> None:
    shape = (4, 8, 16, 128)  # layers, blocks, tokens in a block, values for a token
    computed, received = PagedMemory(shape, "float32", device), PagedMemory(shape, "float32", device)
    computed.store(range(8), np.random.default_rng().random(shape, np.float32))

    # The calls are the same when each engine has its own process or host.
    async with kvflow.Engine("prefill", listen="127.0.0.1:0") as prefill, kvflow.Engine("decode") as decode:
        prefill.register_cache("kv", computed.layers, access="r")
        cache = decode.register_cache("kv", received.layers)

        peer = await decode.link(prefill.address)
        remote = await peer.cache("kv")
        transfer = await decode.pull_blocks(remote, cache, [0, 1], [5, 2])

    assert np.array_equal(received.load([5, 2]), computed.load([0, 1]))
    print(f"Pulled {transfer.nbytes} bytes over {transfer.transport}")


asyncio.run(main(parse_device(__doc__)))

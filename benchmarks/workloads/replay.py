"""A trace's requests at full speed, through the public calls of a node in this process.

Each request calls `match_prefix` on its whole blocks, `get_blocks` on the hits, and `put_blocks` on the rest.
The figure is the tokens in leading blocks that were loaded, as a share of all input tokens, from an empty
store. The LRU model holds as many blocks as the memory and the disk together.
"""

import time
from contextlib import nullcontext

import numpy as np
import uvloop

import kvflow
from benchmarks import traces
from benchmarks.environment import disk_folder
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from benchmarks.traces import Trace
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.sizes import KIB

MEMORIES = SMALL, LARGE, WITH_DISK = "small memory", "large memory", "with a disk"
_BLOCK_NBYTES = 4 * KIB


def measure(row: Row, sizes: Sizes) -> Cases:
    few, many = sizes.replay_blocks, 10 * sizes.replay_blocks
    for trace in traces.seeded(sizes.replay_requests), *sizes.traces:
        for case, memory, disk in (SMALL, few, 0), (LARGE, many, 0), (WITH_DISK, few, many):
            with disk_folder(row) if disk else nullcontext() as folder:
                tier = {"disk": folder, "disk_capacity": disk * _BLOCK_NBYTES} if disk else {}
                found, seconds = uvloop.run(_replay(trace, capacity=memory * _BLOCK_NBYTES, **tier))
            percent, lru = trace.percent(found), traces.lru_percent(trace, memory + disk)
            figures = {"percent": percent, "lru_percent": lru, "over_lru": percent - lru}
            yield f"{trace.name}, {case}", figures | {"requests_per_s": len(trace.prompts) / seconds}


async def _replay(trace: Trace, **options: object) -> tuple[int, float]:
    """The blocks that were found, and the time that it all took."""
    words = _BLOCK_NBYTES // 8
    pool, ramp = np.zeros((max(map(len, trace.prompts)), words), np.uint64), np.arange(words, dtype=np.uint64)
    async with kvflow.Engine() as engine, kvflow.Store(engine, namespace="replay", **options) as store:
        cache = engine.register_cache("pool", [pool])
        found, start = 0, time.perf_counter()
        for prompt in filter(None, trace.prompts):
            keys = kvflow.block_keys(prompt, 1)
            expected = np.frombuffer(b"".join(key[:8] for key in keys), np.uint64)[:, None] + ramp
            if hit := await store.match_prefix(keys, [cache.layout]):
                pool[:hit] = 0
                hit = [*await store.get_blocks(keys[:hit], cache, range(hit)), False].index(False)
                if not np.array_equal(pool[:hit], expected[:hit]):
                    raise MeasurementError("wrong bytes arrived from the store")
            if hit < len(keys):  # as a server does, it saves only what it had to compute
                pool[hit : len(keys)] = expected[hit:]
                if "failed" in await store.put_blocks(keys[hit:], cache, range(hit, len(keys))):
                    raise MeasurementError("a put failed")
            found += hit
        return found, time.perf_counter() - start

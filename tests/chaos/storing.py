"""The load on the store. A key is its value's label, and there are more values than the nodes can hold."""

from collections import Counter

import kvflow
import kvflow.store.fleet

from . import disks
from .blocks import SIZES
from .calls import LIVENESS
from .paths import STORES, WITH_DISKS

# A node whose header is damaged returns as another. No removal is confirmed until the old one is given up on.
_ABSENCE = 3
# What the run calls some of a node's metrics.
_TOTALS = {
    ("node_evictions",): "evictions",
    ("node_disk_bytes", "read"): "bytes read from disks",
    ("node_disk_failures", "checksum"): "failed checksums",
    ("node_copied_bytes", "drain"): "bytes drained",
    ("node_copied_bytes", "repair"): "bytes repaired",
}


async def start(member):
    path, options = member.path, {}
    kvflow.store.fleet.ABSENCE = _ABSENCE * path.pace
    if member.name in STORES:
        options |= {"capacity": path.capacity, "drain_timeout": LIVENESS * path.pace}
    if member.name in WITH_DISKS:
        options |= {"disk": disks.folder_of(member.name), "disk_capacity": path.disk_capacity}
    store = await kvflow.Store(member.engine, namespace="chaos", **options).start()
    if member.name in WITH_DISKS:
        # Puts may have come in meanwhile, but each of those takes more memory than this.
        stats, least = store.stats(), SIZES["small"].layer_nbytes
        member.tally["store", "keys recovered"] += max(stats["keys"] - stats["used_nbytes"] // least, 0)
    return store


def node_totals(member):
    """An engine's metrics go on counting when its store is started again."""
    totals = Counter()
    for name, (_, *labels), values in member.engine._context.metric_set.read():
        if total := _TOTALS.get((name, *labels)):
            totals["store", total] += values[0]
    return totals


def keys_of(first, count):
    return [str(label) for label in range(first, first + count)]


def draw_label(member, pool, count):
    """Some keys are far more popular than others, so that gets hit."""
    return int(member.rng.random() ** 4 * (SIZES[pool.size].keys - count))


async def put(member, pool, count, label):
    options = {"replicas": member.rng.choice([1, 2, 2, 3]), "pin": member.rng.choice([0, 0, 0, 0.2])}
    with pool.take(count, "put") as blocks:
        pool.fill(blocks, label)
        arguments = keys_of(label, count), pool.cache, blocks
        results = await member.calls.make("put", pool.size, member.store.put_blocks, *arguments, **options)
    member.tally.update(("put", result) for result in results or ())


async def get(member, pool, count, label):
    with pool.take(count, "get") as blocks:
        arguments = keys_of(label, count), pool.cache, blocks
        hits = await member.calls.make("get", pool.size, member.store.get_blocks, *arguments) or []
        for at, hit in enumerate(hits):
            if hit:
                pool.check([blocks[at]], label + at, "get")
        if any(hits):
            member.count("get", "store", sum(hits) * pool.block_nbytes)
    return hits

"""The load on the store. A key is its value's label, and there are more values than the nodes can hold."""

from .blocks import SIZES


def _keys(first, count):
    return [str(label) for label in range(first, first + count)]


def draw_label(member, pool, count):
    """Some keys are far more popular than others, so that gets hit."""
    return int(member.rng.random() ** 4 * (SIZES[pool.size].keys - count))


async def put(member, pool, count, label):
    replicas = member.rng.choice([1, 1, 2])
    with pool.take(count, "put") as blocks:
        pool.fill(blocks, label)
        arguments = _keys(label, count), pool.cache, blocks
        results = await member.calls.make(
            "put", pool.size, member.store.put_blocks, *arguments, replicas=replicas
        )
    member.tally.update(("put", result) for result in results or ())


async def get(member, pool, count, label):
    with pool.take(count, "get") as blocks:
        arguments = _keys(label, count), pool.cache, blocks
        hits = await member.calls.make("get", pool.size, member.store.get_blocks, *arguments) or []
        for at, hit in enumerate(hits):
            if hit:
                pool.check([blocks[at]], label + at, "get")
        if any(hits):
            member.count("get", "store", sum(hits) * pool.block_nbytes)


async def remove_all(member):
    for pool in member.pools.values():
        await member.store.remove(_keys(0, SIZES[pool.size].keys), layouts=[pool.cache.layout], timeout=60)

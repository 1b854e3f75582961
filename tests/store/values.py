"""Values that say which key they belong to, and fleets of nodes in the test's own process."""

from support import eventually, noise

NBYTES = 2000


def value_of(key, nbytes=NBYTES):
    return noise(int(key), nbytes).tobytes()


def keys_in(numbers):
    return list(map(str, numbers))


async def put(store, keys, nbytes=NBYTES, **options):
    return await store.batch_put(keys, [value_of(key, nbytes) for key in keys], **options)


async def hits(store, keys, nbytes=NBYTES, **options):
    """How many were loaded. Each of those must have its own bytes."""
    into = [bytearray(nbytes) for _ in keys]
    found = await store.batch_get(keys, into, **options)
    assert all(
        value == value_of(key, nbytes) for key, value, hit in zip(keys, into, found, strict=True) if hit
    )
    return sum(found)


async def behind_a_relay(fleet, capacity):
    address = fleet.lab.silent_address()
    relay = await fleet.lab.relay(address)
    return await fleet.node(capacity, listen=address, advertise=relay.address), relay


async def until_all_see(count, *stores):
    await eventually(lambda: all(store.stats()["nodes"] == count for store in stores))


async def written(store):
    """Wait until all that the node has taken is in its files."""
    await store._service._flush()

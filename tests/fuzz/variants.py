"""Changes one value deep inside a message, and leaves the rest well formed."""

import json
import math

import msgpack

ODD = [
    *(None, True, 0, 1, 2, 3, -1, 255, 2**31, 2**32, 2**40, 2**63 - 1, 2**64 - 1, -(2**63)),
    *(0.5, -1.0, 1e308, math.inf, math.nan, "", "a", "0", b"", b"a"),
    *([], [0], [[]], [None, None], {}, {"a": 0}, {b"a": b""}, msgpack.ExtType(1, b"")),
]


def packed(*values):
    return b"".join(map(msgpack.packb, values))


def unpacked(data):
    """The values at the start of a msgpack stream."""
    unpacker, values = msgpack.Unpacker(strict_map_key=False, max_buffer_size=len(data) + 1), []
    unpacker.feed(data)
    try:
        values.extend(unpacker)
    except (TypeError, ValueError):
        return []
    return values


def places(value, put):
    """Each value within `value`, with a function that gives the whole again with another in its place."""
    yield value, put
    if isinstance(value, list):
        for at, item in enumerate(value):
            yield from places(item, lambda new, at=at: put([*value[:at], new, *value[at + 1 :]]))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from places(item, lambda new, key=key: put(value | {key: new}))
    elif isinstance(value, bytes) and [type(inner) for inner in unpacked(value)] in ([list], [dict]):
        yield from places(unpacked(value)[0], lambda new: put(msgpack.packb(new)))


def places_in(data):
    """The same for bytes that are JSON, or else a msgpack stream."""
    if data[:2] in (b'{"', b"[{"):
        return list(
            places(json.loads(data), lambda new: json.dumps(new, default=str, skipkeys=True).encode())
        )
    return list(places(unpacked(data), lambda new: packed(*new if isinstance(new, list) else [new])))


def resized(value):
    return [value[:-1], value[1:], value + value[-1:]] if isinstance(value, list | str | bytes) else []


def every_variant(data):
    for value, put in places_in(data):
        yield from map(put, ODD + resized(value))


def some_variant(data, random, mutate_bytes):
    found = places_in(data)
    value, put = random.choice(found)
    if isinstance(value, bytes) and random.random() < 0.5:
        return put(mutate_bytes(value))
    if isinstance(value, str) and random.random() < 0.5:
        return put(mutate_bytes(value.encode()).decode(errors="replace"))
    near = [value - 1, value + 1, value * 2] if type(value) is int else resized(value)
    return put(random.choice(random.choice([ODD, near or ODD, [other for other, _ in found]])))

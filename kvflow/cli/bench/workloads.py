"""The workloads, which docs/benchmarks.md defines, as steps that each need one allocation."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial

import kvflow
from kvflow.cli.bench import ranks
from kvflow.cli.bench.errors import BenchError, UnavailableError
from kvflow.cli.bench.method.clocks import one_by_one
from kvflow.cli.bench.method.sizes import KIB, MIB, PINGS, RANKS, Shape, Sizes
from kvflow.cli.bench.method.timing import Timing, percentiles, rate
from kvflow.cli.bench.pair import Path, linked, new_seed, pick, with_listeners_cpu
from kvflow.control.address import Address

Cases = dict[str, dict[str, float]]  # each case's figures

PROBE = Shape((256 * KIB,), blocks=2, moved=1)  # too large to travel with its request
_OPS = "pull", "push"


@dataclass(frozen=True)
class Step:
    workload: str
    detail: str
    shape: Shape | None  # None if it moves no blocks, and so is the same on every path
    measure: Callable[[Path], Awaitable[Cases]]


def steps(sizes: Sizes) -> Iterator[Step]:
    for name, shape in ("paged", sizes.paged), ("small", sizes.small):
        yield Step(name, "", shape, partial(_throughput, shape, ""))
    yield Step("concurrent", "", sizes.concurrent, partial(_concurrent, sizes.concurrent))
    for case, (op, nbytes) in PINGS.items():
        yield Step("latency", case, sizes.ping(nbytes), partial(_latency, sizes.ping(nbytes), case, op))
    yield Step("store", "", sizes.paged, partial(_store, sizes.paged))
    for shape in sizes.sweep:
        nbytes = shape.block_nbytes[0]
        size = f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"
        yield Step("sweep", size, shape, partial(_throughput, shape, f" {size}"))
    for count in RANKS:
        yield Step("barrier", f"x{count}", None, partial(_barrier, count))


def node_capacity(shape: Shape) -> int:
    return 2 * sum(shape.block_nbytes) * shape.moved


async def probe(path: Path) -> None:
    """Raise `UnavailableError` unless blocks cross both ways on this path."""
    try:
        await _throughput(PROBE, "", path)
    except (kvflow.DeviceError, kvflow.InvalidArgumentError, kvflow.CapacityError) as error:
        raise UnavailableError(str(error)) from error


async def _throughput(shape: Shape, suffix: str, path: Path) -> Cases:
    async with linked(path, shape) as pair:
        return {op + suffix: rate(await pair.rounds(op)) for op in _OPS}


async def _concurrent(shape: Shape, path: Path) -> Cases:
    cases = {}
    async with linked(path, shape) as pair:
        for op in _OPS:
            rounds = await pair.rounds(op, block_by_block=True, at_once=True)
            late = percentiles(timing.samples for timing in rounds)
            cases[op] = rate(rounds) | {"late_p99_ms": late["p99_us"] / 1e3}
    return cases


async def _latency(shape: Shape, case: str, op: str, path: Path) -> Cases:
    async with linked(path, shape) as pair:
        return {case: percentiles(timing.samples for timing in await pair.rounds(op, block_by_block=True))}


async def _store(shape: Shape, path: Path) -> Cases:
    """This end puts blocks into the listener's node, then gets them into other blocks."""
    port, node = await path.remote.call("node", astuple(shape), path.address.host)
    engine = path.engine(registry=f"tcp://{Address(path.address.host, port)}")
    with _further_port():
        await engine.start(timeout=path.wait)
    async with engine, kvflow.Store(engine, namespace="bench") as store:
        with _further_port():
            path.expect((await engine.link(node, timeout=path.wait)).transport)
        ours = path.blocks(engine, shape)

        async def transfer(op: str, blocks: list[int], _: list[int]) -> None:
            if op == "put":
                right = set(await store.put_blocks(keys, ours.cache, blocks)) == {"stored"}
            else:
                right = all(await store.get_blocks(keys, ours.cache, blocks))
            if not right:
                raise BenchError(f"the store's {op} failed for some keys")

        async def timed(op: str, blocks: list[int]) -> Timing:
            clock = partial(one_by_one, transfer, op, [(blocks, [])], ours.pool, [os.getpid()])
            return await with_listeners_cpu(path.remote, clock)

        puts, gets = [], []
        for _ in range(path.rounds + 1):
            source, sink, seed = pick(shape), pick(shape), new_seed()
            keys = [f"{seed}/{index}" for index in range(shape.moved)]
            ours.fill(source, seed)
            puts.append(await timed("put", source))
            ours.fill(sink, new_seed())  # the two lists may overlap
            gets.append(await timed("get", sink))
            ours.verify(sink, seed)
            await store.remove(keys, layouts=[ours.cache.layout])
    return {"put": rate(puts[1:]), "get": rate(gets[1:])}


async def _barrier(size: int, path: Path) -> Cases:
    """Half of the ranks are at each end. The times are those of this end's."""
    async with ranks.spawned(range(size // 2, size), size, path.rounds, path.trust) as ours:
        port = await path.remote.call("group", size, path.rounds)
        await ours.start(str(Address(path.address.host, port)), path.wait)
        with _further_port():
            await ours.joined()
        times = await ours.times()
        await path.remote.call("finish")
    return {f"{name} x{size}": percentiles(rank[name] for rank in times) for name in times[0]}


@contextmanager
def _further_port() -> Iterator[None]:
    try:
        yield
    except (kvflow.DeadlineError, kvflow.PeerLostError) as error:
        raise UnavailableError(f"it needs another of the listener's ports to be open ({error})") from error

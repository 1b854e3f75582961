"""What a routing rule does to the time to first token, on prefill workers with a cache and a speed.

The trace is played `time_scale` times as fast, so a proxy's own time counts that many times over. Each fake
worker has an LRU cache, says how large, and computes one request at a time. A token is 4 characters. The
plain rules are applied by the client, and pay for no proxy.
"""

import asyncio
import itertools
import json
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from statistics import mean

import uvloop
import xxhash

from benchmarks import traces
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.serving import processes
from benchmarks.serving.caching import text_of
from benchmarks.serving.client import Client
from benchmarks.sizes import Sizes
from benchmarks.traces import Trace
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pair import free_port
from kvflow.cli.harness.timing import percentiles
from kvflow.proxy.fleet.routing import fittest, place
from kvflow.proxy.fleet.workers import State, Worker
from kvflow.proxy.processes.shared import Shared
from kvflow.proxy.protocols import COMPLETIONS
from kvflow.proxy.request import Request, parse_object
from kvflow.proxy.urls import parse_url

SPEEDS = 8000, 5000  # tokens a second, for each worker
LONG_PROMPT = "1 MB prompt"
_WORKERS = 8
_CACHE_BLOCKS = 2500

_Ask = Callable[[bytes], Awaitable[bytes]]


def case_of(trace: str, speed: int) -> str:
    return f"{trace}, {speed} tokens/s"


def measure(row: Row, sizes: Sizes) -> Cases:
    if row.name == "kvflow-bootstrap":
        yield LONG_PROMPT, _long_prompt(sizes)
    for trace, speed in itertools.product(sizes.traces or [traces.seeded(sizes.replay_requests)], SPEEDS):
        decode, *prefills = (free_port() for _ in range(1 + _WORKERS))
        with ExitStack() as stack:
            arguments = speed * sizes.time_scale, _CACHE_BLOCKS, decode, *prefills
            stack.enter_context(processes.workers(row, "caching", decode, *arguments))
            if rule := row.options.get("rule"):
                ask = _RULES[rule]([_caller(port) for port in prefills])
            else:
                ask = _caller(stack.enter_context(processes.proxy(row, prefills, decode, by_cache=True))[0])
            yield case_of(trace.name, speed), uvloop.run(_replay(trace, ask, sizes.time_scale))


async def _replay(trace: Trace, ask: _Ask, time_scale: int) -> Figures:
    """Times are the trace's. Each counts from when its request was due."""

    async def timed(due: float, body: bytes) -> tuple[float, int]:
        answer = await ask(body)
        if b'"hits"' not in answer:
            raise MeasurementError(f"a wrong answer: {answer[:200]!r}")
        return (time.monotonic() - due) * time_scale, json.loads(answer)["hits"]

    began, asked = time.monotonic(), []
    for due, burst in itertools.groupby(trace.requests, lambda request: began + request.seconds / time_scale):
        bodies = [
            b'{"model":"m","prompt":"%b"}' % text_of(each.blocks, each.tokens).encode() for each in burst
        ]
        await asyncio.sleep(due - time.monotonic())
        asked += [asyncio.create_task(timed(due, body)) for body in bodies]
        await asyncio.sleep(0)
    seconds, hits = zip(*await asyncio.gather(*asked), strict=True)
    p99 = sorted(seconds)[len(seconds) * 99 // 100]
    return {"mean_s": mean(seconds), "p99_s": p99, "percent": 100 * sum(hits) / trace.tokens}


def _caller(port: int) -> _Ask:
    idle: list[Client] = []

    async def ask(body: bytes) -> bytes:
        client = idle.pop() if idle else await Client.connect(port)
        answer = await client.post(body)
        idle.append(client)
        return answer

    return ask


def _round_robin(workers: list[_Ask]) -> _Ask:
    turns = itertools.cycle(workers)
    return lambda body: next(turns)(body)


def _least_calls(workers: list[_Ask]) -> _Ask:
    """A call counts 1, and 1 for each 16 KiB. A prefix keeps its worker unless that is far behind."""
    loads, turns, last = [0.0] * len(workers), itertools.count(1), [0] * len(workers)
    holders: dict[int, int] = {}

    async def ask(body: bytes) -> bytes:
        ends = itertools.takewhile(len(body).__ge__, (int(256 * 1.5**power) for power in itertools.count()))
        prefixes = [xxhash.xxh3_64_intdigest(memoryview(body)[:end]) for end in ends]
        least = min(range(len(workers)), key=lambda at: (round(loads[at], 6), last[at]))
        sticky = (holders[prefix] for prefix in reversed(prefixes) if prefix in holders)
        chosen = next((at for at in sticky if loads[at] <= 1.25 * loads[least] + 2), least)
        holders.update(dict.fromkeys(prefixes, chosen))
        last[chosen], weight = next(turns), 1 + len(body) / (16 << 10)
        loads[chosen] += weight
        try:
            return await workers[chosen](body)
        finally:
            loads[chosen] -= weight

    return ask


_RULES = {"round robin": _round_robin, "least calls": _least_calls}


def _long_prompt(sizes: Sizes) -> Figures:
    """Both workers are picked, from eight each. Every other prompt is new, and the rest have been seen."""
    shared, url, slots = Shared(), parse_url("127.0.0.1:1"), itertools.count(1)
    pools = [
        [
            Worker(State(role, url, slot, slot << 32, True), shared.counters)
            for slot in itertools.islice(slots, 8)
        ]
        for role in ("prefill", "decode")
    ]
    samples = []
    for _ in range(sizes.pings // 2 + 1):
        fields = parse_object(b'{"prompt":"%b"}' % os.urandom(500_000).hex().encode())
        for _ in range(2):
            request = Request(COMPLETIONS, "POST", "/", "id", fields, 1_000_000, b"", None, None)
            began = time.perf_counter()
            for pool in pools:
                place(request, fittest(pool, ()), shared.prefixes)
            samples.append(time.perf_counter() - began)
    return percentiles([samples])

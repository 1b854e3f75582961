"""A proxy between fake workers and clients: what it adds to a request, and how much it carries.

Requests are 2 KiB. The one prefill and one decode worker write each event by itself, and share the cores with
the clients and the proxy. A proxy that falls behind sends all waiting events in one write, so a chunk costs
less in the flood of `chunks` than at the pace of `streams`.
"""

import asyncio
import json
import re
import resource
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.serving import processes
from benchmarks.serving.client import Client
from benchmarks.serving.workers import streamed_answer, whole_answer
from benchmarks.sizes import Sizes
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pair import free_port
from kvflow.cli.harness.timing import cpu_seconds, percentiles

_WORDS = " word" * 400
# When many streams are open, they have this many events a second between them, or at most 10 each.
_EVENTS_PER_S = 20_000
# They are opened so many at a time. A proxy needs two descriptors for each, and one more while it opens.
_WAVE = 250


def measure(row: Row, sizes: Sizes) -> Cases:
    prefill, decode = free_port(), free_port()
    with (
        processes.workers(row, "workers", decode, prefill, decode),
        processes.proxy(row, [prefill], decode) as (port, pids),
    ):
        load = _Load(port, pids, sizes)
        room = len(pids) * (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 4 * _WAVE) // 2
        for case, work in (
            ("one at a time", lambda: load.latency(prefill, decode, row.options["flow"] == "pull")),
            ("many streams", lambda: load.streams(sizes.streams)),  # First: memory is the peak so far.
            ("requests", load.requests),
            ("chunks", load.chunks),
            ("most streams", lambda: load.streams(min(5 * sizes.streams, room))),
        ):
            try:
                yield case, uvloop.run(asyncio.wait_for(work(), processes.WAIT_TIMEOUT))
            except OSError as error:
                raise MeasurementError(f"{case}: {error!r}") from None


def _request(number: int, **fields: object) -> bytes:
    return json.dumps({"model": "m", "prompt": f"{number}{_WORDS}", "max_tokens": 16} | fields).encode()


def _check(number: int, answer: bytes) -> None:
    if answer != whole_answer(b"%d" % number):
        raise MeasurementError(f"a wrong answer: {answer[:200]!r}")


@asynccontextmanager
async def _clients(*ports: int) -> AsyncIterator[list[Client]]:
    clients = []
    try:
        for port in ports:
            clients.append(await Client.connect(port))
        yield clients
    finally:
        for client in clients:
            client.close()


class _Load:
    def __init__(self, port: int, pids: list[int], sizes: Sizes) -> None:
        self._port = port
        self._pids = pids
        self._sizes = sizes

    async def latency(self, prefill_port: int, decode_port: int, in_turn: bool) -> Figures:
        """Rounds through the proxy alternate with rounds that make its two calls directly."""
        body, direct_body = _request(1), _request(1, bootstrap_room=1)
        async with _clients(self._port, prefill_port, decode_port) as [proxy, prefill, decode]:

            async def directly() -> bytes:
                prefilled = prefill.post(direct_body)
                if in_turn:
                    await prefilled
                decoded = decode.post(direct_body)
                await prefilled
                return await decoded

            rounds: tuple[list[list[float]], list[list[float]]] = [], []
            for _ in range(1 + self._sizes.rounds):
                for call, samples in zip((directly, lambda: proxy.post(body)), rounds, strict=True):
                    samples.append([])
                    for _ in range(self._sizes.pings):
                        began = time.perf_counter()
                        answer = await call()
                        samples[-1].append(time.perf_counter() - began)
                        _check(1, answer)
        direct, proxied = (percentiles(samples[1:]) for samples in rounds)
        return {"added_us": proxied["p50_us"] - direct["p50_us"], **proxied}

    async def requests(self) -> Figures:
        each = self._sizes.pings // 4

        async def ask(number: int, client: Client) -> None:
            body = _request(number)
            for _ in range(each):
                _check(number, await client.post(body))

        async with _clients(*[self._port] * self._sizes.in_flight) as clients:
            rounds = []
            for _ in range(1 + self._sizes.rounds):
                with self._timed(each * len(clients), rounds):
                    await asyncio.gather(*map(ask, range(len(clients)), clients))
        return _medians(rounds[1:])

    async def chunks(self) -> Figures:
        """Workers step as fast as they can."""
        rounds: list[Figures] = []
        for _ in range(1 + self._sizes.rounds):
            if lost := await self._stream(self._sizes.in_flight, 4 * self._sizes.pings, 0, rounds):
                raise MeasurementError(f"{lost} streams were wrong")
        return _medians(rounds[1:])

    async def streams(self, count: int) -> Figures:
        """No stream gets its second event until all are open."""
        rounds: list[Figures] = []
        lost = await self._stream(count, self._sizes.pings // 8 + 1, max(count / _EVENTS_PER_S, 0.1), rounds)
        status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in self._pids)
        peak = sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))
        return {"streams": count, "lost": lost, "peak_mib": peak / 1024, "cpu_us": rounds[0]["cpu_us"]}

    async def _stream(self, count: int, events: int, pause: float, rounds: list[Figures]) -> int:
        fields = {"stream": True, "max_tokens": events, "user": f"{count} {pause}"}
        bodies = [_request(number, **fields) for number in range(count)]
        async with _clients(*[self._port] * count) as clients:
            with self._timed(count * events, rounds):
                asked = []
                for first in range(0, count, _WAVE):
                    wave = clients[first : first + _WAVE]
                    asked += map(Client.post, wave, bodies[first:])
                    await asyncio.gather(*(client.answering.wait() for client in wave))
                answers = await asyncio.gather(*asked)
        return sum(answer != streamed_answer(b"%d" % number, events) for number, answer in enumerate(answers))

    @contextmanager
    def _timed(self, count: int, rounds: list[Figures]) -> Iterator[None]:
        began, cpu = time.perf_counter(), cpu_seconds(self._pids)
        yield
        elapsed, used = time.perf_counter() - began, cpu_seconds(self._pids) - cpu
        rounds.append({"per_s": count / elapsed, "cpu_us": used / count * 1e6})


def _medians(rounds: list[Figures]) -> Figures:
    return {name: median(float(figures[name]) for figures in rounds) for name in rounds[0]}

"""A proxy between fake workers and clients: what it adds to a request, and how much it carries."""

import asyncio
import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.environment import PACKAGE, interpreter, log_path
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.serving.client import Client
from benchmarks.serving.workers import streamed_answer, whole_answer
from benchmarks.sizes import Sizes
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pair import free_port
from kvflow.cli.harness.timing import cpu_seconds, percentiles

_WAIT_TIMEOUT = 120
_WORDS = " word" * 400
# Seconds between a stream's events, when many are open.
_PACE = 0.1


def measure(row: Row, sizes: Sizes) -> Cases:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    port, prefill, decode = free_port(), free_port(), free_port()
    with _running(row, [sys.executable, "-m", "benchmarks.serving.workers", str(prefill), str(decode)]):
        uvloop.run(_until_up(decode))
        with _running(row, _command(row, port, prefill, decode)) as pid:
            uvloop.run(_until_up(port))
            load = _Load(port, pid, sizes)
            for case, work in (
                ("one at a time", lambda: load.latency(prefill, decode, row.options["flow"] == "pull")),
                ("many streams", load.streams),  # Before heavier loads: memory is the peak so far.
                ("requests", load.requests),
                ("chunks", load.chunks),
            ):
                try:
                    yield case, uvloop.run(asyncio.wait_for(work(), _WAIT_TIMEOUT))
                except OSError as error:
                    raise MeasurementError(f"{case}: {error!r}") from None


def _command(row: Row, port: int, prefill: int, decode: int) -> list[str]:
    shared = f"--host 127.0.0.1 --port {port}"
    shared += f" --prefill http://127.0.0.1:{prefill} --decode http://127.0.0.1:{decode}"
    if row.third_party:
        own = "sglang_router.launch_router --pd-disaggregation --policy round_robin --log-level warn"
        own += f" --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    else:
        own = f"kvflow proxy --flow {row.options['flow']}"
    return [interpreter(row), "-m", *own.split(), *shared.split()]


@contextmanager
def _running(row: Row, command: list[str]) -> Iterator[int]:
    with (
        log_path(row).open("a") as log,
        subprocess.Popen(command, cwd=PACKAGE.parent, stdout=log, stderr=log) as child,
    ):
        try:
            yield child.pid
        finally:
            child.kill()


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


async def _until_up(port: int) -> None:
    give_up = time.monotonic() + _WAIT_TIMEOUT
    while time.monotonic() < give_up:
        with suppress(OSError):
            async with _clients(port) as [client]:
                if await client.post(_request(0, bootstrap_room=0)) == whole_answer(b"0"):
                    return
        await asyncio.sleep(0.05)
    raise MeasurementError("a server did not come up")


class _Load:
    def __init__(self, port: int, pid: int, sizes: Sizes) -> None:
        self._port = port
        self._pid = pid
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

    async def streams(self) -> Figures:
        """No stream gets its second event until all are open."""
        rounds: list[Figures] = []
        lost = await self._stream(self._sizes.streams, self._sizes.pings // 8 + 1, _PACE, rounds)
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_text())[0]
        return {"lost": lost, "peak_mib": int(peak) / 1024, "cpu_us": rounds[0]["cpu_us"]}

    async def _stream(self, count: int, events: int, pause: float, rounds: list[Figures]) -> int:
        fields = {"stream": True, "max_tokens": events, "user": f"{count} {pause}"}
        bodies = [_request(number, **fields) for number in range(count)]
        async with _clients(*[self._port] * count) as clients:
            with self._timed(count * events, rounds):
                answers = await asyncio.gather(*map(Client.post, clients, bodies))
        return sum(answer != streamed_answer(b"%d" % number, events) for number, answer in enumerate(answers))

    @contextmanager
    def _timed(self, count: int, rounds: list[Figures]) -> Iterator[None]:
        began, cpu = time.perf_counter(), cpu_seconds([self._pid])
        yield
        elapsed, used = time.perf_counter() - began, cpu_seconds([self._pid]) - cpu
        rounds.append({"per_s": count / elapsed, "cpu_us": used / count * 1e6})


def _medians(rounds: list[Figures]) -> Figures:
    return {name: median(float(figures[name]) for figures in rounds) for name in rounds[0]}

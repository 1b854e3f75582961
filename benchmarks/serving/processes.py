"""Starting a row's proxy, and its fake workers."""

import asyncio
import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import uvloop

from benchmarks.environment import PACKAGE, interpreter, log_path
from benchmarks.rows import Row
from benchmarks.serving.client import Client
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pair import free_port

WAIT_TIMEOUT = 120


@contextmanager
def workers(row: Row, module: str, port: int, *arguments: int) -> Iterator[None]:
    """`port` is the last one that they open."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _running(row, [sys.executable, "-m", f"benchmarks.serving.{module}", *map(str, arguments)]):
        uvloop.run(_until_up(port, b"", b"served_model_name"))
        yield


@contextmanager
def proxy(
    row: Row, prefills: Sequence[int], decode: int, *, by_cache: bool = False
) -> Iterator[tuple[int, list[int]]]:
    """Give its port and its processes."""
    port, urls = free_port(), [f"http://127.0.0.1:{prefill}" for prefill in prefills]
    fleet = f"--prefill {' --prefill '.join(urls)} --decode http://127.0.0.1:{decode}"
    if row.third_party:
        own = "sglang_router.launch_router --log-level warn"
        own += f" --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        # With --pd-disaggregation, its cache-aware policy picks at random. So it gets only prefill.
        if by_cache:
            fleet = f"--policy cache_aware --eviction-interval-secs 1 --worker-urls {' '.join(urls)}"
        else:
            fleet += " --pd-disaggregation --policy round_robin"
    else:
        own = f"kvflow proxy --flow {row.options['flow']} --max-in-flight 20000"
        own += f" --workers {row.options.get('processes', 1)}"
    with _running(
        row, [interpreter(row), "-m", *f"{own} {fleet} --host 127.0.0.1 --port {port}".split()]
    ) as pid:
        uvloop.run(_until_up(port, json.dumps({"model": "m", "prompt": "0"}).encode(), b'"choices"'))
        yield port, [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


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


async def _until_up(port: int, body: bytes, expected: bytes) -> None:
    give_up = time.monotonic() + WAIT_TIMEOUT
    while time.monotonic() < give_up:
        with suppress(OSError), closing(await Client.connect(port)) as client:
            if expected in await client.post(body):
                return
        await asyncio.sleep(0.05)
    raise MeasurementError("a server did not come up")

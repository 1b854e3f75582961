"""What the connector's two halves take of each of vLLM's steps, with many requests in flight.

This stands in for vLLM's engine loop, and makes the calls that `KVFlowConnector` passes on.

The requests are all queued with tickets, waiting for a frozen store node, loading, or held, and each waiting
one is asked about on every step. In a turnover they are running, while on each step one arrives and is
admitted, and one finishes and is saved. Keys are hashed on other threads, off this clock.
"""

import contextlib
import itertools
import signal
import subprocess
import sys
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import kvflow
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow.blocking.runner import Runner
from kvflow.cli.harness.errors import MeasurementError
from kvflow.integrations.common.identity import Identity
from kvflow.integrations.vllm.adapters import Adapters
from kvflow.integrations.vllm.caches import Model
from kvflow.integrations.vllm.groups import KVCacheGroup
from kvflow.integrations.vllm.options import Options
from kvflow.integrations.vllm.scheduler import Scheduler
from kvflow.integrations.vllm.worker import Worker, WorkerRank

IN_FLIGHT = 256
QUEUED, LOOKING_UP, LOADING, HELD = STATES = "queued with tickets", "looking up", "loading", "held"
PROMPTS = 1024, 8192  # In tokens. Where no request comes or goes, their length does not count.
TURNOVERS = {f"one in and one out, {tokens} tokens": tokens for tokens in PROMPTS}

_BLOCK_SIZE, _BLOCKS = 16, 8192
_MODEL_SECONDS = 0.002  # For which the engine's loop sleeps in each step, as it does for an accelerator.
_TIMEOUT = 30
_NUMBERS = itertools.count()


def _request(tokens: int, params: dict[str, Any] | None = None, number: int | None = None) -> Any:
    """Those with one `number` have the same prompt. Since 0.35, vLLM keeps tokens in such an array."""
    number = next(_NUMBERS) if number is None else number
    return SimpleNamespace(
        request_id=f"cmpl-{next(_NUMBERS):032}",
        number=number,
        _all_token_ids=array("i", range(number, number + tokens)),
        num_prompt_tokens=tokens,
        num_tokens=tokens + 1,
        num_computed_tokens=tokens,
        num_in_flight_tokens=0,
        status=SimpleNamespace(name="FINISHED_STOPPED"),
        kv_transfer_params=params,
        prompt_embeds=None,
        mm_features=[],
        lora_request=None,
        cache_salt=None,
        resumable=False,
    )


def _blocks(tokens: int) -> list[list[int]]:
    return [list(range(1, 1 + tokens // _BLOCK_SIZE))]


class _Server(contextlib.ExitStack):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        parsed, groups = Options.parse(options), [KVCacheGroup(("layer",), _BLOCK_SIZE, "full")]
        self.worker = Worker(parsed, groups, WorkerRank(0, 1))
        self.callback(self.worker.close)
        model = Model(Identity("model", ""), {"layer": kvflow.Shard(0, 1, 1)}, _BLOCKS, {"layer": "PLAIN"})
        self.worker.register({"layer": np.ones((_BLOCKS, 1, _BLOCK_SIZE, 8), np.float16)}, model)
        adapters = Adapters(None, lambda *_: "", 0, immutable=False)
        self.scheduler = Scheduler(parsed, groups, adapters, produces=True, consumes=True)
        self.callback(self.scheduler.close)
        self.scheduler.set_workers([self.worker.info()])
        self.ended = 0

    def prefill(self, tokens: int) -> Any:
        """Give the request that decode would get. The worker offers its blocks in the next step."""
        self.scheduler.add(request := _request(tokens, {"do_remote_decode": True}))
        return _request(tokens, self.scheduler.finish(request, _blocks(tokens))[1], request.number)

    def step(self, schedule: Callable[[], object] = lambda: None) -> tuple[float, float]:
        """Give the scheduler's seconds, and the worker's."""
        scheduler, worker, began = self.scheduler, self.worker, time.perf_counter()
        schedule()
        metadata, scheduled = scheduler.take_metadata(), time.perf_counter()
        worker.start(metadata)
        started = time.perf_counter()
        time.sleep(_MODEL_SECONDS)
        computed = time.perf_counter()
        report = worker.poll(())
        failures = worker.stats and sum(each.failures for each in worker.stats.take().transfers.values())
        polled = time.perf_counter()
        scheduler.failed(report.causes)
        scheduler.loaded(report.loaded)
        scheduler.saves.update(report.released, report.short_saves)
        scheduler.saves.take_ended()
        if scheduler.stats:
            scheduler.stats.take().to_dict()
        updated = time.perf_counter()
        if failures:
            raise MeasurementError("a transfer failed")
        self.ended += len(report.loaded) + len(report.released)
        return scheduled - began + updated - polled, started - scheduled + polled - computed

    def ask_about(self, waiting: Sequence[Any]) -> set[int | None]:
        """vLLM stops at the first for which it has no blocks, so asking about all is its worst case."""
        return {self.scheduler.matched_tokens(request, 0) for request in waiting}


def _figures(times: Sequence[tuple[float, float]]) -> Figures:
    scheduler, worker = np.array(times).T * 1e6
    return {
        "p50_us": float(np.median(scheduler)),
        "p99_us": float(np.percentile(scheduler, 99)),
        "worker_p50_us": float(np.median(worker)),
    }


def _steady(server: _Server, steps: int, waiting: Sequence[Any] = (), answer: int | None = None) -> Figures:
    times = [server.step(lambda: server.ask_about(waiting)) for _ in range(steps + 10)][10:]
    if server.ended or server.ask_about(waiting) - {answer}:
        raise MeasurementError("a request left its state")
    return _figures(times)


def _handoffs(steps: int) -> Cases:
    tokens = PROMPTS[0]
    with _Server() as prefill, _Server() as decode:
        waiting = [prefill.prefill(tokens) for _ in range(IN_FLIGHT)]
        for request in waiting:
            decode.scheduler.add(request)
        yield QUEUED, _steady(decode, steps, waiting, tokens - 1)
        # Prefill's worker has yet to make its offers, so the loads wait.
        for request in waiting:
            decode.scheduler.allocated(request, _blocks(tokens), tokens - 1)
        yield LOADING, _steady(decode, steps)
    with _Server() as prefill:
        for _ in range(IN_FLIGHT):
            prefill.prefill(tokens)
        yield HELD, _steady(prefill, steps)


def _turnover(server: _Server, tokens: int, steps: int) -> Figures:
    """On each step a request arrives and is looked up, one is admitted, and one finishes and is saved."""
    scheduler, blocks = server.scheduler, _blocks(tokens)
    waiting, running = deque[Any](), deque(_request(tokens) for _ in range(IN_FLIGHT))
    for request in running:
        scheduler.add(request)
    arriving = [_request(tokens) for _ in range(steps)]

    def schedule() -> None:
        waiting.append(request := arriving.pop())
        scheduler.add(request)
        while waiting and scheduler.matched_tokens(waiting[0], 0) is not None:
            scheduler.allocated(waiting[0], blocks, 0)
            running.append(waiting.popleft())
        scheduler.finish(running.popleft(), blocks)

    times = []
    for step in range(steps):
        times.append(server.step(schedule))
        while server.ended <= step:  # A model's step is long enough for a save to end.
            server.step()
    return _figures(times)


@contextlib.contextmanager
def _store() -> Iterator[tuple[dict[str, Any], "subprocess.Popen[bytes]"]]:
    """The options of a server that uses a store, and the process of its one node."""
    with contextlib.ExitStack() as stack:
        runner, registry = Runner(), kvflow.Registry("127.0.0.1:0")
        runner.start()
        stack.callback(runner.stop)
        runner.run(registry.start())
        stack.callback(lambda: runner.run(registry.close()))
        command = [sys.executable, "-m", "kvflow", "store", "--registry", registry.url, "--capacity", "64MiB"]
        node = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(node.kill)
        if not (node.stdout and node.stdout.readline()):
            raise MeasurementError("the store's node did not start")
        yield {"store": True, "registry": registry.url, "lookup_timeout": _TIMEOUT}, node


def measure(_: Row, sizes: Sizes) -> Cases:
    steps = min(30 * sizes.rounds, 1000)  # A frozen node is given up after 10 s.
    yield from _handoffs(steps)
    with _store() as (options, node):
        for case, tokens in TURNOVERS.items():
            with _Server(**options) as server:
                yield case, _turnover(server, tokens, steps)
        with _Server(**options) as server:
            node.send_signal(signal.SIGSTOP)
            waiting = [_request(PROMPTS[0]) for _ in range(IN_FLIGHT)]
            for request in waiting:
                server.scheduler.add(request)
            yield LOOKING_UP, _steady(server, steps, waiting)

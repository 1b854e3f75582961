"""What the back end takes of each of an SGLang scheduler's steps, with many requests in flight.

This stands in for the two schedulers, and makes their calls.
"""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from benchmarks.workloads.vllm import IN_FLIGHT
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.timing import percentiles
from kvflow.integrations.sglang.bootstrap import Bootstrap
from kvflow.integrations.sglang.caches import Caches, Memory
from kvflow.integrations.sglang.decode import Decode
from kvflow.integrations.sglang.options import HandoffOptions
from kvflow.integrations.sglang.polls import FAILED, SUCCESS, WAITING_FOR_INPUT
from kvflow.integrations.sglang.pools import Buffer, Pool
from kvflow.integrations.sglang.prefill import Prefill
from kvflow.integrations.sglang.ranks import Rank
from kvflow.integrations.sglang.receiver import Receiver
from kvflow.integrations.sglang.sender import Sender

ROLES = "prefill", "decode"
_PAGES, _PAGE_NBYTES, _PATIENCE = 64, 256, 600


def measure(_: Row, sizes: Sizes) -> Cases:
    """On each step one request arrives and one is handed over, and all are polled."""
    with contextlib.ExitStack() as stack:
        bootstrap = stack.enter_context(HandoffOptions().engine(0))
        address, rooms, _ = str(bootstrap.address), itertools.count(), Bootstrap(bootstrap, _PATIENCE)
        prefill, decode = _manager(stack, Prefill), _manager(stack, Decode)
        prefill.node.post(prefill.node.join(address, 0))
        senders, receivers = deque[Sender](), deque[Receiver]()
        spent = dict.fromkeys(ROLES, 0.0)

        def timed(role: str, call: Callable[..., Any], *arguments: Any) -> Any:
            began = time.perf_counter()
            result = call(*arguments)
            spent[role] += time.perf_counter() - began
            return result

        def arrive() -> None:
            room = next(rooms)
            senders.append(timed("prefill", Sender, prefill, address, room))
            receivers.append(receiver := timed("decode", Receiver, decode, address, room))
            timed("decode", receiver.init, 0)
            _wait(receiver, WAITING_FOR_INPUT)
            timed("decode", receiver.send_metadata, _pages_of(room), room % (IN_FLIGHT + 1), [])
            _wait(senders[-1], WAITING_FOR_INPUT)

        def leave() -> None:
            sender, receiver = senders.popleft(), receivers.popleft()
            pages = _pages_of(sender.bootstrap_room)
            timed("prefill", lambda: (sender.pop_decode_prefix_len(), sender.init(_PAGES, 0)))
            timed("prefill", sender.send, pages, [])
            for role, end in zip(ROLES, (sender, receiver), strict=True):
                _wait(end, SUCCESS)
                timed(role, end.clear)

        for _ in range(IN_FLIGHT):
            arrive()
        times: dict[str, list[float]] = {role: [] for role in ROLES}
        for _ in range(30 * sizes.rounds):
            spent.update(dict.fromkeys(ROLES, 0.0))
            arrive()
            leave()
            for role, ends in zip(ROLES, (senders, receivers), strict=True):
                timed(role, _poll, ends)
                times[role].append(spent[role])
    for role in ROLES:
        yield role, percentiles([times[role]])


def _manager(stack: contextlib.ExitStack, kind: type[Prefill] | type[Decode]) -> Any:
    engine, memory = stack.enter_context(HandoffOptions().engine(0)), []
    for name, items in ("kv", _PAGES * (IN_FLIGHT + 1)), ("aux", IN_FLIGHT + 1):
        array = np.ones((items, _PAGE_NBYTES), np.uint8)
        memory.append((array, [Pool(name, {0: [Buffer.dense(array.ctypes.data, items, _PAGE_NBYTES)]}, 1)]))
    caches = Caches(engine, Memory(memory[0][1], memory[1][1], []), Rank(), "model")
    stack.callback(lambda: (caches.unregister(), memory.clear()))
    return SimpleNamespace(node=kind(engine, caches, Rank(), _PATIENCE, lambda _: None))


def _pages_of(room: int) -> Any:
    return np.arange(_PAGES) + room % (IN_FLIGHT + 1) * _PAGES


def _poll(ends: Iterable[Sender | Receiver]) -> list[int]:
    return [end.poll() for end in ends]


def _wait(end: Sender | Receiver, wanted: int) -> None:
    while (state := end.poll()) != wanted:
        if state == FAILED:
            raise MeasurementError(f"the hand-off of room {end.bootstrap_room} failed")
        time.sleep(0.001)

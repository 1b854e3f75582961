"""Kills or freezes the target mid-transfer, and watches from outside what still lands in the destination.

The signal is sent once the first bytes of a `paged` transfer are in. Bytes are counted through /proc/PID/mem:
when the call has returned or been cancelled, and again a while after a frozen target is resumed.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals

import numpy as np

from benchmarks.pair import RowPair, linked
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from kvflow import KVFlowError
from kvflow.cli.harness.pair import OPS

_AFTERMATH_SECONDS = 3
_CHUNK_NBYTES = 1 << 20


def measure(row: Row, sizes: Sizes) -> Cases:
    ops = ["pull"] if row.is_store else OPS
    with ThreadPoolExecutor() as threads:  # the cases mostly wait
        cases = {
            f"{signal.name} {op}": threads.submit(_case, row, sizes, op, signal)
            for signal in (SIGKILL, SIGSTOP)
            for op in ops
        }
    for name, future in cases.items():
        yield name, future.result()


def _case(row: Row, sizes: Sizes, op: str, signal: Signals) -> Figures:
    moved = sizes.paged.moved
    try:
        with linked(row, replace(sizes.paged, blocks=moved + 1)) as pair:
            blocks = pair.rng.sample(range(moved), moved)
            (pair.initiator if op == "push" else pair.target).call("fill", blocks, 1)
            if row.is_store:
                pair.target.call("one_by_one", "push", [(blocks, blocks)])
            else:  # opens the connections with the spare block, which holds zeros
                spare = [([moved], [moved])]
                pair.timed(op, spare)
            return _interrupt(pair, op, blocks, signal, sizes.fault_timeout)
    except KVFlowError as error:  # a library that crashes or hangs here is a finding
        return {"outcome": str(error)}


def _interrupt(pair: RowPair, op: str, blocks: list[int], signal: Signals, timeout: float) -> Figures:
    sink = pair.target if op == "push" else pair.initiator
    address, nbytes = sink.call("extent")
    first_tensor_nbytes = len(blocks) * pair.geometry.block_nbytes[0]
    with open(f"/proc/{sink.pid}/mem", "rb", buffering=0) as memory:
        fd = memory.fileno()
        pair.target.send("serve", op, [(blocks, blocks)])
        pair.initiator.send("attempt", op, (blocks, blocks), timeout)
        while not _landed(fd, address, first_tensor_nbytes) and not pair.initiator.connection.poll():
            pass
        os.kill(pair.target.pid, signal)
        signalled = time.monotonic()
        outcome, returned = pair.initiator.reply(timeout + 30)

        figures = {"after_s": returned - signalled}
        if signal == SIGSTOP or sink is pair.initiator:  # else the destination is gone
            before = _landed(fd, address, nbytes)
            os.kill(pair.target.pid, SIGCONT)
            time.sleep(_AFTERMATH_SECONDS)
            late = _landed(fd, address, nbytes) - before
            figures |= {"landed_mb": before / 1e6, "landed_late_mb": late / 1e6}
        return figures | {"outcome": outcome}


def _landed(fd: int, address: int, nbytes: int) -> int:
    """The bytes that have been written to a range that began as zeros."""
    chunks = (
        os.pread(fd, min(_CHUNK_NBYTES, nbytes - at), address + at) for at in range(0, nbytes, _CHUNK_NBYTES)
    )
    return sum(8 * int(np.count_nonzero(np.frombuffer(chunk, np.uint64))) for chunk in chunks)

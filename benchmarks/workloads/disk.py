"""A store's disk tier: gets from a cold disk, and from memory while the disk is being written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks import fio
from benchmarks.conditions.stage import UnavailableError
from benchmarks.environment import disk_folder
from benchmarks.pair import RowPair, linked
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes, sweep_rounds
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.sizes import MIB, Geometry
from kvflow.cli.harness.timing import Timing, rate

NO_DISK, WRITING = "no disk", "while writing"
_GETS = 3  # in a round of `writing`


def cold(row: Row, sizes: Sizes) -> Cases:
    """Yields after each round, so that rows can take turns. No value is read twice.

    The values are only on the disk: kvflow's node has started again, and the page cache is dropped for the
    row's files. A row is not run unless the kernel counts every byte as read from a block device.
    """
    # All the rows are alive at once, so their pools are no larger than they must be.
    geometry, count = replace(sizes.paged, blocks=sizes.paged.moved), sweep_rounds(sizes) + 1
    with disk_folder(row) as folder:
        reads = fio.reads if row.driver == "fio" else _cold_gets
        for turn, gb_s in enumerate(reads(row, folder, geometry, count)):
            if turn:  # the first warms up
                yield "get", {"gb_s": gb_s}


def writing(row: Row, sizes: Sizes) -> Cases:
    """A put and at once some gets of its values, in turn on a node with a disk and one without.

    With the disk, a get counts only if the node still has bytes to write when it ends.
    """
    with (
        disk_folder(row) as folder,
        _linked_with_disk(row, folder, sizes.paged, sizes.rounds + 1) as with_disk,
        linked(row, sizes.paged) as without,
    ):
        rounds = [
            [_gets_after_a_put(without), _gets_after_a_put(with_disk)] for _ in range(sizes.rounds + 1)
        ][1:]
    yield NO_DISK, rate([timing for gets, _ in rounds for timing, _ in gets])
    if not (during := [get for _, gets in rounds for get in gets if get[1] is not None]):
        raise UnavailableError("the disk had always finished before a get had")
    timings, written = zip(*during, strict=True)
    disk_gb_s = sum(written) / sum(timing.seconds for timing in timings) / 1e9
    yield WRITING, rate(timings) | {"gets": len(timings), "disk_gb_s": disk_gb_s}


@contextmanager
def _linked_with_disk(row: Row, folder: Path, geometry: Geometry, batches: int) -> Iterator[RowPair]:
    # With room to spare, so that nothing is dropped, or written again for being old.
    capacity = max(3 * batches * geometry.moved_nbytes, 256 * MIB)
    with linked(row.with_options(folder=str(folder), disk_capacity=str(capacity)), geometry) as pair:
        yield pair


def _put(pair: RowPair, blocks: list[int]) -> tuple[list[int], int]:
    """The keys and the seed of new values."""
    seed = pair.rng.getrandbits(62)
    keys = list(range(seed, seed + len(blocks)))
    pair.initiator.call("fill", blocks, seed)
    pair.timed("push", [(blocks, keys)])
    return keys, seed


def _cold_gets(row: Row, folder: Path, geometry: Geometry, count: int) -> Iterator[float]:
    with _linked_with_disk(row, folder, geometry, count) as pair:
        batches = []
        for _ in range(count):
            batches.append(_put(pair, pair.pick()))
            pair.both("finish_writes", batches[-1][0])
        for end in pair.target, pair.initiator:
            end.call("empty_memory", [key for keys, _ in batches for key in keys])
        for keys, seed in batches:
            sink = pair.pick()
            pair.initiator.call("fill", sink, seed + 1)
            _drop_page_cache(folder)
            before = _read_nbytes(pair)
            timing = pair.timed("pull", [(sink, keys)])
            by_node, by_kernel = (now - then for then, now in zip(before, _read_nbytes(pair), strict=True))
            pair.initiator.call("verify", sink, seed)
            if row.driver == "kvflow_store" and by_node < timing.nbytes:
                raise MeasurementError(f"the node read only {by_node:,} of {timing.nbytes:,} bytes from disk")
            if by_kernel < timing.nbytes:
                raise UnavailableError(
                    f"only {by_kernel:,} of {timing.nbytes:,} bytes came from a block device; "
                    "give --disk a folder on one"
                )
            yield timing.nbytes / timing.seconds / 1e9


def _drop_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file)  # the kernel keeps dirty pages
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read_nbytes(pair: RowPair) -> tuple[int, int]:
    """From the disk: as kvflow's node counts them, and as the kernel does for all the row's processes."""
    try:
        lines = [line for pid in pair.pids for line in Path(f"/proc/{pid}/io").read_text().splitlines()]
    except OSError as error:
        raise UnavailableError(f"the kernel does not say what was read from the disk: {error}") from error
    by_kernel = sum(int(line.split()[1]) for line in lines if line.startswith("read_bytes:"))
    return pair.target.call("node_stats").get("disk_read_nbytes", 0), by_kernel


def _gets_after_a_put(pair: RowPair) -> list[tuple[Timing, int | None]]:
    """Each get, with the bytes written meanwhile: None unless there were still more to write at its end."""
    geometry = pair.geometry
    blocks = pair.rng.sample(range(geometry.blocks), (_GETS + 1) * geometry.moved)
    source, *sinks = (blocks[at :: _GETS + 1] for at in range(_GETS + 1))
    keys, seed = _put(pair, source)
    gets, first = [], pair.target.call("node_stats")
    before = first
    for sink in sinks:  # they are checked afterwards, when the disk may have finished
        timing = pair.timed("pull", [(sink, keys)])
        after = pair.target.call("node_stats")
        busy = after.get("disk_unwritten_nbytes")
        gets.append((timing, after["disk_written_nbytes"] - before["disk_written_nbytes"] if busy else None))
        before = after
    if after.get("disk_read_nbytes") != first.get("disk_read_nbytes"):
        raise MeasurementError("a get that was meant for memory read from the disk")
    for sink in sinks:
        pair.initiator.call("verify", sink, seed)
    pair.both("finish_writes", keys)
    pair.initiator.call("clear")
    return gets

"""Stores values on as many nodes as they need, going on to the next where one is full or fails."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy

from ..engine.lowlevel import PUSH, join_fields
from . import wire
from .formats import Format
from .keys import Continuation
from .loans import loan_of
from .lookups import Search
from .placement import Member, Preferred, Ranking, ranking_of
from .session import Session
from .values import Portion, Values
from .wire import Array, Verb

# A rank that is putting the same values is waited for this long, rather than move them twice.
_WAIT_FOR_WRITER = 0.25
MAX_REPLICAS = 255  # That a node remembers, for repairs.
_NO_CEILING = numpy.array([wire.TOP_RANK], numpy.int32)

PutResult = Literal["stored", "exists", "full", "failed"]
RESULTS: tuple[PutResult, ...] = get_args(PutResult)


@dataclass(slots=True)
class Batch:
    """Values in one format. An array has an item for each key. After `source`, one may stand for all."""

    format: Format
    keys: Array
    sizes: Array
    source: Callable[[Array], list[Portion]]  # Of some rows, which are in order.
    replicas: Array
    pins: Array
    ranks: Array  # The highest that each may get, or for copies, the one that it has.
    stamps: Array
    labels: Sequence[bytes] = ()
    sender: int = 0  # For copies, the name of their node.


async def put(
    session: Session,
    keys: Array,
    values: Values,
    lacking: Array,
    pin: float,
    continuation: Continuation | None = None,
    preferred: Preferred = (),
) -> bytes:
    """Store a caller's values, each on as many nodes as `lacking` says. Gives their numbers in `RESULTS`."""
    ranks = _NO_CEILING
    if continuation:
        # A block is of no use without the one before it, so it must not outlive that.
        parent = Search(session, continuation.parent, [values.format.family], False)
        await parent.at_homes()
        ranks = numpy.full(len(keys), wire.TOP_RANK, numpy.int32)
        ranks[: continuation.length] = parent.lowest_rank
    batch = Batch(
        values.format,
        keys,
        values.sizes,
        lambda rows: values.portions(rows, values.sizes[rows]),
        numpy.array([min(lacking.max(initial=0), MAX_REPLICAS)], numpy.uint8),
        numpy.array([pin], float),
        ranks,
        numpy.array([time.time_ns()], numpy.uint64),
        values.labels,
    )
    results = await write(session, batch, ranking_of(session.members, keys, preferred), lacking)
    if len(session.working) < len(session.fleet.members) and lacking[results < wire.FULL].any():
        session.fleet.ask_for_repairs()
    return results.tobytes()


async def write(session: Session, batch: Batch, ranking: Ranking, lacking: Array) -> Array:
    """Make `lacking` more copies of each value. Gives the result of each one's best node that took it."""
    results = numpy.full(len(lacking), wire.FAILED, numpy.uint8)
    # A node is sent again what it took before, so that the batch never evicts its own keys.
    sent: dict[Member, Array] = {}
    while numpy.count_nonzero(lacking) and session.left:
        for member in session.failed:
            ranking.exclude(member)
        chosen = []
        for copy in range(min(lacking.max(), len(session.members))):
            for member, rows in ranking.next_homes(numpy.flatnonzero(lacking > copy)).items():
                chosen.append((member, rows))
                sent[member] = numpy.union1d(sent[member], rows) if member in sent else rows
                ranking.count_copy(member, rows)
        if not chosen:
            break
        answers = await session.visit(
            {member: partial(_write, session, member, batch, sent[member]) for member, _ in chosen}
        )
        for member, rows in chosen:
            got = answers[member] if member in answers else numpy.full(len(sent[member]), wire.FAILED)
            if len(got) > len(rows):
                got = got[sent[member].searchsorted(rows)]
            before, taken = results[rows], got < wire.FULL
            results[rows] = numpy.where(before < wire.FULL, before, numpy.minimum(before, got))
            lacking[rows] -= taken
            if numpy.count_nonzero(taken) < len(rows):
                ranking.count_copy(member, rows[~taken], -1)
        for member, answer in answers.items():
            sent[member] = sent[member][answer < wire.FULL]
    return results


async def _write(session: Session, member: Member, batch: Batch, rows: Array) -> Array:
    format, wait = batch.format, min(session.ask_timeout / 2, _WAIT_FOR_WRITER)
    columns = batch.sizes, batch.pins, batch.ranks, batch.replicas, batch.stamps
    request = wire.request(
        Verb.WRITE,
        (batch.sender, wait, session.left, format.id, format.family),
        format.description,
        batch.keys.take(rows),
        *(column if len(column) == 1 else column[rows] for column in columns),
        join_fields(batch.labels[row] for row in rows.tolist()) if batch.labels else b"",
    )
    async with session.claim(member, request) as (peer, answer):
        lent, results, counts, spans = wire.parse(answer, bytes, "u1", "<u4", wire.SPAN, start=8)
        wire.check_lengths(len(rows), results, counts)
        if len(room := numpy.flatnonzero(results == wire.STORED)):
            due = rows[room]
            loan = loan_of(peer, lent, due, batch.sizes[due], counts[room], spans)
            for ours, ranges in batch.source(due):
                await session.move(PUSH, peer, ours, loan.end(ranges))
            commit = wire.request(Verb.COMMIT, (int.from_bytes(answer[:8], "little"),))
            (results,) = wire.parse(await session.ask_one(member, commit), "u1")
            wire.check_lengths(len(rows), results)
    return numpy.minimum(results, wire.FAILED)  # type: ignore[no-any-return]

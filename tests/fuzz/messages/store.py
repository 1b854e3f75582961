"""What a store's nodes answer. `frames.cpp` has what they are asked."""

import contextlib
from unittest import mock

import numpy

import kvflow
from kvflow import KVFlowError, PeerLostError
from kvflow.engine.lowlevel import join_fields
from kvflow.store.catalogue import Catalogue
from kvflow.store.catching_up import Position, catch_up
from kvflow.store.fleet import Fleet
from kvflow.store.formats import Origin, format_of

from ..variants import packed, unpacked
from .stage import TARGET

KEYS = ["a", "b"]


def numbers(dtype, *values):
    return numpy.array(values, dtype).tobytes()


@contextlib.asynccontextmanager
async def answered_by(stage, data):
    """A store whose node seems to give these answers in turn, each a list of its fields."""
    answers = iter(unpacked(data))

    def answer():
        fields = next(answers, None)
        if not isinstance(fields, list):
            return PeerLostError("it has no more to say")
        return join_fields(field if isinstance(field, bytes) else packed(field) for field in fields)

    async def ask_nodes(requests, _):
        return [answer() for _ in requests]

    @contextlib.asynccontextmanager
    async def claim_at_node(*_):
        if isinstance(given := answer(), KVFlowError):
            raise given
        yield bytes(8) + given

    async with kvflow.Store(stage.engine, namespace="model", capacity=1024, drain_timeout=0) as store:
        with (
            mock.patch.multiple(store._lowlevel, ask_nodes=ask_nodes, claim_at_node=claim_at_node),
            mock.patch.object(Fleet, "view", 1),
        ):
            yield store
        if store._fleet._backoffs:
            raise PeerLostError("the node was given up on")


def found(format, nbytes):
    """The first of two keys."""
    columns = numbers("<u4", 1, 0), numbers("<i8", nbytes, -1), numbers("<i4", 0, 0), b"\1\0"
    return [*columns, join_fields([numbers("<u8", format)]), b"\0"]


def lent(stage, *spans, missing=0):
    """One key, from a cache of the stage, and some that are missing."""
    sizes = numbers("<i8", sum(nbytes for _, nbytes in spans), *[-1] * missing)
    counts = numbers("<u4", len(spans), *[0] * missing)
    return [stage.alike._grant.encode(), sizes, counts, numbers("<u8", *spans), bytes(1 + missing)]


def about_buffers(stage):
    room = [stage.alike._grant.encode(), b"\0\1", numbers("<u4", 1, 0), numbers("<u8", 64, 10)]
    labels = [numbers("<u4", 0), b"", b"", join_fields([b"a"])]
    removals = [[there, b"\0\0\0", numbers("<u8", 1)] for there in (b"\1\0", b"\0")]
    return [
        packed(found(0, 10), lent(stage, (64, 10), missing=1), room, [b"\0\1"], [b"\0\0"], *removals, labels)
    ]


@TARGET.case(about_buffers, raises=[KVFlowError])
async def a_node_answers_about_buffers(stage, data):
    buffers = [bytearray(10), bytearray(10)]
    async with answered_by(stage, data) as store:
        results = await store.exists(KEYS) + await store.batch_get(KEYS, buffers)
        assert len(results) == 4 and set(map(type, results)) == {bool}
        assert set(await store.batch_put(KEYS, buffers)) <= {"stored", "exists", "full", "failed"}
        assert len(await Catalogue(store).remove([b"a", b"b"], 1)) == 2
        assert set(map(type, await Catalogue(store).names_to_remove())) <= {bytes}


def about_blocks(stage):
    layout = stage.own.layout._replace(axes="block head kv token dim", shard=None)
    layout = layout._replace(layers=tuple((key, (("float16", (2, 2, 4, 2)),)) for key, _ in layout.layers))
    format = format_of(kvflow.Layout.parse(layout), Origin())
    missed = [b"", numbers("<i8", -1, -1), numbers("<u4", 0, 0), b"", b"\0\0"]
    return [
        packed(missed, found(format.id, 128), [format.description], lent(stage, *spans))
        for spans in ([(0, 128)], [(28, 100), (0, 28)])
    ]


@TARGET.case(about_blocks, raises=[KVFlowError])
async def a_node_has_a_block_in_another_layout(stage, data):
    async with answered_by(stage, data) as store:
        store.declare_same(stage.own, stage.alike)
        if not any(await store.get_blocks(KEYS, stage.own, [0, 1])):
            raise PeerLostError("nothing was loaded")


def about_removals(_):
    removal = numbers("<f8", 5) + numbers("<u8", 1) + join_fields([numbers("<u8", 2), bytes(16)])
    labels = [numbers("<u4", 0), bytes(16), numbers("<u8", 9), b""]
    return [packed([numbers("<f8", 10, 1), join_fields([removal]), b"\1\0", bytes(8)], labels)]


@TARGET.case(about_removals, raises=[KVFlowError])
async def a_node_tells_another_what_it_missed(stage, data):
    async with answered_by(stage, data) as store:
        await catch_up(store._fleet, store._node, store._fleet.members, Position(0, 1))

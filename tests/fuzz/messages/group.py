"""What a group's ranks say to its host, and hear from it."""

from kvflow import KVFlowError
from kvflow.group.calls import Calls
from kvflow.group.guest import Guest
from kvflow.group.host import Host
from kvflow.group.messages import NOTHING, unpack_result
from kvflow.group.options import Options
from kvflow.group.wire import Wire

from ..doubles import SECRET, admitted, hearing, turns
from ..variants import packed
from .stage import PATIENCE, TARGET


def group_options(rank):
    return Options.checked("127.0.0.1:1", rank, 2, SECRET, False, None)


def rank_calls(_):
    calls = [[0, "all_gather", 0, b"\1"], [1, "broadcast", 1, b"\2"], [1, "timed out", 0, NOTHING]]
    return [packed(["group", [1, 2]], *calls)]


async def gather(calls, post, wire):
    try:
        unpack_result(await calls.make(post, "all_gather", 0, NOTHING, PATIENCE))
    finally:
        await wire.closed.wait()
        await turns()


@TARGET.case(rank_calls, raises=[KVFlowError])
async def a_rank_calls_the_host(_, data):
    host = Host(group_options(0), calls := Calls())
    async with admitted(data, packed) as arrival:
        await host._seat(*arrival)
        await gather(calls, host.post, host._wires[1])


@TARGET.case(
    lambda _: [packed([0, packed([1, 2])], [1, [6, "late", 0]], [-1, [5, "gone", 1]])], raises=[KVFlowError]
)
async def the_host_answers_a_rank(_, data):
    guest = Guest(group_options(1), calls := Calls())
    with hearing(data) as connection:
        guest._wire = Wire(connection, guest._received, guest._lost)
        await gather(calls, guest.post, guest._wire)

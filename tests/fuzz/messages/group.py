"""What a group's ranks say to rank 0, and hear from it."""

from kvflow import KVFlowError
from kvflow.group.coordinator import Coordinator
from kvflow.group.messages import NOTHING, unpack_result
from kvflow.group.options import Options
from kvflow.group.participant import Participant
from kvflow.group.pending import PendingCollectives

from ..doubles import TRUST, admitted, hearing, turns
from ..variants import packed
from .stage import TARGET, WAIT_TIMEOUT


def group_options(rank):
    return Options("127.0.0.1:1", rank, 2, TRUST, None)


def rank_calls(_):
    calls = [[0, "all_gather", 0, b"\1"], [1, "broadcast", 1, b"\2"], [1, "timed out", 0, NOTHING]]
    return [packed(["group", {"rank": 1, "size": 2}], *calls)]


async def gather(pending, post, stream):
    try:
        unpack_result(await pending.run(post, "all_gather", 0, NOTHING, WAIT_TIMEOUT))
    finally:
        await stream.wait_closed()
        await turns()


@TARGET.case(rank_calls, raises=[KVFlowError])
async def a_rank_calls_rank_0(_, data):
    coordinator = Coordinator(group_options(0), pending := PendingCollectives())
    async with admitted(data, packed) as arrival:
        await coordinator._admit(*arrival)
        await gather(pending, coordinator.post, coordinator._streams[1])


@TARGET.case(
    lambda _: [packed([0, packed([1, 2])], [1, [6, "late", 0]], [-1, [5, "gone", 1]])], raises=[KVFlowError]
)
async def rank_0_answers_a_rank(_, data):
    participant = Participant(group_options(1), pending := PendingCollectives())
    with hearing(data) as connection:
        participant._start_stream(connection)
        await gather(pending, participant.post, participant._stream)

"""What arrives, for each way in which SGLang lays out and splits a model."""

import threading
from types import SimpleNamespace

import pytest
from support import both_wires

from kvflow.integrations.sglang.polls import SUCCESS, TRANSFERRING
from kvflow.integrations.sglang.ranks import Rank

from .models import Shape
from .rig import until

SHAPES = {
    "gqa": Shape(heads=2),
    "mla-with-gqa-draft": Shape(heads=None, draft_heads=4),
    "indexer-with-draft": Shape(heads=None, draft_heads=4, indexer=True),
    "windows": Shape(odd="swa"),
    "mamba-with-draft": Shape(odd="mamba", draft_heads=4),
}
SPLITS = {"4-to-1": (4, 1, 1, 1), "1-to-4": (1, 1, 4, 1), "2x2-to-1x3": (2, 2, 1, 3)}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_byte_arrives_chunk_by_chunk(rig, shape, split):
    tp, pp, their_tp, their_pp = SPLITS[split]
    prefill = rig.server("prefill", SHAPES[shape], tp=tp, pp=pp)
    decode = rig.server("decode", SHAPES[shape], tp=their_tp, pp=their_pp)
    rig.request(prefill, decode, cached=3).begin().send(0, 2).send(2, 3).send(3).finish()
    rig.request(prefill, decode).begin().send(0, 5).send(5).finish()  # The last chunk has no page.
    rig.request(prefill, decode, pages=0, cached=2).begin().send().finish()
    until(lambda: decode.stats.summary().get("handoff_loads") == 3 * their_tp * their_pp)
    until(lambda: prefill.stats.summary().get("handoff_sends") == 3 * tp * pp)
    assert not prefill.stats.summary()["handoff_send_failures"]


@both_wires
@pytest.mark.parametrize("memory", ["ordinary", "npu", "cuda"])
def test_pages_on_a_device_go_with_a_first_token_on_the_host(rig, transport, memory):
    rig.options["transports"] = transport
    rig.request(*rig.pair(Shape(odd="mamba"), memory=memory)).begin().send(0, 2).send(2).finish()


def test_sizes_that_do_not_divide_each_other(rig):
    prefill, decode = rig.server("prefill", Shape(6), tp=3), rig.server("decode", Shape(6), tp=2)
    rig.request(prefill, decode).begin().send().finish()


def test_partners_are_mutual_and_equal_servers_pair_rank_by_rank():
    for ours in range(1, 9):
        assert [Rank(tp, ours).partners(ours) for tp in range(ours)] == [range(n, n + 1) for n in range(ours)]
        for theirs in range(1, 9):
            forth = {(tp, other) for tp in range(ours) for other in Rank(tp, ours).partners(theirs)}
            assert forth == {
                (tp, other) for other in range(theirs) for tp in Rank(other, theirs).partners(ours)
            }


@pytest.mark.parametrize("shape", [Shape(tiled=True), Shape(odd="mamba", conv_parts_known=False)])
def test_bytes_of_unknown_order_move_only_between_equal_sizes(rig, shape):
    prefill, decode = rig.pair(shape, tp=2)
    rig.request(prefill, decode).begin().send().finish()
    request = rig.request(prefill, rig.server("decode", shape)).begin().send()
    assert "heads" in request.prefill.failure() and request.decode.failure()


@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_decode_meets_the_data_parallel_rank_that_has_the_request(rig, first, named):
    prefill, decode = rig.server("prefill", dp=2, tp=2), rig.server("decode", dp=2)
    for dp in 1, 0, 1:
        request = rig.request(prefill, decode, dp=dp, named=named)
        for reach in [request.reach_prefill, request.reach_decode][:: 1 if first == "prefill" else -1]:
            reach()
        request.allocate().compute().send().finish()


def test_decode_may_reserve_before_prefill_has_the_request(rig):
    rig.request(*rig.pair()).reach_decode().allocate().reach_prefill().compute().send().finish()


def test_a_room_serves_again_after_a_success(rig):
    prefill, decode = rig.pair(pp=2)
    for seed in 1, 2:
        rig.request(prefill, decode, room=7, seed=seed).begin().send().finish()
        until(lambda seed=seed: prefill.stats.summary().get("handoff_sends") == 2 * seed)


def test_pages_are_not_read_before_their_forward_pass_has_ended(rig):
    request, ended, waiting = rig.request(*rig.pair()).begin(), threading.Event(), threading.Event()
    [scheduler], [sender] = request.prefill.schedulers, request.prefill.ends
    request.fill(scheduler, "stale")
    sender._next_send_wait_event = SimpleNamespace(synchronize=lambda: waiting.set() or ended.wait())
    request.send()
    until(waiting.is_set)
    request.fill(scheduler, request.seed)
    ended.set()
    request.finish()


def test_the_first_stage_succeeds_only_once_the_last_has_sent(rig):
    request = rig.request(rig.server("prefill", pp=2), rig.server("decode")).begin().send(only=slice(1))
    first = request.prefill.ends[0]
    until(lambda: first.get_transfer_metric().transfer_total_bytes)
    assert first.poll_pp_release() == request.decode.poll() == TRANSFERRING
    request.send(only=slice(1, 2)).finish()


def test_sglang_is_told_the_bytes_that_moved(rig):
    request = rig.request(*rig.pair()).begin().send(0, 2).send(2)
    until(lambda: request.prefill.poll() == SUCCESS)
    metric, [scheduler] = request.prefill.ends[0].get_transfer_metric(), request.decode.schedulers
    places = request.decode.places(scheduler.pools)
    assert metric.transfer_total_bytes == sum(buffer.memory.array[items].nbytes for buffer, items in places)


def test_memory_that_was_released_and_resumed_serves_again(rig):
    prefill, decode = rig.pair()
    caches = decode.groups[0][0].caches
    caches.unregister()
    assert "released its memory" in rig.request(prefill, decode).reach_decode().allocate().decode.failure()
    caches.register()
    rig.request(prefill, decode).begin().send().finish()

"""A hand-off that fails ends on both sides at once, with its cause, and then leaves the pages alone."""

import functools
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from support.ports import holding_a_port

from kvflow.integrations.sglang.polls import FAILED, SUCCESS

from .models import Shape
from .rig import until

STEPS = {
    "before-allocating": lambda request: request.reach_prefill().reach_decode().routed(),
    "before-computing": lambda request: request.begin(),
    "between-chunks": lambda request: request.begin().send(0, 2),
}


@pytest.mark.parametrize("step", STEPS)
def test_an_abort_on_decode_ends_prefill_and_nothing_lands_afterwards(rig, step):
    prefill, decode = rig.pair(tp=2)
    request = rig.request(prefill, decode)
    STEPS[step](request)
    request.decode.abort()
    assert request.decode.poll() == FAILED and "aborted" in request.decode.failure()
    request.zero()
    if step != "before-allocating":
        request.send(2)
    assert "decode gave up: the request was aborted" in request.prefill.failure()
    assert request.untouched()
    rig.request(prefill, decode).begin().send().finish()
    assert not decode.stats.summary()["handoff_load_failures"]
    assert not prefill.stats.summary()["handoff_send_failures"]


@pytest.mark.parametrize(("aborting", "other"), [("prefill", "decode"), ("decode", "prefill")])
def test_an_abort_in_the_middle_of_a_chunk_is_known_for_one(rig, aborting, other):
    prefill, decode = rig.pair()
    for node in (each.groups[0][0].node for each in (prefill, decode)):
        node.tell = functools.partial(
            node.loop.call_later, 0.005, node.tell
        )  # The transfer's end comes first.
    for number in range(100):
        request = rig.request(prefill, decode).begin().send(0, 2)
        time.sleep(number * 5e-6)  # To meet each stage of the transfer.
        getattr(request, aborting).abort()
        assert getattr(request, aborting).failure()
        request.send(2, 3)
        assert "aborted" in getattr(request, other).failure()


def test_prefill_hears_of_an_abort_that_came_before_decode_knew_its_rank(rig):
    request = rig.request(rig.server("prefill", dp=2), rig.server("decode"), dp=1, named=False)
    request.reach_decode().decode.abort()
    assert "decode gave up: the request was aborted" in request.reach_prefill().prefill.failure()


def test_a_request_learns_its_rank_for_a_retraction(rig):
    request = rig.request(rig.server("prefill", dp=2), rig.server("decode"), dp=1, named=False)
    request.reach_decode().decode.ends[0].request = sglangs = SimpleNamespace()
    request.reach_prefill().routed()
    assert sglangs.disagg_prefill_dp_rank == 1


@pytest.mark.parametrize("step", STEPS)
def test_an_abort_on_prefill_ends_decode(rig, step):
    prefill, decode = rig.pair(tp=2)
    STEPS[step](request := rig.request(prefill, decode))
    request.prefill.abort()
    assert request.prefill.failure() and request.prefill.ends[0].failed_by_requested_abort()
    if step == "before-allocating":
        request.allocate()
    assert "aborted" in request.decode.failure()
    rig.request(prefill, decode).begin().send().finish()
    assert not decode.stats.summary()["handoff_load_failures"]


def test_pages_that_prefill_reuses_after_an_abort_never_arrive_as_a_success(rig):
    prefill, decode = rig.pair()
    for _ in range(50):
        request = rig.request(prefill, decode).begin().send()
        request.prefill.abort()
        request.prefill.ends[0].clear()
        request.fill(request.prefill.schedulers[0], "another request's")
        until(lambda request=request: request.decode.poll() in (SUCCESS, FAILED))
        if request.decode.poll() == SUCCESS:
            request.check_arrived()
        request.decode.ends[0].clear()
        request.zero()


def test_an_abort_does_not_wait_for_a_forward_pass(rig):
    request, ended = rig.request(*rig.pair()).begin(), threading.Event()
    request.prefill.ends[0]._next_send_wait_event = SimpleNamespace(synchronize=ended.wait)
    request.send().prefill.abort()
    try:
        assert request.prefill.failure() and request.decode.failure() and request.untouched()
    finally:
        ended.set()


def test_an_abort_that_reaches_prefill_before_the_request_does(rig):
    prefill, decode = rig.pair()
    request = rig.request(prefill, decode).reach_decode().allocate()
    request.decode.abort()
    assert "decode gave up: the request was aborted" in request.reach_prefill().prefill.failure()
    assert request.prefill.ends[0].failed_by_requested_abort()


@pytest.mark.parametrize(("dying", "left"), [("prefill", "decode"), ("decode", "prefill")])
def test_one_dead_rank_fails_the_request_on_all_that_are_left(rig, dying, left):
    request = rig.request(*rig.pair(tp=2, pp=2)).begin().send(0, 2)
    getattr(request, dying).schedulers[-1].engine.close()
    assert getattr(request, left).failure()
    until(lambda: request.prefill.ends[1].poll_pp_release() == FAILED)  # Its partner on the first stage.


def test_a_prefill_server_that_restarts_is_found_again(rig):
    decode = rig.server("decode")
    with holding_a_port() as port:
        prefill = rig.server("prefill", port=port)
        waiting = rig.request(prefill, decode).begin()
        prefill.close()
        assert waiting.decode.failure()
        until(lambda: not decode.groups[0][0].engine.peers)
        rig.request(rig.server("prefill", port=port, tp=2), decode).begin().send().finish()


def test_an_address_where_nobody_listens_fails_with_advice(rig):
    prefill = rig.server("prefill")
    rig.options["timeout"] = 0.1
    with holding_a_port() as port:
        prefill.address = f"127.0.0.1:{port}"
        assert "KVFLOW_SECRET" in rig.request(prefill, rig.server("decode")).reach_decode().decode.failure()


def test_neither_side_waits_for_ever(rig):
    prefill, decode = rig.server("prefill", patience=0.05), rig.server("decode")
    assert "waiting for decode" in rig.request(prefill, decode).reach_prefill().prefill.failure()
    prefill = rig.server("prefill")
    rig.request(prefill, decode).begin().send().finish()
    decode.groups[0][0].node.patience = 0.05
    request = rig.request(prefill, decode).reach_prefill().reach_decode().allocate()
    assert "expired" in request.decode.failure() and "decode gave up" in request.prefill.failure()
    assert decode.stats.summary()["handoff_load_failures"] == 1


@pytest.mark.parametrize(
    ("shape", "identity", "cause"),
    [
        (Shape(), "other", "prefill serves m, and decode other"),
        (Shape(draft_heads=4), "m", "no layer 'draft 0' of draft"),
    ],
)
def test_servers_that_differ_fail_before_a_page_is_allocated(rig, shape, identity, cause):
    prefill, decode = rig.server("prefill"), rig.server("decode", shape, identity=identity)
    request = rig.request(prefill, decode).reach_prefill().reach_decode()
    assert cause in request.decode.failure() and cause in request.prefill.failure()


def test_a_draft_on_prefill_alone_is_refused(rig):
    request = rig.request(rig.server("prefill", Shape(draft_heads=4)), rig.server("decode")).begin().send()
    assert "'draft' is left out" in request.prefill.failure() and request.decode.failure()


def test_prompts_of_different_lengths_are_refused(rig):
    request = rig.request(*rig.pair())
    request.decode.pages = request.decode.pages[:4]
    assert "5 pages on prefill, and 4 on decode" in request.begin().decode.failure()


def test_a_window_that_prefill_cannot_fill_is_refused(rig):
    request = rig.request(*rig.pair(Shape(odd="swa")))
    request.decode.payloads["swa"] = np.arange(4)
    assert "3 rows of swa 0, and decode wants 4" in request.begin().send().decode.failure()


def test_a_rank_that_prefill_lacks_is_refused(rig):
    prefill, decode = rig.pair()
    prefill.groups.append([])
    assert "rank 1, but it has 1" in rig.request(prefill, decode, dp=1).reach_decode().decode.failure()


def test_a_second_request_in_a_room_fails_and_leaves_the_first_alone(rig):
    prefill, decode = rig.pair()
    first = rig.request(prefill, decode, room=7).begin()
    second = rig.request(prefill, decode, room=7, seed=2).reach_prefill().reach_decode().allocate()
    assert "another request has room 7" in second.prefill.failure()
    assert "another request has room 7" in second.decode.failure()
    first.send().finish()

"""The vLLM connector's hand-off, from prefill to decode."""

import json
import time

import pytest

from .rig import until

PROMPT = range(100, 175)
HANDED = range(len(PROMPT) - 1)


def hand_over(prefill, decode, prompt=PROMPT, local_tokens=0):
    """Gives decode's request, and whether its load succeeded, once prefill has its blocks back."""
    computed, params = prefill.prefill(prompt)
    prefill.step()
    waiting = decode.queue(prompt, json.loads(json.dumps(params)))
    assert decode.admit(waiting, local_tokens) == len(prompt) - 1 - local_tokens
    arrived = decode.load(waiting)
    prefill.release(computed)
    return waiting, arrived


@pytest.mark.parametrize(
    ("theirs", "ours", "both"),
    [
        ({}, {}, {}),
        ({"tp": 1, "block_size": 32}, {"tp": 2}, {}),
        ({"tp": 2}, {"tp": 1, "block_size": 24}, {}),
        ({"tp": 2}, {"tp": 4}, {}),
        ({"stages": 2}, {"tp": 2}, {}),
        ({"tp": 2}, {"stages": 2}, {}),
        ({"tp": 2}, {"block_size": 32}, {"style": "ascend"}),
        ({"tp": 2}, {"tp": 3}, {"style": "ascend", "heads": 1}),
        ({"tp": 2}, {"tp": 1}, {"backend": "CPU_ATTN vec"}),
        # An MLA model with a GQA draft.
        ({"tp": 2}, {"tp": 2}, {"style": "ascend", "heads": (1, 4)}),
        ({"tp": 4}, {"tp": 1}, {"style": "ascend", "heads": (1, 2)}),
        ({"stages": 2}, {"tp": 2}, {"heads": (1, 4)}),
        ({"tp": 2}, {"stages": 2}, {"heads": (1, 4)}),
    ],
    ids=str,
)
def test_decode_gets_every_token_but_the_last(rig, theirs, ours, both):
    prefill, decode = rig.server(**theirs, **both), rig.server(**ours, **both)
    for length in (2, 16, 17, 75):
        waiting, arrived = hand_over(prefill, decode, PROMPT[:length])
        assert arrived and decode.holds(waiting, range(length - 1))
    assert decode.untouched([0, *decode.free])


def test_unregistered_caches_take_no_load_until_they_are_restored(rig):
    prefill, decode = rig.server(ttl=0.2), rig.server()
    [worker] = decode.workers
    worker.unregister(), worker.unregister()
    waiting, arrived = hand_over(prefill, decode)
    assert not arrived and decode.untouched(decode.blocks[waiting.request_id][0])
    worker.restore(), worker.restore()
    waiting, arrived = hand_over(rig.server(), decode)
    assert arrived and decode.holds(waiting, HANDED)


def test_a_failure_follows_its_cause_by_more_steps_than_vllm_can_merge(rig):
    decode = rig.server(steps_in_flight=2)
    [worker], waiting = decode.workers, decode.queue(PROMPT, rig.server().prefill(PROMPT)[1])
    decode.admit(waiting)
    worker.start(decode.scheduler.take_metadata())
    until(lambda: worker.poll([waiting.request_id]).causes)
    failed = []
    for _ in range(3):
        assert not worker.poll([]).loaded  # as between steps
        worker.start(decode.scheduler.take_metadata())
        failed.append(list(worker.poll([]).failed))
    assert failed == [[], [], [waiting.request_id]]


def test_the_receipt_has_a_ticket_for_each_worker(rig):
    _, params = rig.server(tp=2).prefill(PROMPT)
    assert (params["do_remote_prefill"], params["do_remote_decode"]) == (True, False)
    assert len(set(params["kvflow_tickets"])) == 2


def test_a_local_hit_is_not_written(rig):
    decode = rig.server()
    waiting, arrived = hand_over(rig.server(block_size=24), decode, local_tokens=32)
    assert arrived and decode.holds(waiting, HANDED[32:])
    assert decode.untouched(decode.blocks[waiting.request_id][0][:2])


@pytest.mark.parametrize("length", [2, 17, 75])
def test_for_vllms_checksums_the_last_token_is_handed_over_too(rig, length):
    prefill, decode = rig.server(checksums=True), rig.server(checksums=True)
    waiting = decode.queue(PROMPT[:length], prefill.prefill(PROMPT[:length])[1])
    prefill.step()
    assert decode.admit(waiting) == length and decode.scheduler.is_handed_over(waiting)
    assert decode.load(waiting) and decode.holds(waiting, range(length))


def test_a_fetch_may_come_before_the_offer(rig):
    prefill, decode = rig.server(), rig.server()
    computed, params = prefill.prefill(PROMPT)
    waiting = decode.queue(PROMPT, params)
    decode.admit(waiting)
    decode.step()
    until(lambda: prefill.workers[0]._engine.peers)
    decode.step()
    assert not decode.loaded
    prefill.step()
    assert decode.load(waiting) and decode.holds(waiting, HANDED)
    prefill.release(computed)


@pytest.mark.parametrize("offered", [False, True], ids=["early", "late"])
@pytest.mark.parametrize("why", ["all cached", "aborted in the queue", "rejected", "wants logprobs"])
def test_tickets_that_are_not_needed_are_given_back(rig, why, offered):
    prefill, decode = rig.server(tp=2), rig.server(tp=2)
    computed, params = prefill.prefill(PROMPT[:33])
    if offered:
        prefill.step()
    if why == "all cached":
        assert decode.admit(decode.queue(PROMPT[:33], params), local_tokens=32) == 0
    elif why == "wants logprobs":
        waiting = decode.queue(PROMPT[:33], params, skip_reading_prefix_cache=True)
        assert decode.admit(waiting) == 0
        decode.finish(waiting, "FINISHED_STOPPED")
    else:
        waiting = decode.queue([0] if why == "rejected" else PROMPT[:33], params)
        assert decode.finish(waiting, "FINISHED_ABORTED") == (False, None)
    prefill.release(computed)
    decode.step()
    assert not decode.loaded


def test_an_aborted_load_is_reported_once_and_writes_nothing_later(rig):
    prefill, decode = rig.server(), rig.server(tp=2)
    computed, params = prefill.prefill(PROMPT)
    waiting = decode.queue(PROMPT, params)
    decode.admit(waiting)
    decode.step()
    assert decode.finish(waiting, "FINISHED_ABORTED") == (False, None)
    assert not decode.load(waiting)
    prefill.release(computed)
    decode.step()
    assert decode.untouched(slice(None)) and not decode.released


def test_a_queued_request_keeps_its_blocks_and_a_forgotten_one_does_not(rig):
    prefill, decode = rig.server(ttl=0.2), rig.server()
    kept, params = prefill.prefill(PROMPT)
    waiting = decode.queue(PROMPT, params)
    decode.step()
    # Its answer shows that the renewal, which went first over the same link, has arrived.
    decode.scheduler._engine.decline(prefill.prefill(PROMPT)[1]["kvflow_tickets"])
    forgotten, _ = prefill.prefill(PROMPT)
    prefill.release(forgotten)
    assert kept.request_id not in prefill.released
    decode.admit(waiting)
    assert decode.load(waiting) and decode.holds(waiting, HANDED)


def test_renewal_is_repeated_until_the_request_is_admitted(rig, monkeypatch):
    prefill, decode, now, calls = rig.server(), rig.server(ttl=30), time.monotonic(), []
    waiting = decode.queue(PROMPT, prefill.prefill(PROMPT)[1])
    monkeypatch.setattr(decode.scheduler._background, "add", lambda _: calls.append(second))
    for second in range(50):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda second=second: int(now) + second)
            decode.scheduler.take_metadata()
        if second == 25:
            decode.admit(waiting)
    assert calls == [0, 10, 20]


@pytest.mark.parametrize("fault", ["expired", "prefill gone", "malformed"])
def test_a_failed_load_names_its_own_blocks_and_is_not_tried_again(rig, fault, caplog):
    prefill, decode = rig.server(ttl=0.01), rig.server(tp=2)
    computed, params = prefill.prefill(PROMPT)
    prefill.release(computed)
    if fault == "prefill gone":
        prefill.close()
    malformed = {"kvflow_tickets": [f"?/{params['kvflow_prompt']}"]}
    waiting = decode.queue(PROMPT, params | malformed if fault == "malformed" else params)
    decode.admit(waiting, local_tokens=16)
    assert not decode.load(waiting)
    assert decode.failed[waiting.request_id] == decode.blocks[waiting.request_id][0][1:]
    if fault == "malformed":
        assert "malformed" in decode.refusal(waiting).message
    else:
        assert decode.admit(waiting) == 0 and not decode.refused
    assert "could not be loaded" in caplog.text and params["kvflow_tickets"][0][-24:] not in caplog.text


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        ({}, {"identity": "another model"}, "tags differ"),
        ({}, {"backend": "OTHER"}, "tags differ"),
        ({}, {"dtype": "int8"}, "int8"),
        ({"backend": "CPU_ATTN"}, {"backend": "CPU_ATTN", "block_size": 32}, "blocks of 32"),
        ({"kinds": ["state"]}, {"kinds": ["state"], "tp": 2}, "number of KV heads"),
        ({"kinds": ["window"]}, {"kinds": ["window"], "block_size": 32}, "a gap"),
    ],
    ids=str,
)
def test_bytes_that_would_mean_something_else_are_refused(rig, theirs, ours, cause, caplog):
    decode = rig.server(**ours)
    waiting, arrived = hand_over(rig.server(**theirs), decode)
    assert not arrived and decode.untouched(slice(None))
    refusal = decode.refusal(waiting)
    assert refusal.status == 500 and cause in refusal.message and cause in caplog.text


def test_a_preempted_request_does_not_use_its_tickets_again(rig):
    decode = rig.server()
    waiting, _ = hand_over(rig.server(), decode)
    assert decode.admit(waiting) == 0
    decode.step()
    assert decode.loaded == {waiting.request_id: 1}


@pytest.mark.parametrize(("status", "computed"), [("FINISHED_ABORTED", 75), ("FINISHED_STOPPED", 0)])
def test_an_aborted_or_preempted_prefill_offers_nothing(rig, status, computed):
    prefill = rig.server()
    made = prefill.queue(PROMPT, {"do_remote_decode": True}, num_computed_tokens=computed, num_tokens=76)
    assert prefill.finish(made, status) == (False, None)


@pytest.mark.parametrize(
    "other", [{"prompt": [7, *PROMPT[1:]]}, {"prompt": PROMPT[:-1]}, {"cache_salt": "salt"}], ids=min
)
def test_tickets_serve_only_their_own_prompt_and_only_once(rig, other):
    """vLLM gives one receipt to every prompt of a list, and to every sample of a prompt."""
    prefill, decode = rig.server(), rig.server()
    _, params = prefill.prefill(PROMPT)
    stranger = decode.queue(**{"prompt": PROMPT} | other, params=params)
    first, second = decode.queue(PROMPT, params), decode.queue(PROMPT, params)
    for unserved in (stranger, second):
        assert decode.admit(unserved) == 0
        decode.finish(unserved, "FINISHED_STOPPED")
    prefill.step()
    assert decode.admit(first) and decode.load(first) and decode.holds(first, HANDED)


def test_a_receipt_cannot_be_edited_to_fit_another_prompt(rig):
    prefill, decode, other = rig.server(), rig.server(), range(200, 275)
    tickets = prefill.prefill(PROMPT)[1]["kvflow_tickets"]
    edited = prefill.prefill(other)[1] | {"kvflow_tickets": tickets}
    assert decode.admit(decode.queue(other, edited)) == 0


@pytest.mark.parametrize(
    "damage",
    [
        {"kvflow_tickets": None},
        {"kvflow_tickets": []},
        {"kvflow_tickets": "text"},
        {"kvflow_tickets": [[]]},
        {"kvflow_prompt": 7},
        {"kvflow_block_sizes": [0]},
        {"kvflow_block_sizes": [float("nan")]},
    ],
    ids=str,
)
def test_a_damaged_receipt_leads_to_a_local_prefill(rig, damage):
    server = rig.server()
    waiting = server.queue(PROMPT, server.prefill(PROMPT)[1] | damage)
    assert server.admit(waiting) == 0
    assert server.finish(waiting, "FINISHED_STOPPED") == (False, None)


@pytest.mark.parametrize("length", [2, 17, 35, 36, 75])  # At 35, the last token moves the window by a block.
def test_windows_and_states_arrive_as_they_were_before_the_last_token(rig, length):
    prefill, decode = (rig.server(tp=2, kinds=("full", "window", "state")) for _ in range(2))
    waiting, arrived = hand_over(prefill, decode, PROMPT[:length])
    assert arrived and decode.holds(waiting, range(length - 1))
    assert decode.untouched([0, *decode.free])


@pytest.mark.parametrize(("length", "local_tokens"), [(2, 0), (13, 0), (75, 0), (75, 64)])
def test_a_ring_arrives_whole_and_so_does_a_window_that_a_local_hit_lacks(rig, length, local_tokens):
    """DeepSeek V4.1's groups, at the parallel sizes of vllm-ascend's recipes."""
    model = {"kinds": ("full", "replayed", "ring"), "heads": 1, "style": "ascend"}
    prefill, decode = rig.server(tp=4, **model), rig.server(**model)
    waiting, arrived = hand_over(prefill, decode, PROMPT[:length], local_tokens)
    assert arrived and decode.holds(waiting, range(local_tokens, length - 1))
    assert decode.untouched([0, *decode.free, *decode.blocks[waiting.request_id][0][: local_tokens // 16]])


def test_a_hybrid_prefill_that_generates_keeps_its_prompt_and_offers_nothing(rig):
    made, params = rig.server(kinds=("full", "state")).prefill(PROMPT, max_tokens=2)
    assert (made.prompt_token_ids, made.held, params) == (list(PROMPT), False, None)


@pytest.mark.parametrize("fields", [{"prompt": [1]}, {"params": {}}, {"prompt_embeds": object()}], ids=min)
def test_nothing_is_held_for_a_request_with_nothing_to_hand_over(rig, fields):
    made, params = rig.server().prefill(**{"prompt": PROMPT} | fields)
    assert (made.held, params) == (False, None)

"""Requests that the vLLM connector ends with an error, where a local prefill would crash or hide a fault."""

import pytest

import kvflow

from .clients import lost
from .rig import until
from .test_handoff import HANDED, PROMPT, hand_over

FREED = {"can_prefill": False, "produces": False}
FOREIGN = {"do_remote_prefill": True, "remote_block_ids": [[3]]}
SETTING = "mlapo_keep_prefill_weights"


@pytest.mark.parametrize("local_tokens", [0, 32])
def test_a_worker_without_prefill_weights_takes_hand_offs(rig, local_tokens):
    decode = rig.server(**FREED)
    waiting, arrived = hand_over(rig.server(), decode, local_tokens=local_tokens)
    assert arrived and decode.holds(waiting, HANDED[local_tokens:]) and not decode.refused


@pytest.mark.parametrize(("length", "local_tokens"), [(1, 0), (33, 32)])
def test_one_token_to_compute_is_no_prefill(rig, length, local_tokens):
    decode = rig.server(**FREED)
    assert decode.admit(decode.queue(PROMPT[:length]), local_tokens) == 0 and not decode.refused


@pytest.mark.parametrize("changes", [{"produces": True}, {"refuses": False}], ids=min)
def test_a_server_that_could_not_avoid_a_prefill_stops_at_its_start(rig, changes):
    with pytest.raises(kvflow.InvalidArgumentError, match=f"{SETTING}.*enable_mlapo"):
        rig.server(**FREED | changes)


@pytest.mark.parametrize(
    "fields",
    [
        {"params": None},
        {"params": {"do_remote_prefill": True, "kvflow_tickets": []}},
        {"prompt": [7, *PROMPT[1:]]},
        {"prompt_embeds": object()},
        {"skip_reading_prefix_cache": True},
        {"prompt": [7], "resumable": True},
    ],
    ids=["no tickets", "damaged", "in a list", "embeddings", "logprobs", "streamed input"],
)
def test_what_was_not_handed_over_is_refused_and_names_the_setting(rig, fields):
    prefill, decode = rig.server(), rig.server(**FREED)
    waiting = decode.queue(**{"prompt": PROMPT, "params": prefill.prefill(PROMPT)[1]} | fields)
    refusal = decode.refusal(waiting)
    assert refusal.status == 400 and SETTING in refusal.message


def test_only_the_first_of_n_samples_is_served(rig):
    prefill, decode = rig.server(), rig.server(**FREED)
    _, params = prefill.prefill(PROMPT)
    first, second = decode.queue(PROMPT, params), decode.queue(PROMPT, params)
    assert decode.refusal(second).status == 400
    decode.finish(second, "FINISHED_ERROR")
    prefill.step()
    assert decode.admit(first) and decode.load(first)


def test_a_store_hit_is_served_only_if_it_leaves_one_token(rig):
    store = {"store": True, "registry": rig.registry()}
    saver, decode = rig.server(store_capacity="8MiB", **store), rig.server(**FREED, **store)
    saver.release(saver.prefill(PROMPT, {})[0])
    assert decode.admit(whole := decode.queue(PROMPT[:65])) == 64 and decode.load(whole)
    assert decode.refusal(decode.queue(PROMPT)).status == 400


def test_a_preempted_request_asks_for_a_new_prefill(rig):
    decode = rig.server(**FREED)
    waiting, _ = hand_over(rig.server(), decode)
    waiting.num_tokens, waiting.num_preemptions = waiting.num_tokens + 5, 1
    refusal = decode.refusal(waiting, local_tokens=64)
    assert refusal.status == 503 and "preempted" in refusal.message


@pytest.mark.parametrize("ours", [FREED, {"recomputes": False}], ids=["no weights", "policy"])
def test_a_load_that_cannot_be_recomputed_asks_for_a_new_prefill_before_it_is_reported(rig, ours):
    """Once the load is reported, vLLM would prefill the request, or end it with no cause."""
    prefill, decode = rig.server(ttl=0.01), rig.server(tp=2, **ours)
    computed, params = prefill.prefill(PROMPT)
    prefill.release(computed)
    decode.admit(waiting := decode.queue(PROMPT, params))
    until(lambda: decode.step() or decode.refused)
    assert not decode.loaded
    assert not decode.load(waiting)
    refusal = decode.refusal(waiting)
    assert refusal.status == 503 and "expired" in refusal.message


def test_a_prefill_server_that_has_restarted_is_no_mismatch(rig):
    prefill, decode = rig.server(), rig.server()
    decode.admit(waiting := decode.queue(PROMPT, lost(prefill.prefill(PROMPT)[1])))
    assert not decode.load(waiting)
    assert decode.admit(waiting) == 0 and not decode.refused


def test_a_request_that_was_aborted_while_it_loaded_is_not_refused(rig):
    prefill, decode = rig.server(), rig.server(**FREED)
    decode.admit(waiting := decode.queue(PROMPT, prefill.prefill(PROMPT)[1]))
    decode.step()
    decode.finish(waiting, "FINISHED_ABORTED")
    assert not decode.load(waiting) and not decode.refused


def test_another_secret_is_refused_even_where_loads_are_recomputed(rig, monkeypatch):
    monkeypatch.setenv("KVFLOW_SECRET", "prefill's own secret")
    prefill = rig.server(listen="127.0.0.1:0")
    monkeypatch.setenv("KVFLOW_SECRET", "decode's own secret")
    decode = rig.server(listen="127.0.0.1:0")
    decode.admit(waiting := decode.queue(PROMPT, prefill.prefill(PROMPT)[1]))
    assert not decode.load(waiting)
    refusal = decode.refusal(waiting)
    assert refusal.status == 500 and "secret" in refusal.message


@pytest.mark.parametrize("settings", [{"lookahead": 3}, {"checksums": True}])
@pytest.mark.parametrize("swapped", [False, True])
def test_servers_that_leave_other_tokens_to_decode_are_refused(rig, settings, swapped):
    prefill, decode = [rig.server(**settings), rig.server()][:: -1 if swapped else 1]
    refusal = decode.refusal(decode.queue(PROMPT, prefill.prefill(PROMPT)[1]))
    assert refusal.status == 500 and "--speculative-config" in refusal.message


def test_other_cache_groups_are_refused_and_their_tickets_given_back(rig):
    prefill, decode = rig.server(), rig.server(kinds=("full", "window"))
    computed, params = prefill.prefill(PROMPT)
    refusal = decode.refusal(waiting := decode.queue(PROMPT, params))
    assert refusal.status == 500 and "--disable-hybrid-kv-cache-manager" in refusal.message
    decode.finish(waiting, "FINISHED_ERROR")
    prefill.release(computed)


def test_another_connectors_hand_off_is_refused(rig):
    decode = rig.server()
    refusal = decode.refusal(decode.queue(PROMPT, FOREIGN))
    assert refusal.status == 500 and "KVFlowConnector" in refusal.message


def test_a_producer_that_is_asked_to_decode_names_its_role_and_gives_the_tickets_back(rig):
    prefill, decode = rig.server(), rig.server(consumes=False)
    computed, params = prefill.prefill(PROMPT)
    refusal = decode.refusal(waiting := decode.queue(PROMPT, params))
    assert refusal.status == 500 and "kv_producer" in refusal.message
    decode.finish(waiting, "FINISHED_ERROR")
    prefill.release(computed)


def test_a_consumer_that_is_asked_to_prefill_names_its_role(rig):
    prefill = rig.server(produces=False)
    refusal = prefill.refusal(prefill.queue(PROMPT, {"do_remote_decode": True}))
    assert refusal.status == 500 and "kv_consumer" in refusal.message


@pytest.mark.parametrize("params", [FOREIGN, {"do_remote_decode": True}], ids=["decode", "prefill"])
def test_hand_offs_are_left_to_the_servers_other_connectors(rig, params):
    server = rig.server(produces=False, only_connector=False)
    assert server.scheduler.matched_tokens(server.queue(PROMPT, params), 0) == 0 and not server.refused


def test_a_vllm_that_cannot_end_a_request_still_logs_the_mismatch_as_an_error(rig, caplog):
    decode = rig.server(identity="another model", refuses=False)
    waiting, _ = hand_over(rig.server(), decode)
    assert decode.admit(waiting) == 0
    assert any(each.levelname == "ERROR" and "tags differ" in each.getMessage() for each in caplog.records)

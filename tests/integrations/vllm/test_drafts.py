"""With a draft model that reads ahead, KV is shared only where the tokens that it read are the same."""

from types import SimpleNamespace

import pytest

from kvflow.integrations.vllm.configuration import draft_lookahead
from kvflow.integrations.vllm.prompts import Tokens
from kvflow.store import block_keys

from .rig import request

PROMPT = range(100, 175)


def edited(position):
    return [7 if at == position else token for at, token in enumerate(PROMPT)]


def with_store(rig, **options):
    return rig.server(
        store=True, store_capacity="1MiB", registry=rig.registry(), lookup_timeout=20, **options
    )


@pytest.mark.parametrize("lookahead", [0, 1, 3])
def test_a_block_is_a_hit_only_if_the_tokens_that_its_draft_read_are_the_same(rig, lookahead):
    server = with_store(rig, lookahead=lookahead)
    server.release(server.prefill(PROMPT, params={})[0])
    hits = [server.admit(server.queue(edited(at))) for at in (0, 31 + lookahead, 32 + lookahead)]
    assert hits == [0, 16, 32]
    for length, hit in (63 + max(lookahead, 1), 48), (64 + max(lookahead, 1), 64):
        waiting = server.queue(PROMPT[:length])
        assert server.admit(waiting) == hit and server.load(waiting) and server.holds(waiting, range(hit))


@pytest.mark.parametrize(("lookahead", "computed", "blocks"), [(1, 64, 4), (3, 65, 3), (3, 66, 4)])
def test_a_block_whose_draft_has_read_a_guess_is_not_saved(rig, lookahead, computed, blocks):
    server = with_store(rig, lookahead=lookahead)
    made = server.queue(PROMPT[: computed + 1], num_computed_tokens=computed)
    server.admit(made)
    server.finish(made, "FINISHED_STOPPED")
    server.release(made)
    assert server.admit(server.queue(PROMPT)) == 16 * blocks


def test_with_no_draft_the_keys_are_those_that_earlier_releases_put_on_disks():
    assert Tokens.of(request(PROMPT), "").keys(4, 16) == block_keys(PROMPT[:64], 16, salt="(None, '', [])")


@pytest.mark.parametrize("kinds", [("full",), ("full", "window", "state")], ids=len)
@pytest.mark.parametrize(("lookahead", "handed"), [(1, 74), (3, 72)])
def test_a_hand_off_stops_before_the_drafts_guesses_and_is_for_the_whole_prompt(
    rig, kinds, lookahead, handed
):
    prefill, decode = (rig.server(kinds=kinds, lookahead=lookahead) for _ in range(2))
    _, params = prefill.prefill(PROMPT)
    prefill.step()
    assert not decode.scheduler.matched_tokens(decode.queue(edited(74), params), 0)
    waiting = decode.queue(PROMPT, params)
    assert decode.admit(waiting) == handed and decode.load(waiting) and decode.holds(waiting, range(handed))


@pytest.mark.parametrize(
    ("config", "lookahead"),
    [
        ({"num_hash_lookahead_tokens": 2}, 2),
        ({"speculative_config": None}, 0),
        ({"speculative_config": SimpleNamespace(use_eagle=lambda: True)}, 1),
        ({"speculative_config": SimpleNamespace(use_eagle=lambda: False)}, 0),
    ],
)
def test_the_lookahead_is_vllms_own(config, lookahead):
    assert draft_lookahead(SimpleNamespace(**config)) == lookahead

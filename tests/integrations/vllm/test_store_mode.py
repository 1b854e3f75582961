"""The vLLM connector's use of the store."""

import contextlib
from types import SimpleNamespace

import pytest
from support.disks import wait_until_written

import kvflow
from kvflow.integrations.vllm.options import STORE_NAMESPACE
from kvflow.integrations.vllm.prompts import Tokens

PROMPT = range(100, 175)


@pytest.fixture
def servers(rig):
    """The first holds the store's memory, and has saved PROMPT."""
    options = {"tp": 2, "store": True, "registry": rig.registry(), "lookup_timeout": 20}
    first, second = rig.server(**options, store_capacity="1MiB"), rig.server(**options)
    made, params = first.prefill(PROMPT, params={})
    assert made.held and params is None
    first.release(made)
    return first, second


@pytest.mark.parametrize(
    ("prompt", "local_tokens", "hit"),
    [(PROMPT, 0, 64), (PROMPT, 32, 64), (PROMPT[:64], 0, 48), ([*PROMPT[:40], *range(30)], 0, 32)],
)
def test_one_server_loads_what_another_computed(servers, prompt, local_tokens, hit):
    _, second = servers
    waiting = second.queue(prompt)
    assert second.admit(waiting, local_tokens) == hit - local_tokens
    assert second.load(waiting) and second.holds(waiting, range(local_tokens, hit))
    assert second.untouched(second.free + second.blocks[waiting.request_id][0][: local_tokens // 16])


def test_whatever_changes_the_kv_is_a_miss(rig, servers):
    _, second = servers
    image = SimpleNamespace(identifier="image", mm_position=SimpleNamespace(offset=3, length=8))
    for fields in [
        {"cache_salt": "tenant"},
        {"lora_request": SimpleNamespace(lora_name="adapter", lora_path="v1")},
        {"mm_features": [image]},
        {"prompt_embeds": object()},
    ]:
        assert second.admit(second.queue(PROMPT, **fields)) == 0, fields
    other = rig.server(tp=2, identity="another model", store=True, registry=second.options.registry)
    assert other.admit(other.queue(PROMPT)) == 0


def test_a_stalled_store_holds_only_a_part_of_the_cache(servers):
    first, second = servers
    with contextlib.ExitStack() as stack:
        for worker in first.workers:
            worker._store._inner._node.pause(True)
            stack.callback(worker._store._inner._node.pause, False)
        made = [second.prefill(range(start, start + 160), params={})[0] for start in (0, 200, 400)]
        second.release(made[2])
        assert not second.released[made[0].request_id]
    second.release(made[0])


def test_a_shard_that_is_evicted_after_the_lookup_fails_the_load(servers):
    first, second = servers
    waiting = second.queue(PROMPT)
    assert second.admit(waiting) == 64
    with (
        kvflow.blocking.Engine(registry=first.options.registry) as engine,
        kvflow.blocking.Store(engine, namespace=STORE_NAMESPACE) as store,
    ):
        keys = Tokens.of(waiting, "").keys(4, 16)
        assert store.remove(keys[2:3], layouts=second.workers[1].info().layouts) == [True]
    assert not second.load(waiting)
    assert second.admit(waiting) == 0
    assert second.admit(second.queue(PROMPT)) == 32


def test_tokens_that_are_not_computed_yet_are_not_saved(servers):
    first, second = servers
    prompt = range(200, 264)
    made = first.queue(prompt, num_computed_tokens=64, num_in_flight_tokens=1, num_tokens=65)
    first.admit(made)
    first.finish(made, "FINISHED_STOPPED")
    first.release(made)
    assert second.admit(second.queue([*prompt, 1])) == 48


def test_a_hand_off_and_a_save_are_released_together(servers):
    first, second = servers
    prompt = range(200, 250)
    made, params = first.prefill(prompt)
    first.step()
    waiting = second.queue(prompt, params)
    assert second.admit(waiting) == 49 and not first.released[made.request_id]
    assert second.load(waiting)
    first.release(made)
    assert second.admit(second.queue(prompt)) == 48


def test_a_store_with_no_node_only_misses(rig):
    server = rig.server(store=True, registry=rig.registry())
    assert not server.prefill(PROMPT, params={})[0].held
    assert server.admit(server.queue(PROMPT)) == 0


def test_layers_with_different_heads_are_all_saved_and_loaded(rig):
    options = {"tp": 2, "heads": (1, 4), "store": True, "registry": rig.registry(), "lookup_timeout": 20}
    first, second = rig.server(**options, store_capacity="1MiB"), rig.server(**options)
    first.release(first.prefill(PROMPT, params={})[0])
    waiting = second.queue(PROMPT)
    assert second.admit(waiting) == 64
    assert second.load(waiting) and second.holds(waiting, range(64))


def test_a_server_whose_weights_may_have_changed_neither_loads_nor_saves(servers):
    _, second = servers
    queued = second.queue(PROMPT)
    second.scheduler.disable_store()
    assert second.admit(queued) == 0
    assert not second.prefill(range(200, 264), params={})[0].held


def test_servers_that_share_a_path_load_from_it_after_eviction_and_a_restart(rig, tmp_path):
    options = {"tp": 2, "store": True, "registry": rig.registry(), "lookup_timeout": 20}
    disk = {"store_capacity": "64KiB", "store_disk": str(tmp_path / "kv"), "store_disk_capacity": "256MiB"}
    prompts = [range(start, start + 65) for start in range(0, 2000, 100)]
    for restarted in False, True:
        first, second = rig.server(**options, **disk), rig.server(**options, **disk)
        block_nbytes = sum(
            cache.cache.block_nbytes for worker in first.workers for _, cache in worker._caches
        )
        for count, prompt in enumerate([] if restarted else prompts, 1):
            first.release(made := first.prefill(prompt, params={})[0])
            first.free += first.blocks[made.request_id][0]
            wait_until_written(count * 4 * block_nbytes)
        waiting = second.queue(prompts[0])
        assert second.admit(waiting) == 64
        assert second.load(waiting) and second.holds(waiting, range(64))
        first.close()
        second.close()
    assert sorted(folder.name for folder in (tmp_path / "kv").iterdir()) == [
        f"kvflow-vllm-{n}" for n in range(4)
    ]

"""The KV of LoRA adapters is shared by their weights, and never by their name or path alone."""

from types import SimpleNamespace

import pytest

from .models import let_file_times_catch_up, save, tensors

PROMPT = range(100, 175)


def adapter(folder, seed=0, alpha=16):
    save(folder, tensors(seed), "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(f'{{"lora_alpha": {alpha}}}')
    return SimpleNamespace(lora_name="sql", lora_path=str(folder))


@pytest.fixture
def start(rig):
    options = {"store": True, "registry": rig.registry(), "lookup_timeout": 20}
    rig.server(**options, store_capacity="1MiB")
    return lambda **more: rig.server(**options, **more)


def publish(server, lora):
    made, _ = server.prefill(PROMPT, params={}, lora_request=lora)
    if made.held:
        server.release(made)
    return made.held


def hit(server, lora):
    return server.admit(server.queue(PROMPT, lora_request=lora))


@pytest.mark.parametrize("other", [{"seed": 1}, {"alpha": 32}], ids=min)
def test_an_adapter_matches_at_another_path_and_its_successor_does_not(start, tmp_path, other):
    assert publish(lora=adapter(tmp_path / "here"), server=start())
    moved, successor = adapter(tmp_path / "there"), adapter(tmp_path / "here", **other)
    later = start()
    assert [hit(later, lora) for lora in (moved, successor, None)] == [64, 0, 0]


def test_another_adapters_hand_off_is_not_loaded(rig, tmp_path):
    old = adapter(tmp_path)
    _, params = rig.server().prefill(PROMPT, lora_request=old)
    same = rig.server()
    assert same.admit(same.queue(PROMPT, params, lora_request=old)) == 74
    new, decode = adapter(tmp_path, seed=1), rig.server()
    assert decode.admit(decode.queue(PROMPT, params, lora_request=new)) == 0


def test_files_that_are_newer_than_the_server_do_not_stand_for_its_adapter(start, tmp_path, caplog):
    wary, assured = start(), start(immutable_adapters=True)
    let_file_times_catch_up(tmp_path)
    lora = adapter(tmp_path / "new")
    assert not publish(wary, lora) and "immutable_adapters" in caplog.text
    assert publish(assured, lora)
    assert (hit(wary, lora), hit(start(), lora)) == (0, 64)


@pytest.mark.parametrize("immutable", [False, True])
def test_an_adapter_that_is_rewritten_under_a_request_is_not_saved(start, tmp_path, immutable):
    lora, server = adapter(tmp_path / "sql"), start(immutable_adapters=immutable)
    running = server.queue(PROMPT, lora_request=lora, num_computed_tokens=75, num_tokens=76)
    server.admit(running)
    let_file_times_catch_up(tmp_path)
    adapter(tmp_path / "sql", seed=1)
    assert server.finish(running, "FINISHED_STOPPED") == (False, None)
    assert not publish(server, lora)


def test_a_folder_of_adapters_that_is_swapped_under_a_server_is_noticed(start, tmp_path):
    lora = adapter(tmp_path / "current" / "sql")
    adapter(tmp_path / "next" / "sql", seed=1)
    server = start()
    let_file_times_catch_up(tmp_path)
    (tmp_path / "current").rename(tmp_path / "previous")
    (tmp_path / "next").rename(tmp_path / "current")
    assert not publish(server, lora)


@pytest.mark.parametrize("path", ["/nowhere", "org/name"])
def test_an_adapter_that_cannot_be_read_stays_on_its_server(rig, path):
    made, params = rig.server().prefill(PROMPT, lora_request=SimpleNamespace(lora_name="sql", lora_path=path))
    assert (made.held, params) == (False, None)

"""Which servers the vLLM connector takes for the same model."""

import json
import os
from types import SimpleNamespace

import pytest

import kvflow
from kvflow.integrations.common.fingerprints import fingerprint
from kvflow.integrations.vllm.identity import identity_of
from kvflow.integrations.vllm.options import Options

from .models import configuration, header, let_file_times_catch_up, model, save, tensors
from .rig import no_hub


def identity(path, hub=no_hub, model_id=None, **changes):
    return str(identity_of(configuration(path, **changes), Options(model_id=model_id), hub))


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model", tensors())


def test_one_model_matches_at_any_path_in_any_files_and_from_a_hub(folder, tmp_path):
    weights, split = tensors(), tmp_path / "split"
    for number, name in enumerate(reversed(weights)):
        save(split, {name: weights[name]}, f"part-{number}.safetensors")
    (split / "optimizer.pt").write_bytes(b"not loaded")
    snapshots = {"v1": split, "v2": save(tmp_path / "v2", tensors(seed=1))}
    v1, v2 = (
        identity("org/name", lambda _, revision, __: snapshots[revision], revision=r) for r in snapshots
    )
    assert identity(folder) == identity(split) == v1 != v2


@pytest.mark.parametrize("name", tensors())
def test_a_fine_tune_of_one_tensor_differs_at_the_same_path(folder, name):
    before, weights = identity(folder), tensors()
    weights[name].flat[-1] += 1
    assert identity(save(folder, weights)) != before


def test_only_the_files_that_vllm_loads_count(folder, tmp_path):
    before = identity(folder)
    save(folder, tensors(seed=1), "other.safetensors")
    (folder / "weights.pt").write_bytes(b"pickled")
    found = []
    for file in ("model.safetensors", "other.safetensors"):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"any": file}}))
        found.append(identity(folder))
    found.append(identity(folder, load_format="pt"))
    (folder / "weights.pt").write_bytes(b"Pickled")
    found.append(identity(folder, load_format="pt"))
    assert found[0] == before and len(set(found)) == 4


def test_a_large_checkpoint_is_sampled_in_every_tensor_and_read_in_its_embedding(tmp_path, monkeypatch):
    sizes = {
        "embed_tokens.weight": 8 << 20,
        "norm.weight": 1024,
        "k_proj.weight": 1 << 20,
        "experts": 64 << 30,
    }
    file, start, read, pread = tmp_path / "model.safetensors", header(sizes), [], os.pread
    file.write_bytes(start)
    os.truncate(file, len(start) + sum(sizes.values()))  # A hole, which takes no room.
    monkeypatch.setattr(os, "pread", lambda fd, nbytes, at: read.append(nbytes) or pread(fd, nbytes, at))
    found = {fingerprint([file])}
    assert sum(read) < 300 << 20
    # One byte of a token's row, one of the norm, and all of the small matrix.
    for at, nbytes in [(12345, 1), (8 << 20, 1), ((8 << 20) + 1024, 1 << 20)]:
        with file.open("r+b") as opened:
            opened.seek(len(start) + at)
            opened.write(b"\1" * nbytes)
        found.add(fingerprint([file]))
    assert len(found) == 4


def test_every_setting_that_changes_the_kv_counts(folder, tmp_path):
    longrope = {"rope_parameters": {"rope_type": "longrope"}}
    unlike = [
        {},
        {"dtype": "torch.float16"},
        {"cache": {"cache_dtype": "fp8"}},
        {"quantization": "fp8"},
        {"hf": {"rope_parameters": {"rope_theta": 1e6}}},
        {"hf": {"sliding_window": 128}},
        {"hf": longrope},
        {"hf": longrope, "max_model_len": 8192},
        {"load_format": "dummy"},
        {"multimodal_config": SimpleNamespace(mm_processor_kwargs={"do_normalize": False})},
        {"draft": model(save(tmp_path / "draft", tensors(seed=1)))},
        {"draft": model(save(tmp_path / "other draft", tensors(seed=2)))},
    ]
    found = {identity(folder, **changes) for changes in unlike}
    (folder / "quant_model_description.json").write_text("{}")
    assert len(found | {identity(folder)}) == len(unlike) + 1


def test_a_quantized_model_matches_its_snapshot_that_lacks_the_files_that_vllm_does_not_read(folder):
    described = {"hf": {"quantization_config": {"quant_method": "gptq"}}}
    snapshots = identity(folder, **described), identity(folder)
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    assert identity(folder, **described) == snapshots[0] and identity(folder) != snapshots[1]


def test_settings_that_leave_the_kv_alone_do_not_count(folder):
    alike = [{}, {"max_model_len": 8192}, {"hf": {"transformers_version": "9"}}, {"draft": model(folder)}]
    assert len({identity(folder, **changes) for changes in alike}) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"load_format": "tensorizer"}, "the tensorizer loader"),
        ({"model_weights": "s3://bucket/model"}, "s3://bucket/model"),
        ({"load_format": "pt"}, "no file of weights"),
        ({"model": "org/name"}, "has not been downloaded"),
        ({"draft": model("org/draft")}, "has not been downloaded"),
    ],
)
def test_weights_that_cannot_be_read_must_be_named(folder, changes, cause):
    with pytest.raises(kvflow.InvalidArgumentError, match=f'{cause}.*"model_id"'):
        identity(folder, **changes)
    assert len({identity(folder, model_id=name, **changes) for name in ("one", "other", "one")}) == 2


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", b"\2" + bytes(7) + b"[]", header({"a": 8})]
)
def test_a_damaged_file_is_named(folder, content):
    (folder / "model.safetensors").write_bytes(content)
    with pytest.raises(kvflow.InvalidArgumentError, match=r"model\.safetensors is damaged"):
        identity(folder)


@pytest.mark.parametrize("how", ["written", "linked", "renamed"])
def test_weights_that_were_replaced_while_the_server_started_are_refused(folder, tmp_path, how):
    other, current, latest = (
        save(tmp_path / "other", tensors(seed=1)),
        tmp_path / "current",
        tmp_path / "latest",
    )
    current.symlink_to("latest")
    latest.symlink_to(folder)
    config = configuration(current)
    let_file_times_catch_up(tmp_path)
    (folder / "README.md").touch()
    assert str(identity_of(config, Options(), no_hub)) == identity(folder)
    if how == "written":
        save(folder, tensors(seed=1))
    elif how == "linked":
        latest.unlink()
        latest.symlink_to(other)
    else:
        folder.rename(tmp_path / "old")
        other.rename(folder)
    with pytest.raises(kvflow.InvalidArgumentError, match="changed since the server started"):
        identity_of(config, Options(), no_hub)


def test_a_server_whose_hosts_have_different_weights_is_refused(rig):
    one, other = rig.server(), rig.server(identity="another model")
    with pytest.raises(kvflow.InvalidArgumentError, match="different models at one path"):
        one.scheduler.set_workers(server.workers[0].info() for server in (one, other))

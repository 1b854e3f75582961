"""Checkpoints on disk, and the attributes of vLLM's configuration that the connector reads."""

import json
import time
from types import SimpleNamespace

import numpy as np

from .rig import until


def tensors(seed=0, **shapes):
    shapes = shapes or {"embed_tokens": (32, 8), "k_proj": (8, 8), "norm": (8,)}
    random = np.random.default_rng(seed)
    return {f"model.{name}.weight": random.random(shape, "float32") for name, shape in shapes.items()}


def header(nbytes_by_name):
    entries, at = {"__metadata__": {"format": "pt"}}, 0
    for name, nbytes in nbytes_by_name.items():
        entries[name] = {"dtype": "F32", "shape": [nbytes // 4], "data_offsets": [at, at := at + nbytes]}
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def save(folder, weights, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {key: tensor.nbytes for key, tensor in weights.items()}
    (folder / name).write_bytes(header(sizes) + b"".join(map(np.ndarray.tobytes, weights.values())))
    return folder


def let_file_times_catch_up(folder):
    """The clock that stamps files lags by up to a tick."""
    now, probe = time.time_ns(), folder / "clock"
    until(lambda: probe.touch() or probe.stat().st_ctime_ns > now)


class Settings(dict):
    """Stands for a configuration of transformers."""

    def __init__(self, **fields):
        super().__init__(fields)
        vars(self).update(fields)

    def to_dict(self):
        return dict(self)


def model(path="model", hf=None, **changes):
    hf = Settings(**{"_name_or_path": str(path), "rope_parameters": {"rope_theta": 1e4}} | (hf or {}))
    fields = dict.fromkeys(["revision", "quantization", "multimodal_config"]) | {
        "model": str(path),
        "model_weights": "",
        "hf_config": hf,
        "hf_text_config": hf,
        "dtype": "torch.bfloat16",
        "max_model_len": 4096,
        "use_mla": False,
        "get_total_num_kv_heads": lambda: hf["num_key_value_heads"],
    }
    return SimpleNamespace(**fields | changes)


def configuration(path="model", *, load_format="auto", cache=None, draft=None, **changes):
    return SimpleNamespace(
        instance_id=f"{time.time_ns()}_dp0",
        model_config=model(path, **changes),
        speculative_config=draft and SimpleNamespace(draft_model_config=draft, draft_load_config=None),
        load_config=SimpleNamespace(load_format=load_format, download_dir=None),
        cache_config=SimpleNamespace(
            **{"cache_dtype": "auto", "enable_prefix_caching": True} | (cache or {})
        ),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1, prefill_context_parallel_size=1),
        weight_transfer_config=None,
        additional_config={},
    )

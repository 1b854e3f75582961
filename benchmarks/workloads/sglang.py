"""Hand-offs between real SGLang servers on this machine's CPU, one at a time, on a row's back end.

A plug-in times whichever back end runs: from the `send` of prefill's last chunk to decode's first step; both
schedulers' CPU time in the back end's calls other than `poll`; and that of their processes' other threads.
"""

import json
import sys
import sysconfig
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.environment import CACHE, PACKAGE, interpreter
from benchmarks.results import Cases, Figures
from benchmarks.rows import Row
from benchmarks.serving import sglang_probe
from benchmarks.sizes import Sizes
from kvflow.cli.harness.errors import MeasurementError

sys.path.append(str(PACKAGE.parent / "examples"))

from common import sglang, stack

PROMPTS = {f"{tokens} tokens": tokens for tokens in (64, 960)}
_CHUNK = 512
# It computes little, but has Llama-3-8B's 32 layers and 128 KiB of KV for a token.
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 1024,
}
_ARGUMENTS = (
    f"--load-format dummy --skip-tokenizer-init --chunked-prefill-size {_CHUNK} --disable-radix-cache"
)

install = sglang.install


def measure(row: Row, sizes: Sizes) -> Cases:
    with tempfile.TemporaryDirectory() as scratch, stack.Stack(CACHE / row.name) as servers:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(_MODEL))
        settings = {"backend": row.options["backend"], "model": scratch, **_environment(row, folder)}
        try:
            prefill = sglang.prefill(servers, *_ARGUMENTS.split(), **settings)
            decode = sglang.decode(servers, *_ARGUMENTS.split(), **settings)
            proxy = sglang.proxy(servers, prefill, decode)
            for case, tokens in PROMPTS.items():
                for count in 3, 6 * sizes.rounds:  # The first warm up.
                    sampling = {"temperature": 0, "max_new_tokens": 2, "ignore_eos": True}
                    for _ in range(count):
                        _post(
                            f"{proxy.url}/generate", input_ids=list(range(tokens)), sampling_params=sampling
                        )
                    for server in prefill.server, decode:
                        _post(f"{server.url}/flush_cache?timeout=30")
                yield case, _figures(folder)
        except (OSError, RuntimeError) as error:
            raise MeasurementError(f"{error}; the servers' logs are in {CACHE / row.name}") from error


def _environment(row: Row, folder: Path) -> dict[str, str]:
    """The probe is declared as a plug-in, and of the peers' packages only Mooncake's are in sight."""
    (declared := folder / "probe-0.dist-info").mkdir()
    (declared / "METADATA").write_text("Name: probe\nVersion: 0\n")
    (declared / "entry_points.txt").write_text(
        f"[sglang.srt.plugins]\nprobe = {sglang_probe.__name__}:register\n"
    )
    if row.third_party:
        base = Path(interpreter(row)).parents[1]
        for package in Path(sysconfig.get_path("platlib", "venv", {"platbase": base})).glob("mooncake*"):
            (folder / package.name).symlink_to(package)
    return {
        "PYTHONPATH": str(folder),
        "SGLANG_PLUGINS": "probe",
        "KVFLOW_SGLANG_OPTIONS": json.dumps({"transports": row.options.get("path")}),
        sglang_probe.FOLDER_VARIABLE: str(folder),
    }


def _post(url: str, **body: Any) -> None:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as reply:
        reply.read()


def _figures(folder: Path) -> Figures:
    prefill, decode = (json.loads((folder / f"{role}.json").read_text()) for role in ("prefill", "decode"))
    waits = [decode["first_steps"][room] - sent for room, sent in prefill["last_chunks"].items()]
    return {
        "p50_ms": 1e3 * float(np.median(waits)),
        "max_ms": 1e3 * max(waits),
        "scheduler_us": 1e6 * (prefill["call_seconds"] + decode["call_seconds"]) / len(waits),
        "threads_ms": 1e3 * (prefill["thread_seconds"] + decode["thread_seconds"]) / len(waits),
    }

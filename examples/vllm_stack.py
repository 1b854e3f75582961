"""A whole serving stack on a CPU: `kvflow proxy`, two vLLM servers that hand KV over, and a store.

It runs until Ctrl-C. Its first run installs vLLM in .venv-vllm (2 GB), and downloads the model (270 MB).
Plain torch stands in for vLLM's kernels, so it is slow, and sampling is always greedy.
"""

import argparse
import json
from pathlib import Path

from common.demo import run, show
from common.stack import Stack, install_vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def serve(port: int, logs: Path, kv_events: str | None) -> None:
    install_vllm()
    print(f"Starting, which takes about a minute. The logs are in {logs}", flush=True)
    with Stack(logs) as stack:
        options = {"store": True, "registry": stack.store("512MiB")}
        events = {"enable_kv_cache_events": True, "endpoint": kv_events}
        publishing = ["--kv-events-config", json.dumps(events)] if kv_events else []
        prefill = stack.vllm("prefill", "kv_producer", MODEL, *publishing, **options)
        decode = stack.vllm("decode", "kv_consumer", MODEL, **options)
        show(prefill, decode, stack.proxy(prefill, decode, port))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kv-events", metavar="ENDPOINT", help="ZeroMQ's, for prefill's KV events")
    run(serve, parser)

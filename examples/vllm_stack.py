"""A whole serving stack on a CPU: `kvflow proxy`, two vLLM servers that hand KV over, and a store.

It runs until Ctrl-C. Its first run installs vLLM in .venv-vllm (2 GB), and downloads the model (270 MB).
Plain torch stands in for vLLM's kernels, so it is slow, and sampling is always greedy.
"""

import argparse
import contextlib
import json
import signal
import tempfile
from pathlib import Path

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
        proxy = stack.proxy(prefill, decode, port)
        for server in (prefill, decode, proxy):
            print(f"{server.log.stem}: {server.url} (pid {server.pid})")
        question = '{"model": "model", "prompt": "The capital of France is", "max_tokens": 8}'
        curl = f"curl -H 'Content-Type: application/json' {proxy.url}/v1/completions -d '{question}'"
        print(f"Try: {curl}", flush=True)
        signal.pause()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="the proxy's (default: a free one)")
    parser.add_argument("--logs", type=Path, help="a directory (default: a new temporary one)")
    parser.add_argument("--kv-events", metavar="ENDPOINT", help="ZeroMQ's, for prefill's KV events")
    args = parser.parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        serve(args.port, args.logs or Path(tempfile.mkdtemp(prefix="kvflow-stack-")), args.kv_events)

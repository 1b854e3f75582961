"""Starts SGLang servers on this machine's CPU."""

import json
import os
import shlex
import subprocess
import sys
from typing import NamedTuple

from .stack import ROOT, Server, Stack

BIN = ROOT / ".venv-sglang" / "bin"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE = 16
ARGUMENTS = shlex.split(
    f"--served-model-name model --host 127.0.0.1 --device cpu --dtype float32 --page-size {PAGE_SIZE} "
    "--attention-backend torch_native --grammar-backend none --disable-overlap-schedule --sleep-on-idle "
    "--max-total-tokens 4096 --context-length 1024 --max-running-requests 8 --watchdog-timeout 1200 "
    "--enable-cache-report --enable-metrics --skip-server-warmup"
)
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PATH": f"{BIN}:{os.environ['PATH']}",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",  # Without it, each rank needs a NUMA node.
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_PLUGINS": "kvflow,plain_cpu",
    "SGLANG_USE_CPU_ENGINE": "1",
}


class Prefill(NamedTuple):
    server: Server
    bootstrap_port: int


def install() -> None:
    subprocess.run(
        [ROOT / "tests/integrations/sglang/install"], env={**os.environ, "PYTHON": sys.executable}, check=True
    )


def serve(stack: Stack, name: str, *arguments: str, model: str = MODEL, **environment: str) -> Server:
    port = stack.free_port()
    command = [BIN / "sglang", "serve", "--model-path", model, "--port", str(port), *ARGUMENTS, *arguments]
    return stack.start(name, f"http://127.0.0.1:{port}", command, ENVIRONMENT | environment)


def prefill(stack: Stack, *arguments: str, backend: str = "kvflow", **more: str) -> Prefill:
    port = stack.free_port()
    role = *_role("prefill", backend), "--disaggregation-bootstrap-port", str(port)
    return Prefill(serve(stack, f"prefill-{backend}", *role, *arguments, **more), port)


def decode(stack: Stack, *arguments: str, backend: str = "kvflow", **more: str) -> Server:
    role = *_role("decode", backend), "--disaggregation-decode-retraction-backup", "cpu_tensor"
    return serve(stack, f"decode-{backend}", *role, *arguments, **more)


def proxy(stack: Stack, prefill: Prefill, decode: Server, port: int = 0) -> Server:
    """Start it once both servers are ready, and wait until it is too."""
    flow = "--flow", "bootstrap", "--bootstrap-port", str(prefill.bootstrap_port)
    return stack.proxy(prefill.server, decode, port, *flow)


def hicache(registry: str, **options: object) -> list[str]:
    """The arguments with which a server shares its prefixes through the store."""
    backend = {
        "backend_name": "kvflow",
        "module_path": "kvflow.integrations.sglang.hicache",
        "class_name": "KVFlowStorage",
        "registry": registry,
        "prefetch_threshold": PAGE_SIZE,
    }
    return [
        *shlex.split(
            "--enable-hierarchical-cache --hicache-ratio 2 --hicache-io-backend direct "
            "--hicache-mem-layout page_first_direct --hicache-storage-prefetch-policy wait_complete "
            "--hicache-storage-backend dynamic --hicache-storage-backend-extra-config"
        ),
        json.dumps(backend | options),
    ]


def _role(role: str, backend: str) -> tuple[str, ...]:
    return "--disaggregation-mode", role, "--disaggregation-transfer-backend", backend

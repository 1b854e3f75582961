"""Starts vLLM servers and kvflow's commands on this machine's CPU, and stops them together."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
START_SECONDS = 900  # The first start downloads the model.

VLLM = ROOT / ".venv-vllm" / "bin" / "vllm"
VLLM_ARGUMENTS = shlex.split(
    "--host 127.0.0.1 --dtype float32 --enforce-eager --max-model-len 1024 --max-num-seqs 8 --block-size 32 "
    "--kv-cache-memory-bytes 268435456 --served-model-name model --enable-prompt-tokens-details"
)
VLLM_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # With one worker, it shares the scheduler's process.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class Server(NamedTuple):
    url: str
    pid: int  # It leads a process group.
    log: Path


def install_vllm() -> None:
    subprocess.run(
        [ROOT / "tests/integrations/vllm/install"], env={**os.environ, "PYTHON": sys.executable}, check=True
    )


class Stack(contextlib.ExitStack):
    def __init__(self, logs: Path) -> None:
        super().__init__()
        self._logs = logs
        self._processes: dict[Server, subprocess.Popen[bytes]] = {}
        logs.mkdir(parents=True, exist_ok=True)

    def store(self, capacity: str) -> str:
        """Start a registry and a store node, and give the registry's URL."""
        address = f"127.0.0.1:{self.free_port()}"
        url = f"tcp://{address}"
        self._kvflow(url, "registry", "--listen", address)
        self._kvflow(url, "store", "--registry", url, "--capacity", capacity)
        return url

    def vllm(self, name: str, role: str, model: str, *arguments: str, **options: object) -> Server:
        connector = {
            "kv_connector": "KVFlowConnector",
            "kv_connector_module_path": "kvflow.integrations.vllm",
            "kv_role": role,
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": options,
        }
        port = self.free_port()
        command = [VLLM, "serve", model, "--port", str(port), *VLLM_ARGUMENTS, *arguments]
        return self.start(
            name, f"http://127.0.0.1:{port}", [*command, "--kv-transfer-config", json.dumps(connector)]
        )

    def proxy(self, prefill: Server, decode: Server, port: int = 0, *arguments: str) -> Server:
        """Start it once both servers are ready, and wait until it is too."""
        self.wait(prefill, "/health")
        self.wait(decode, "/health")
        port = port or self.free_port()
        workers = "--prefill", prefill.url, "--decode", decode.url
        proxy = self._kvflow(f"http://127.0.0.1:{port}", "proxy", "--port", str(port), *workers, *arguments)
        self.wait(proxy, "/healthcheck")
        return proxy

    def wait(self, server: Server, path: str) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + START_SECONDS
        while self._processes[server].poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), direct.open(server.url + path, timeout=5):
                return
            time.sleep(0.2)
        raise RuntimeError(f"{server.log.stem} did not start:\n{server.log.read_text()[-8000:]}")

    def _kvflow(self, url: str, command: str, *arguments: str) -> Server:
        return self.start(command, url, [sys.executable, "-m", "kvflow", command, *arguments])

    def start(
        self,
        name: str,
        url: str,
        command: Sequence[str | Path],
        environment: Mapping[str, str] = VLLM_ENVIRONMENT,
    ) -> Server:
        path = self._logs / f"{name}.log"
        with path.open("w") as log:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env={**os.environ, **environment}, start_new_session=True
            )
        self.callback(_stop, process)
        server = Server(url, process.pid, path)
        self._processes[server] = process
        return server

    def free_port(self) -> int:
        """It stays bound, so that nobody else is given it before its server listens."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(20)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

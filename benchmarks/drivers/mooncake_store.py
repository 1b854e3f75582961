"""Mooncake Store over TCP: each block is one object, scattered over every tensor. The target stores them."""

import asyncio
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks.drivers.base import BaseDriver
from benchmarks.drivers.mooncake_engine import tune
from kvflow.cli.harness.pair import free_port

_SEGMENT_NBYTES = 512 << 20
_BUFFER_NBYTES = 16 << 20


class Driver(BaseDriver):
    async def open(self) -> int | None:
        tune()
        import mooncake.store

        self.store = mooncake.store.MooncakeDistributedStore()
        if self.role != "target":
            return None
        port = await self._start_master(Path(mooncake.store.__file__).with_name("mooncake_master"))
        self._join(port, _SEGMENT_NBYTES)
        return port

    async def connect(self, remote: int | None) -> None:
        if remote is not None:
            self._join(remote, 0)

    def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        store = self.store
        if op == "match":
            return _check([found - 1 for found in store.batch_is_exist([str(key) for key in remote])])
        call = store.batch_put_from_multi_buffers if op == "push" else store.batch_get_into_multi_buffers
        addresses = self.addresses(local).T.tolist()
        _check(call([str(key) for key in remote], addresses, [self.pool.block_nbytes.tolist()] * len(local)))

    def clear(self) -> None:
        _check([self.store.remove_all(force=True)])

    async def _start_master(self, program: Path) -> int:
        port = free_port()
        command = [program, "--rpc_address=127.0.0.1", f"--rpc_port={port}"]
        command += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
        if not program.exists():  # on kvflow's layer
            command = [sys.executable, "-m", "kvflow", "registry", "--listen", f"127.0.0.1:{port}"]
        master = subprocess.Popen(command)
        self.add_pids([master.pid])
        while master.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return port
            await asyncio.sleep(0.05)
        raise RuntimeError(f"the master exited with status {master.returncode}")

    def _join(self, port: int, segment_nbytes: int) -> None:
        master = f"127.0.0.1:{port}"
        setup = self.store.setup
        _check([setup("127.0.0.1", "P2PHANDSHAKE", segment_nbytes, _BUFFER_NBYTES, "tcp", "", master)])
        _check([self.store.register_buffer(self.address, self.nbytes)])


def _check(statuses: list[int]) -> None:
    if errors := [status for status in statuses if status < 0]:
        raise RuntimeError(f"Mooncake returned {sorted(set(errors))} for {len(errors)} of {len(statuses)}")

"""Mooncake Store over TCP: each block is one object, scattered over every tensor. The target stores them.

For `cold`, its SSD tier is on, and `batch_replica_clear` empties its memory.
"""

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks.drivers.base import BaseDriver
from benchmarks.drivers.mooncake_engine import tune
from kvflow.cli.harness.pair import free_port

_SEGMENT_NBYTES = 512 << 20
_BUFFER_NBYTES = 16 << 20
# By default it writes every 10 s, and only whole buckets, which would leave the last values unwritten.
_OFFLOAD = {"MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS": "1", "MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT": "4"}


class Driver(BaseDriver):
    async def open(self) -> tuple[int, str] | None:
        tune()
        import mooncake.store

        self.store = mooncake.store.MooncakeDistributedStore()
        if self.role != "target":
            return None
        port = await self._start_master(Path(mooncake.store.__file__).with_name("mooncake_master"))
        self._join(port)
        return port, self.store.get_hostname()

    async def connect(self, remote: tuple[int, str] | None) -> None:
        if remote is not None:
            port, self._segment = remote
            self._join(port)

    def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        store = self.store
        if op == "match":
            return _check([found - 1 for found in store.batch_is_exist([str(key) for key in remote])])
        call = store.batch_put_from_multi_buffers if op == "push" else store.batch_get_into_multi_buffers
        addresses = self.addresses(local).T.tolist()
        _check(call([str(key) for key in remote], addresses, [self.pool.block_nbytes.tolist()] * len(local)))

    def clear(self) -> None:
        _check([self.store.remove_all(force=True)])

    def is_written(self, keys: list[int]) -> bool:
        replicas = self.store.batch_get_replica_desc([str(key) for key in keys]).values()
        return sum(any(each.is_local_disk_replica() for each in found) for found in replicas) == len(keys)

    async def empty_memory(self, keys: list[int]) -> None:
        """Only the client that put a value may drop a replica, once the last look-up's lease has ended."""
        held = set(map(str, keys)) if self.role == "initiator" else set()
        while held:
            await asyncio.sleep(0.5)
            held -= set(self.store.batch_replica_clear(list(held), self._segment))

    async def _start_master(self, program: Path) -> int:
        port = free_port()
        command = [program, "--rpc_address=127.0.0.1", f"--rpc_port={port}"]
        command += ["--metrics_host=127.0.0.1", f"--metrics_port={free_port()}"]
        command += ["--enable_offload=true"] if "folder" in self.options else []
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

    def _join(self, port: int) -> None:
        master = f"127.0.0.1:{port}"
        nbytes, tier = _SEGMENT_NBYTES if self.role == "target" else 0, {}
        if nbytes and "folder" in self.options:
            tier = {"enable_ssd_offload": True, "ssd_offload_path": self.options["folder"]}
            # It must hold all that is put: asking whether a value is written keeps that from eviction.
            nbytes = int(self.options["disk_capacity"]) // 2
            os.environ.update(_OFFLOAD)
        _check(
            [self.store.setup("127.0.0.1", "P2PHANDSHAKE", nbytes, _BUFFER_NBYTES, "tcp", "", master, **tier)]
        )
        _check([self.store.register_buffer(self.address, self.nbytes)])


def _check(statuses: list[int]) -> None:
    if errors := [status for status in statuses if status < 0]:
        raise RuntimeError(f"Mooncake returned {sorted(set(errors))} for {len(errors)} of {len(statuses)}")

"""NIXL with UCX on DRAM: descriptor lists are prepared once, and each request is made from indices."""

import asyncio
import os
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.drivers.base import BaseDriver, Styles

_TRANSPORTS = {"shm": "sm,self,tcp", "tcp": "tcp", "ipc": "cuda_ipc,cuda_copy,sm,self,tcp"}
_OPS = {"pull": "READ", "push": "WRITE"}


class Driver(BaseDriver):
    package, memory_type, device_index = "nixl_cu12", "DRAM", 0

    async def open(self) -> tuple[bytes, int]:
        os.environ.setdefault("UCX_TLS", _TRANSPORTS[self.options["path"]])
        os.environ["UCX_NET_DEVICES"] = self.options.get("interface", "lo")
        if self.options["path"] == "tcp":  # fewer system calls than with the default segments
            os.environ.setdefault("UCX_TCP_TX_SEG_SIZE", "256k")
            os.environ.setdefault("UCX_TCP_RX_SEG_SIZE", "256k")
        api = import_module(f"{self.package}._api")  # only now: UCX reads those settings

        # The progress thread spins. The target needs it; the initiator polls, and is faster without.
        # Faults keep NIXL's default, on in both: otherwise nothing would drive a cancelled request.
        both = self.options.get("workload") == "faults" or self.options.get("progress") == "both"
        config = api.nixl_agent_config(enable_prog_thread=both or self.role == "target")
        self.agent = api.nixl_agent(self.role, config)
        self.poll_seconds = 0.001 if both else 0
        pool = self.address, self.nbytes, self.device_index, ""
        self.registered = self.agent.register_memory([pool], self.memory_type)
        return self.agent.get_agent_metadata(), self.address

    async def connect(self, remote: tuple[bytes, int]) -> None:
        metadata, self.base = remote
        self.partner = self.agent.add_remote_agent(metadata)
        if self.role == "initiator":
            await self.look_up()

    async def look_up(self) -> None:
        self.first_index = np.arange(len(self.pool.tensors), dtype=np.int32)[:, None] * self.pool.blocks
        self.ours = self._prepare("NIXL_INIT_AGENT", self.address)
        self.theirs = self._prepare(self.partner, self.base)

    def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        request = self._request(op, local, remote)
        state = self.agent.transfer(request)
        while state == "PROC":
            state = self.agent.check_xfer_state(request)
        request.release()
        _check(state)

    def styles(self) -> Styles:
        return {"on the loop": self._transfer_on_loop, **super().styles()}

    async def _transfer_on_loop(self, op: str, local: list[int], remote: list[int]) -> None:
        request = self._request(op, local, remote)
        try:
            state = self.agent.transfer(request)
            while state == "PROC":
                await asyncio.sleep(self.poll_seconds)
                state = self.agent.check_xfer_state(request)
        finally:
            request.release()  # also the documented way to cancel
        _check(state)

    def _prepare(self, agent: str, base: int) -> Any:
        addresses = self.addresses(range(self.pool.blocks), base).ravel()
        sizes = np.repeat(self.pool.block_nbytes, self.pool.blocks)
        columns = [addresses, sizes, np.full_like(addresses, self.device_index)]
        return self.agent.prep_xfer_dlist(agent, np.column_stack(columns).astype(np.uint64), self.memory_type)

    def _request(self, op: str, local: list[int], remote: list[int]) -> Any:
        ours, theirs = ((self.first_index + np.array(ids, np.int32)).ravel() for ids in (local, remote))
        return self.agent.make_prepped_xfer(_OPS[op], self.ours, ours, self.theirs, theirs)


def _check(state: str) -> None:
    if state != "DONE":
        raise RuntimeError(f"NIXL's transfer ended in state {state}")

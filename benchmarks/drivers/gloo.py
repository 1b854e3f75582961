"""PyTorch's gloo: a send and a receive for each piece, all posted at once.

It is two-sided, and the target is told the block ids for free.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.drivers.base import BaseDriver
from kvflow.cli.harness.pair import free_port
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.harness.worker import Request, time_collectives

_TIMEOUT = timedelta(seconds=30)  # gloo's default is 30 minutes


def _join(rank: int, size: int, port: int) -> Any:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", _TIMEOUT, size, rank)
    return dist.group.WORLD


class Driver(BaseDriver):
    async def open(self) -> int:
        self.rank = int(self.role == "target")
        self._split()
        self.ack = [torch.zeros(1, dtype=torch.uint8)]
        self.port = free_port()
        return self.port

    async def connect(self, remote: int) -> None:
        self.group = _join(self.rank, 2, remote if self.rank else self.port)

    async def reshape(self, geometry: Geometry) -> None:
        await super().reshape(geometry)
        self._split()

    def _split(self) -> None:
        self.pieces = [[[row] for row in torch.from_numpy(tensor).unbind()] for tensor in self.pool.tensors]

    def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        self._move(self.group.send if op == "push" else self.group.recv, local)
        if op == "push":  # a finished send only means that the socket took the bytes
            self.group.recv(self.ack, 1, 1).wait()

    def serve(self, op: str, requests: list[Request]) -> None:
        for _, blocks in requests:
            self._move(self.group.recv if op == "push" else self.group.send, blocks)
            if op == "push":
                self.group.send(self.ack, 0, 1).wait()

    def _move(self, post: Callable[..., Any], blocks: list[int]) -> None:
        for work in [post(pieces[block], 1 - self.rank, 0) for pieces in self.pieces for block in blocks]:
            work.wait()


class Rank:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.mine = torch.zeros(64, dtype=torch.uint8)
        self.everyone = [torch.zeros(64, dtype=torch.uint8) for _ in range(size)]
        self.views = [tensor.numpy().data for tensor in (self.mine, *self.everyone)]

    def join(self, _: str, port: int) -> None:
        _join(self.rank, self.size, port)

    async def collectives(self, rounds: int) -> dict[str, list[float]]:
        return await time_collectives(self, self.rank, self.size, rounds)

    def barrier(self) -> None:
        dist.barrier()

    def all_gather(self, data: bytes) -> list[bytes]:
        self.views[0][:] = data
        dist.all_gather(self.everyone, self.mine)
        return [bytes(view) for view in self.views[1:]]

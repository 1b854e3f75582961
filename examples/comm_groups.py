"""Four ranks split their world into tensor-, data- and expert-parallel groups on gloo, and use each one.

The same calls make HCCL or NCCL groups, once the world's back end is "hccl" or "nccl".
"""

import asyncio
import tempfile
from types import SimpleNamespace

import torch
import torch.distributed as dist
from common import parse_device, torch_for

from kvflow.compat.hccl import calc_moe_hccl_buffer_size, init_comm_group, init_comm_group_by_ranks

WORLD = 4
DEEPSEEK_R1 = SimpleNamespace(hidden_size=7168, n_routed_experts=256, num_experts_per_tok=8)
SETTINGS = {
    "world_size": WORLD,
    "data_config": {"batch_size": 256},
    "parallel_config": {"moe_ep_size": WORLD},
}


def payload_of(rank: int) -> torch.Tensor:
    return torch.randint(256, (4096,), dtype=torch.uint8, generator=torch.Generator().manual_seed(rank))


async def check(group: dist.ProcessGroup, members: list[int], device: str) -> None:
    own = payload_of(dist.get_rank()).to(device)
    gathered = [torch.empty(4096, dtype=torch.uint8) for _ in members]
    work = dist.all_gather(gathered, own.cpu(), group, async_op=True)  # gloo moves host memory only.
    await asyncio.to_thread(work.wait)
    for member, received in zip(members, gathered, strict=True):
        assert torch.equal(received, payload_of(member))


async def run_rank(rank: int, meeting: str, device: str) -> None:
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=WORLD)
    buffer_mib = calc_moe_hccl_buffer_size(SETTINGS, DEEPSEEK_R1)
    groups = {
        "tensor": (init_comm_group(rank, 2, WORLD), [rank & 2, rank | 1]),
        "data": (init_comm_group(rank, 2, WORLD, group_stride=2), [rank & 1, rank | 2]),
        "expert": (init_comm_group(rank, 1, WORLD, 1, "moe_ep_group", buffer_mib), [0, 1, 2, 3]),
        "ends": (init_comm_group_by_ranks([0, 3], rank), [0, 3]),
    }
    own = {name: pair for name, pair in groups.items() if rank in pair[1]}
    await asyncio.gather(*(check(group, members, device) for group, members in own.values()))
    if rank == 0:
        print(*(f"{name} {members}" for name, (_, members) in own.items()), sep=", ")
        print(f"The expert group would take {buffer_mib} MiB of HCCL buffer")
    dist.destroy_process_group()


def start_rank(rank: int, meeting: str, device: str) -> None:
    torch_for(device)
    asyncio.run(run_rank(rank, meeting, device))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        arguments = f"file://{directory}/meeting", parse_device(__doc__)
        torch.multiprocessing.start_processes(start_rank, arguments, WORLD, start_method="fork")
    print("All bytes checked")

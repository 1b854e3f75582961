"""Process groups, by count and stride or by list."""

import importlib
import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ..._util.sizes import whole_number
from ...errors import InvalidArgumentError
from ._buffers import buffer_mib

_WORLD_TYPE, _LAST_TYPE = 0, 7

# Groups with an expansion mode are made once for each world, name and layout.
_typed_groups: weakref.WeakKeyDictionary[Any, dict[object, Any]] = weakref.WeakKeyDictionary()


def get_default_group() -> Any:
    """The world's group, or None before `torch.distributed.init_process_group`."""
    return dist.group.WORLD


def get_group_name(comm_group: Any, global_rank: int) -> str | None:
    """The name that HCCL's fused operators take. On another back end it is torch's name for the group."""
    if not isinstance(comm_group, dist.ProcessGroup):
        return None
    if not _on_hccl(comm_group):
        return comm_group.group_name
    backend: Any = comm_group._get_backend(torch.device("npu"))
    return str(backend.get_hccl_comm_name(global_rank))


def init_comm_group_by_ranks(
    ranks: Iterable[int],
    global_rank: int,
    group_name: str = "unknown",
    hccl_buffer_size: int | None = None,
    group_type: int | None = None,
    platform_version: str = "A3",
    return_name: bool = False,
) -> Any:
    """Make one group. Every rank of the world must call this, with the same `ranks`.

    `group_type` is HCCL's expansion mode. With `return_name` it gives the group and its name, which is None
    for a rank outside it.

    Raises:
        InvalidArgumentError: there is no world yet, `global_rank` is not this process's, or an argument is
            out of range. torch's own errors pass through.
    """
    config = _config(hccl_buffer_size, group_type)
    if get_default_group() is None:
        raise InvalidArgumentError(f"group {group_name!r} needs torch.distributed.init_process_group() first")
    _check_rank(global_rank, dist.get_world_size())
    members = [
        whole_number(rank, f"a rank of {group_name!r}", 0, dist.get_world_size() - 1) for rank in ranks
    ]
    if not members or len(set(members)) < len(members):
        raise InvalidArgumentError(f"group {group_name!r} needs ranks, each of them once, not {members}")
    group = _new_group(members, config, platform_version)
    return (group, get_group_name(group, global_rank)) if return_name else group


def init_comm_group(
    global_rank: int,
    group_num: int,
    world_size: int,
    group_stride: int = 1,
    group_name: str = "default",
    hccl_buffer_size: int | None = None,
    return_name: bool = False,
    group_type: int | None = None,
    platform_version: str = "A3",
) -> Any:
    """Split the world into `group_num` equal groups, and give the caller's. Every rank must call this.

    A group's ranks are neighbours, or with `group_stride=group_num` that far apart. With no `group_type`, a
    group of one is None and a group of all is the world's, unless its name has "moe_ep_group" in it.
    Results and errors are otherwise as for `init_comm_group_by_ranks`, but with no world the group is None.
    """
    config = _config(hccl_buffer_size, group_type)
    layout = _layout(group_num, world_size, group_stride)
    _check_rank(global_rank, world_size)

    def make_all() -> Any:
        groups = {members: _new_group(members, config, platform_version) for members in layout}
        return next(group for members, group in groups.items() if global_rank in members)

    world = get_default_group()
    # Expert parallelism needs a communicator to itself.
    may_share = group_type is None and "moe_ep_group" not in group_name
    if world is None or (may_share and group_num == world_size):
        group = None
    elif group_type == _WORLD_TYPE or (may_share and group_num == 1):
        group = world
    elif group_type is None:
        group = make_all()
    else:
        known, key = _typed_groups.setdefault(world, {}), (group_name, layout, *config.values())
        group = known[key] = known.get(key) or make_all()
    return (group, get_group_name(group, global_rank)) if return_name else group


def _layout(count: int, world_size: int, stride: int) -> tuple[range, ...]:
    world_size, count = whole_number(world_size, "world_size", 1), whole_number(count, "group_num", 1)
    size, rest = divmod(world_size, count)
    if rest:
        raise InvalidArgumentError(f"a world of {world_size} ranks does not split into {count} equal groups")
    if whole_number(stride, "group_stride", 1) == 1 or size == 1:
        return tuple(range(first, first + size) for first in range(0, world_size, size))
    if stride != count:
        raise InvalidArgumentError(
            f"{count} groups with a stride of {stride} do not cover a world of {world_size} ranks once; "
            "group_stride must be 1 or group_num"
        )
    return tuple(range(first, world_size, stride) for first in range(count))


def _check_rank(rank: int, world_size: int) -> None:
    whole_number(rank, "global_rank", 0, world_size - 1)
    if get_default_group() is not None and (rank, world_size) != (dist.get_rank(), dist.get_world_size()):
        raise InvalidArgumentError(
            f"this process is rank {dist.get_rank()} of {dist.get_world_size()}, not {rank} of {world_size}"
        )


def _config(buffer_size: int | None, group_type: int | None) -> dict[str, int]:
    config = {"hccl_buffer_size": buffer_mib(buffer_size)}
    if group_type is not None:
        config["hccl_op_expansion_mode"] = whole_number(group_type, "group_type", 0, _LAST_TYPE)
    return config


def _on_hccl(group: Any) -> bool:
    return "hccl" in dist.get_backend_config(group)


def _new_group(members: Iterable[int], config: dict[str, int], platform_version: str) -> Any:
    options = None
    if _on_hccl(get_default_group()):
        options = importlib.import_module("torch_npu")._C._distributed_c10d.ProcessGroupHCCL.Options()
        options.hccl_config = config  # Whole, since reading it gives a copy.
        if str(platform_version) == "950":
            os.environ["HCCL_BUFFSIZE"] = str(config["hccl_buffer_size"])
    return dist.new_group(list(members), pg_options=options)

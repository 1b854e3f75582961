"""Communication groups. One process plays a rank of a larger world, on a back end that only records."""

import importlib
import os
import sys
from types import SimpleNamespace

import pytest

from kvflow import InvalidArgumentError


class Options:
    """As torch_npu's, whose `hccl_config` is converted to and from C++, and so is read as a copy."""

    hccl_config = property(
        lambda self: dict(self.held), lambda self, given: setattr(self, "held", dict(given))
    )


@pytest.fixture
def hccl(torch, monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "")
    from kvflow.compat import hccl

    return hccl


@pytest.fixture
def world(torch, monkeypatch):
    """Rank 5 of 8 on "hccl". It lists the ranks and the options of each group that is made."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    dist, made = torch.distributed, []
    c10d = SimpleNamespace(ProcessGroupHCCL=SimpleNamespace(Options=Options))
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=c10d)))
    dist.init_process_group("fake", rank=5, world_size=8, store=dist.HashStore())
    new_group = dist.new_group

    def record(ranks, pg_options):
        made.append((ranks, pg_options.hccl_config))
        return new_group(ranks)

    monkeypatch.setattr(dist, "new_group", record)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cpu:gloo,npu:hccl")
    yield SimpleNamespace(made=made, ranks_of=dist.get_process_group_ranks, group=dist.group.WORLD)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("count", "stride", "name", "layout"),
    [
        (2, 1, "tp", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (2, 2, "dp", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        (4, 4, "dp", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        (1, 1, "moe_ep_group", [list(range(8))]),
        (8, 1, "moe_ep_group_2", [[rank] for rank in range(8)]),
    ],
)
def test_every_group_is_made_in_order_and_the_callers_is_given(hccl, world, count, stride, name, layout):
    group = hccl.init_comm_group(5, count, 8, stride, name)
    assert world.made == [(ranks, {"hccl_buffer_size": 200}) for ranks in layout]
    assert [world.ranks_of(group)] == [ranks for ranks in layout if 5 in ranks]


def test_groups_of_one_and_of_all_need_no_communicator(hccl, world):
    assert hccl.init_comm_group(5, 8, 8, return_name=True) == (None, None)
    assert hccl.init_comm_group(5, 1, 8) is world.group is hccl.get_default_group()
    assert hccl.init_comm_group(5, 2, 8, group_type=0) is world.group
    assert world.made == []


def test_a_typed_group_keeps_both_options_and_is_made_once(hccl, world):
    group = hccl.init_comm_group(5, 2, 8, group_name="ep", hccl_buffer_size=512, group_type=3)
    config = {"hccl_buffer_size": 512, "hccl_op_expansion_mode": 3}
    assert world.ranks_of(group) == [4, 5, 6, 7]
    assert hccl.init_comm_group(5, 2, 8, group_name="ep", hccl_buffer_size=512, group_type=3) is group
    assert world.made == [([0, 1, 2, 3], config), ([4, 5, 6, 7], config)]
    assert world.ranks_of(hccl.init_comm_group(5, 4, 8, group_name="ep", group_type=3)) == [4, 5]


def test_the_environment_gives_the_size_and_on_950_takes_it(hccl, world, monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "300")
    hccl.init_comm_group_by_ranks([1, 5], 5, hccl_buffer_size=64)
    hccl.init_comm_group_by_ranks([1, 5], 5, group_type=4)
    assert os.environ["HCCL_BUFFSIZE"] == "300"
    hccl.init_comm_group_by_ranks([1, 5], 5, hccl_buffer_size=400, platform_version="950")
    assert os.environ["HCCL_BUFFSIZE"] == "400"
    assert [list(config.values()) for _, config in world.made] == [[64], [300, 4], [400]]
    monkeypatch.setenv("HCCL_BUFFSIZE", "1GB")
    with pytest.raises(InvalidArgumentError, match="HCCL_BUFFSIZE must be an integer"):
        hccl.init_comm_group(5, 2, 8)


def test_only_a_member_gets_a_groups_name(hccl, world, torch, monkeypatch):
    backends = {"npu": SimpleNamespace(get_hccl_comm_name=lambda rank: f"comm-{rank}")}
    monkeypatch.setattr(torch.distributed.ProcessGroup, "_get_backend", lambda _, device: backends[device])
    monkeypatch.setattr(torch, "device", str)
    assert hccl.get_group_name(world.group, 5) == "comm-5"
    assert hccl.init_comm_group_by_ranks([0, 1], 5, return_name=True)[1] is None


@pytest.mark.parametrize(
    ("call", "arguments", "cause"),
    [
        ("init_comm_group", (5, 3, 8), "does not split into 3"),
        ("init_comm_group", (5, 16, 8), "does not split into 16"),
        ("init_comm_group", (5, 2, 8, 4), "stride of 4"),
        ("init_comm_group", (5, 4, 8, 2), "stride of 2"),
        ("init_comm_group", (5, 0, 8), "group_num"),
        ("init_comm_group", (8, 2, 8), "global_rank"),
        ("init_comm_group", (5, 2, 16), "rank 5 of 8, not 5 of 16"),
        ("init_comm_group", (5, 2, 8, 1, "tp", 200, False, 8), "group_type"),
        ("init_comm_group_by_ranks", ([5, 8], 5), "from 0 to 7, not 8"),
        ("init_comm_group_by_ranks", ([5, 5], 5), "each of them once"),
        ("init_comm_group_by_ranks", ([], 5), "needs ranks"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_before_any_group_is_made(hccl, world, call, arguments, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        getattr(hccl, call)(*arguments)
    assert world.made == []


def test_with_no_world_there_is_no_group(hccl):
    assert hccl.get_default_group() is hccl.init_comm_group(0, 1, 1) is None
    with pytest.raises(InvalidArgumentError, match="init_process_group"):
        hccl.init_comm_group_by_ranks([0], 0)


@pytest.mark.parametrize(
    ("world_size", "batch", "drafts", "expert_ranks", "experts", "hidden", "expected"),
    [
        (16, 16, 0, 16, 256, 7168, [200, 200]),
        (16, 512, 0, 16, 256, 7168, [250, 258]),
        (16, 1024, 1, 16, 256, 7168, [967, 999]),
        (64, 4096, 1, 64, 256, 7168, [967, 999]),
        (32, 2048, 0, 16, 128, 4096, [291, 307]),
        (16, 512, 0, 1, 256, 7168, [3730, 3858]),
        (64, 16, 0, 1, 256, 7168, [476, 492]),  # as for a batch of 64
    ],
)
def test_the_moe_buffer_size(hccl, world_size, batch, drafts, expert_ranks, experts, hidden, expected):
    as_dict = {
        "world_size": world_size,
        "data_config": {"batch_size": batch},
        "model_config": {"next_n": drafts},
        "parallel_config": {"moe_ep_size": expert_ranks},
    }
    as_object = SimpleNamespace(
        parallel_config=SimpleNamespace(world_size=world_size, moe_ep_size=expert_ranks),
        scheduler_config=SimpleNamespace(batch_size=batch),
        model_config=SimpleNamespace(next_n=drafts),
    )
    for settings, field in [(as_dict, "n_routed_experts"), (as_object, "num_experts")]:
        model = SimpleNamespace(hidden_size=hidden, num_experts_per_tok=8, **{field: experts})
        assert hccl.get_global_routed_expert_num(model) == experts
        assert [hccl.calc_moe_hccl_buffer_size(settings, model, mesh) for mesh in (False, True)] == expected


def test_a_model_with_no_experts_has_no_moe_buffer(hccl):
    with pytest.raises(AttributeError, match="n_routed_experts"):
        hccl.calc_moe_hccl_buffer_size({}, SimpleNamespace(hidden_size=64))

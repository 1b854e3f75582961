"""A put goes to the member that it prefers, by any name that engines have for one."""

import pytest
from support import eventually

from kvflow.compat import memcache_hybrid
from kvflow.compat.mooncake.store import ReplicateConfig

from .stores import memcache, mooncake

KEYS = [str(number) for number in range(32)]
VALUES = [key.encode() for key in KEYS]


def held_by(stores):
    return [store._client._member().store.stats()["keys"] for store in stores]


@pytest.mark.parametrize(
    ("preferred", "expected"),
    [
        (lambda stores: {"preferred_segment": stores[1].get_hostname()}, [0, 32, 0]),
        (lambda _: {"preferred_segment": "127.0.0.1:7001"}, [0, 32, 0]),
        (lambda _: {"preferred_segment": "127.0.0.1"}, [0, 0, 32]),
        (lambda _: {"preferred_segments": ["gone:1", "127.0.0.1:7001", "127.0.0.1"]}, [0, 32, 0]),
        (lambda _: {"preferred_segments": ["127.0.0.1:7001", "127.0.0.1"], "replica_num": 2}, [0, 32, 32]),
    ],
    ids=["get_hostname", "local_hostname", "its own of several", "in order", "replicas"],
)
def test_mooncakes_preferred_segment(members, preferred, expected):
    stores = [members(mooncake, name=name) for name in ("127.0.0.1", "127.0.0.1:7001:npu_1", "127.0.0.1")]
    assert stores[2].put_batch(KEYS, VALUES, ReplicateConfig(**preferred(stores))) == 0
    assert held_by(stores) == expected and stores[0].get_batch(KEYS) == VALUES


def test_a_value_that_does_not_fit_its_preferred_member_goes_to_another(members):
    stores = members(mooncake, 4096), members(mooncake)
    config = ReplicateConfig(preferred_segment=stores[0].get_hostname())
    assert stores[1].put("large", bytes(8192), config) == 0 and held_by(stores) == [0, 1]


async def test_memcaches_preferred_service_is_learnt_when_it_joins(members):
    writer, chosen = members(memcache), members(memcache)
    await eventually(lambda: len(writer._client._member().catalogue._aliases) == 2)
    config = memcache_hybrid.ReplicateConfig(1, [number := chosen.get_local_service_id()])
    assert writer.put_batch(KEYS, VALUES, config) == 0
    assert [info.loc_list() for info in writer.batch_get_key_info(KEYS)] == [[number]] * 32

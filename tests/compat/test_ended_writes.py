"""Once a layer has said that a write failed, its source may be reused, and the write never lands."""

import numpy as np
import pytest
from support import any_transport, eventually

from kvflow.compat import llm_datadist as ld

from .datadist_rig import SUCCESS, Cluster, Far, contents
from .hosts import NBYTES, pattern, two

pytestmark = any_transport

SHORT = 0.05


def write(engine, *piece):
    return engine.transfer_sync_write(*piece)


def submit_and_wait(engine, *piece):
    return engine.get_batch_transfer_status([engine.transfer_submit_write(*piece)])


async def submit_and_poll(engine, *piece):
    batch, codes = engine.transfer_submit_write(*piece), []
    await eventually(lambda: codes.append(engine.transfer_check_status(batch)) or codes[-1])
    return codes[-1]


@pytest.mark.parametrize(
    ("library", "call", "code"),
    [
        ("memfabric", write, -2004),
        ("rdma", write, -1),
        ("tcp", write, -1),
        ("rdma", submit_and_wait, -1),
        ("rdma", submit_and_poll, -2),
    ],
)
async def test_a_write_to_a_frozen_engine_never_lands(lab, library, call, code):
    near, far = await two(lab, library)
    engine, operations = near.engine, near.engine._opened._lowlevel._context.operations
    spare = far.name, near.base + NBYTES - 8, far.base + NBYTES - 8, 8
    assert write(engine, *spare) == 0
    # Shortened only now, so that a slow machine has time to link.
    usual, operations._default_timeout = operations._default_timeout, SHORT
    await far.child.freeze()
    result = call(engine, far.name, near.base, far.base, 4096)
    assert (await result if call is submit_and_poll else result) == code
    near.fill(3)
    operations._default_timeout = usual
    far.child.thaw()
    await eventually(lambda: write(engine, *spare) == 0)
    assert np.array_equal((await far.bytes())[:-8], pattern(2)[:-8])


async def test_a_push_to_a_frozen_cluster_never_lands(lab):
    key, far = ld.BlocksCacheKey(2), await Far.start(lab, 2, "host")
    near = lab._own(Cluster(1, "host"))
    await far.register(2, key)
    cache, remotes = near.register(1), near.datadist._cluster.remotes
    assert near.datadist.link_clusters([far.info], 20_000)[0] is SUCCESS
    near.manager.push_blocks(key, cache, [0], [0])
    usual, remotes.timeout = remotes.timeout, SHORT
    await far.child.freeze()
    with pytest.raises(ld.LLMException) as caught:
        near.manager.push_blocks(key, cache, [1, 2], [1, 2])
    assert caught.value.status_code is ld.LLMStatusCode.LLM_TIMEOUT
    near._memories[1].array[:] = contents(3)
    remotes.timeout = usual
    far.child.thaw()
    near.manager.push_blocks(key, cache, [0], [0])
    assert np.array_equal((await far.holds(2))[:, 1:], contents(2)[:, 1:])

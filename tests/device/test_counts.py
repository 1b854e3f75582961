"""What the paged workload costs in device tasks, HIXL calls and bytes through the host."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import FAR, Side, moved, standin

pytestmark = pytest.mark.standin
DOC = Path(__file__).parents[2] / "docs" / "ascend.md"
MIB = 1 << 20


def counts(side):
    return np.array([standin.gauge(name) for name in ("device_tasks", "reads", "host_nbytes")])


@pytest.mark.parametrize(
    ("transport", "memory", "row"),
    [("local", "npu_expandable", "IPC"), ("tcp", "npu", "Staged"), ("hixl", "npu", "`hixl`")],
)
async def test_the_docs_give_the_counts(lab, row):
    near, far = await lab.near(), await lab.far()
    registered = far.run(Side.add_paged_cache)
    near.add_paged_cache()
    await registered
    await near.connect(far.address)
    rng = np.random.default_rng(0)
    src, dst = rng.permutation(40)[:32], rng.permutation(40)[:32]
    await near.engine.pull_blocks(near.remote, near.cache, src[:1], dst[:1])  # Opens the path.
    before = counts(near), await far.run(counts)
    await near.engine.pull_blocks(near.remote, near.cache, src, dst)
    receiver, source = counts(near) - before[0], await far.run(counts) - before[1]
    assert near.received("latent") == near.received("rope") == moved(FAR, src, dst)
    found = (
        f"| {source[0]:,} | {receiver[0]:,} | {receiver[1]:,} | {(source[2] + receiver[2]) / MIB:,.0f} MiB |"
    )
    [documented] = re.findall(
        rf"(?m)^\| {row}[^|]*(.*MiB \|)$", DOC.read_text().partition("### What a pull costs")[2]
    ) or [""]
    assert found == documented

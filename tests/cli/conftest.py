import pytest

FLAW = """
from kvflow.cli.harness.pool import BlockPool

def fill(pool, blocks, seed, fill=BlockPool.fill):
    fill(pool, blocks, seed)
    if len(pool.tensors) > 1:  # spares the probe of `kvflow bench`
        pool.tensors[-1][blocks[-1], -1] ^= 1

BlockPool.fill = fill
"""


@pytest.fixture
def one_wrong_bit(tmp_path):
    """An environment in which a command and its children flip one bit whenever they fill blocks."""
    (tmp_path / "sitecustomize.py").write_text(FLAW)
    return {"PYTHONPATH": str(tmp_path)}

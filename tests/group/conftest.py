"""Groups have one transport, and ranks that the lab closes."""

import pytest

from .ranks import Ranks


@pytest.fixture
def transport():
    return None


@pytest.fixture
async def ranks(lab):
    made = Ranks(lab)
    yield made
    await made.close()

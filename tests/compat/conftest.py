import pytest
from support import LOOPS

from .stores import registry


def pytest_asyncio_loop_factories(config, item):
    """The layers block, and run loops of their own, so one kind is enough for the test's."""
    return {"uvloop": LOOPS["uvloop"]}


@pytest.fixture(scope="module")
def master():
    with registry() as address:
        yield address

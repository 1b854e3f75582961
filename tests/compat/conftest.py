from contextlib import ExitStack, closing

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


@pytest.fixture
def members(master):
    """Makes members of a store in this process."""
    with ExitStack() as stack:

        def member(library, capacity=1 << 20, **options):
            return stack.enter_context(closing(library(master, capacity, **options)))

        yield member

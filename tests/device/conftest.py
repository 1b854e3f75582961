import contextlib

import pytest
from support.streams import Stream


@pytest.fixture
def stream(lab):
    with contextlib.closing(Stream()) as made:
        yield made

import contextlib

import pytest
from support import acl
from support.memory import vendors_of
from support.streams import Stream


@pytest.fixture
def stream(lab, memory):
    with contextlib.closing(Stream(*vendors_of(memory) or [acl])) as made:
        yield made

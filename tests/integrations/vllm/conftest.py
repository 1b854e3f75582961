import contextlib

import pytest
from support import WAIT_TIMEOUT

from kvflow.registry import background

from .rig import Rig

# They run real vLLM, and only when they are named: see `make test-vllm` and `make test-vllm-slow`.
collect_ignore = ["live", "slow"]


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.delenv("KVFLOW_SECRET", raising=False)
    monkeypatch.delenv("KVFLOW_INSECURE", raising=False)
    # However slow this machine is, a server has joined its registry when it has started.
    monkeypatch.setattr(background, "START_TIMEOUT", WAIT_TIMEOUT)
    with contextlib.ExitStack() as stack:
        yield Rig(stack)

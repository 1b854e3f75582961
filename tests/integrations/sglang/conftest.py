import contextlib

import pytest

from .rig import Rig

# They run real SGLang, and only when they are named: see `make test-sglang` and `make test-sglang-slow`.
collect_ignore = ["live", "slow"]


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.delenv("KVFLOW_SECRET", raising=False)
    monkeypatch.delenv("KVFLOW_INSECURE", raising=False)
    with contextlib.ExitStack() as stack:
        yield Rig(stack)

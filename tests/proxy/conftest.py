import asyncio
import contextlib
import gc
import logging

import pytest
from support import LOOPS

pytest.register_assert_rewrite("proxy.fakes", "proxy.rig")

from .rig import Rig  # noqa: E402

ENVIRONMENT = ("KVFLOW_SECRET", "KVFLOW_API_KEY", "KVFLOW_ADMIN_TOKEN", "OPENAI_API_KEY")


def pytest_asyncio_loop_factories(config, item):
    """The command runs on uvloop. An application that embeds the proxy may not."""
    return LOOPS if item.path.name == "test_faults.py" else {"uvloop": LOOPS["uvloop"]}


@pytest.fixture
def flow():
    return "pull"


@pytest.fixture
async def rig(flow, monkeypatch, caplog):
    """Fails the test if a worker was asked wrongly, an error was logged, or a task was left behind."""
    for name in ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)
    async with contextlib.AsyncExitStack() as stack:
        made = Rig(flow, stack)
        await made.open()
        yield made
    gc.collect(0)
    assert made.complaints == []
    records = caplog.get_records("call") + caplog.records
    errors = [logging.Formatter().format(record) for record in records if record.levelno >= logging.ERROR]
    assert not errors, errors[0]
    assert [task for task in asyncio.all_tasks() if task.get_name().startswith("kvflow")] == []

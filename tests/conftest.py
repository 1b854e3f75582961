"""Fixtures shared by the suite; docs/testing.md describes them."""

import gc
import importlib.util

import pytest

pytest.register_assert_rewrite("support")

from support import LOOPS, SMALL, Lab, require, warm_up  # noqa: E402

FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--rdma", action="store_true", help="run the cases that need an RDMA device, and no others"
    )


def pytest_collection_modifyitems(config, items):
    def needs_rdma(item):
        return hasattr(item, "callspec") and item.callspec.params.get("transport") == "rdma"

    items[:] = [item for item in items if needs_rdma(item) == config.getoption("rdma")]


def pytest_asyncio_loop_factories(config, item):
    """Run each async test that uses the harness on both event loops."""
    return LOOPS if "lab" in item.fixturenames else {"asyncio": LOOPS["asyncio"]}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[FAILED] = True
    return report


@pytest.fixture(params=["tcp", "local", "rdma"])
def transport(request):
    return request.param


@pytest.fixture
def memory():
    return "ordinary"


@pytest.fixture
def block_nbytes():
    return SMALL


@pytest.fixture
def new_lab(request, monkeypatch, transport, memory, block_nbytes):
    """A lab that has not been entered, for a test that runs its own event loop."""
    monkeypatch.delenv("KVFLOW_SECRET", raising=False)
    monkeypatch.delenv("KVFLOW_INSECURE", raising=False)
    warm_up()
    # A failed test's traceback keeps its objects alive, which would be reported as a second failure.
    return Lab(transport, memory, block_nbytes, audit=lambda: FAILED not in request.node.stash)


@pytest.fixture
async def lab(new_lab):
    async with new_lab:
        yield new_lab


@pytest.fixture
async def pair(lab):
    return await lab.pair()


@pytest.fixture(scope="session")
def torch():
    require(importlib.util.find_spec("torch"), "torch is not installed")
    module = importlib.import_module("torch")
    gc.freeze()  # or each leak check would walk all of torch's objects
    return module

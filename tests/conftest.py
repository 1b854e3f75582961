"""Fixtures shared by the suite; docs/testing.md describes them."""

import contextlib
import gc
import importlib.util
import os
import re
import signal

import pytest

pytest.register_assert_rewrite("support", "group.ranks")

from support import LOOPS, SMALL, Lab, real, require, warm_up  # noqa: E402
from support.fleet import Fleet  # noqa: E402
from support.marks import TLS  # noqa: E402
from support.memory import VENDORS, vendors_of  # noqa: E402
from support.sampling import Sample  # noqa: E402

FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--rdma", action="store_true", help="run the cases that need an RDMA device, and no others"
    )
    parser.addoption("--device", help="run the device cases on this real npu:N or cuda:N, and no others")
    parser.addoption("--sample", metavar="TEXT", help="run one case of each test; other text chooses others")
    parser.addoption("--spare", metavar="ID", action="append", default=[], help="what --sample keeps whole")


def pytest_configure(config):
    if salt := config.getoption("sample"):
        config.pluginmanager.register(Sample(salt, config.getoption("spare")))
    config.addinivalue_line("markers", "standin: needs a stand-in's controls; --device leaves it out")
    config.addinivalue_line("markers", "encrypted: the lab's engines encrypt, although they are on loopback")
    # A background job starts with SIGINT ignored, and so would each program that a test interrupts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # The tests are what would show that it is safe. One of them checks what happens without it.
    os.environ["KVFLOW_CUDA_IPC"] = "legacy,vmm"
    os.environ.pop(real.REAL_DEVICE, None)
    if device := config.getoption("device"):
        if not re.fullmatch(r"(npu|cuda):\d+", device):
            raise pytest.UsageError(f"--device takes npu:N or cuda:N, not {device!r}")
        os.environ[real.REAL_DEVICE] = device
        try:
            VENDORS[real.kind()].library()
        except OSError as error:
            raise pytest.UsageError(f"--device needs the vendor's library: {error}") from None


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def vendors(item):
    """Those whose libraries it needs. A test of a stand-in that names no memory is of ACL's."""
    named = vendors_of(parameters(item).get("memory", ""))
    return named or [VENDORS["npu"]] * bool(item.get_closest_marker("standin"))


def runs_on_the_real_device(item):
    invented = re.search("npu_|_other", parameters(item).get("memory", ""))
    return vendors(item) == [VENDORS[real.kind()]] and not invented and not item.get_closest_marker("standin")


def pytest_itemcollected(item):
    if "torch" in item.fixturenames:
        item.add_marker("torch")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if (parameters(item).get("transport") == "rdma") != config.getoption("rdma"):
            return False
        # Nothing in the device code or in a link's encryption depends on the kind of loop, so one is enough.
        on_asyncio = any(value is LOOPS["asyncio"] for value in parameters(item).values())
        if not vendors(item):
            return not real.is_real() and not (on_asyncio and item.get_closest_marker("encrypted"))
        return not ("lab" in item.fixturenames and on_asyncio) and (
            not real.is_real() or runs_on_the_real_device(item)
        )

    items[:] = filter(wanted, items)


def pytest_asyncio_loop_factories(config, item):
    """Run each async test that uses the harness on both event loops."""
    return LOOPS if "lab" in item.fixturenames else {"asyncio": LOOPS["asyncio"]}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        item.stash[FAILED] = True
    return report


@pytest.fixture(params=["tcp", "local", "rdma", TLS])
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
    for name in ("KVFLOW_SECRET", "KVFLOW_SECRET_FILE", "KVFLOW_INSECURE", "KVFLOW_ENCRYPT"):
        monkeypatch.delenv(name, raising=False)
    warm_up()
    for vendor in vendors(request.node):
        vendor.library()
    encrypted = bool(request.node.get_closest_marker("encrypted"))
    # A failed test's traceback keeps its objects alive, which would be reported as a second failure.
    return Lab(
        transport, memory, block_nbytes, encrypted=encrypted, audit=lambda: FAILED not in request.node.stash
    )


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


@pytest.fixture
async def fleet(lab):
    async with contextlib.AsyncExitStack() as stack:
        made = Fleet(lab, stack)
        await stack.enter_async_context(made.registry)
        yield made

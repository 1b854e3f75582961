"""A pytest plug-in that keeps one case of each test. Only the names and `--sample` decide which."""

import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="TEXT", default="", help="other text chooses other cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    cases = {}
    for item in items:
        cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    salt = config.getoption("sample")
    items[:] = [some[zlib.crc32((salt + test).encode()) % len(some)] for test, some in cases.items()]

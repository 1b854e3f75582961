"""`--sample`: keeps one case of each test. Only the names and the option's text decide which."""

import zlib

import pytest


class Sample:
    def __init__(self, salt, spared):
        self.salt, self.spared = salt, tuple(spared)

    @pytest.hookimpl(trylast=True)  # after -k and -m
    def pytest_collection_modifyitems(self, items):
        cases = {}
        for item in items:
            test = item.nodeid if item.nodeid.startswith(self.spared) else item.nodeid.partition("[")[0]
            cases.setdefault(test, []).append(item)
        items[:] = [some[zlib.crc32((self.salt + test).encode()) % len(some)] for test, some in cases.items()]

"""Fixtures for the registry's tests. They stand on `lab`, for its two loops and its check for leaks."""

import pytest
from registry.members import LEASE
from registry.servers import server_of

from kvflow.control.trust import Trust
from kvflow.registry import membership_of


def pytest_itemcollected(item):
    """etcd is a package that `make test` cannot install, and outages take leases to pass."""
    if "etcd" in item.nodeid or "test_outages" in item.nodeid:
        item.add_marker(pytest.mark.heavy)


@pytest.fixture
def transport():
    return None


@pytest.fixture
async def server(lab, kind, tmp_path):
    async with server_of(kind, tmp_path) as running:
        yield running


@pytest.fixture
async def join(lab):
    """Make members, and close them afterwards."""
    members = []

    def join(url, *, lease=LEASE):
        members.append(membership_of(url, Trust(), lease))
        return members[-1]

    yield join
    for member in members:
        await member.close()

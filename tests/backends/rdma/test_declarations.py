"""Our declarations of libibverbs agree with its own header, as the compiler sees the two."""

from pathlib import Path

import pytest
from support import declarations, require

OURS = Path(__file__).parents[3] / "kvflow" / "_native" / "backends" / "rdma" / "verbs.h"


def complaints(header):
    room = "static_assert(sizeof(ours::PortAttr) >= sizeof(ibv_port_attr));"
    return declarations.complaints(header, "infiniband/verbs.h", extra=room)


@pytest.mark.heavy
def test_every_constant_field_and_function_matches():
    require(Path("/usr/include/infiniband/verbs.h").exists(), "libibverbs-dev is not installed")
    header = OURS.read_text()
    assert complaints(header) == ""
    for right, wrong in [
        ("kRead = 4", "kRead = 5"),
        ("length, lkey", "lkey, length"),
        ("void(Cq*, unsigned)", "void(Cq*, size_t)"),
    ]:
        assert "static assertion failed" in complaints(header.replace(right, wrong))

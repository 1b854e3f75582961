"""Our declarations of libascendcl agree with the vendor's headers, as the compiler sees the two."""

from pathlib import Path

import pytest
from support import declarations, wheels

OURS = Path(__file__).parents[2] / "kvflow" / "_native" / "device" / "acl" / "acl.h"
VERSION = "2.13.0"


@pytest.fixture
def include():
    """The headers in torch-npu's wheel. Their licence lets us read them, but not keep a copy here."""
    return wheels.unpacked("torch-npu", VERSION, lambda name: "/include/acl/" in name) / "torch_npu/include"


@pytest.mark.heavy
@pytest.mark.timeout(600)  # may download the wheel
def test_every_constant_field_and_function_matches(include):
    def complaints(header):
        return declarations.complaints(header, "acl/acl_rt.h", flags=[f"-I{include}"], deep=True)

    header = OURS.read_text()
    assert complaints(header) == ""
    for right, wrong in [
        ("kTrackStream = 2", "kTrackStream = 1"),
        ("dstLoc, srcLoc", "srcLoc, dstLoc"),
        ("unused[16]", "unused[8]"),
        ("int(void**, const char*, uint64_t)", "int(void**, const char*, uint32_t)"),
        ("int(void*, void**, size_t*)", "int(void*, void**, uint32_t*)"),
    ]:
        assert "static assertion failed" in complaints(header.replace(right, wrong)), wrong

"""Our declarations of libibverbs agree with its own header, as the compiler sees the two."""

import re
import subprocess
from pathlib import Path

import pytest
from support import require

OURS = Path(__file__).parents[2] / "kvflow" / "_native" / "rdma" / "verbs.h"
PRELUDE = """
#include <infiniband/verbs.h>
#include <type_traits>

// Our structs have other names, so arguments are compared by their size and by being pointers.
template <class T> constexpr int shape() {
  if constexpr (std::is_void_v<T>) return 0; else return 2 * sizeof(T) + std::is_pointer_v<T>;
}
template <class R, class... A> constexpr auto shapes(R (*)(A...)) {
  return std::integer_sequence<int, shape<R>(), shape<A>()...>{};
}
#define SAME_CALL(a, b) static_assert(std::is_same_v<decltype(shapes(a)), decltype(shapes(b))>);
#define SAME_FUNCTION(name, signature) SAME_CALL(kvflow::verbs::Library{}.name, (::name))
KVFLOW_VERBS(SAME_FUNCTION)
"""


def checks(header):
    constants = re.findall(r"constexpr int (\w+) = .*; *// (IBV_\w+)", header)
    assert len(constants) == header.count("constexpr")
    for ours, theirs in constants:
        yield f"static_assert(kvflow::verbs::{ours} == {theirs});"
    structs = re.findall(r"struct (\w+) \{ *// (start of )?(\w+)\n(.*?)\n\};", header, re.S)
    assert len(structs) == len(re.findall(r"struct \w+ \{", header)) - 1  # all but the table of functions
    for name, partial, theirs, body in structs:
        ours = f"kvflow::verbs::{name}"
        if not partial:
            yield f"static_assert(sizeof({ours}) == sizeof({theirs}));"
        for line in body.splitlines():
            declaration, _, renamed = map(str.strip, line.partition("//"))
            called = re.findall(r"\(\*(\w+)\)", declaration)
            for field in called or re.findall(r"(\w+)(?:\[\d+\])?[,;]", declaration):
                if not field.startswith("unused"):
                    path = renamed or field
                    yield f"static_assert(offsetof({ours}, {field}) == offsetof({theirs}, {path}));"
                    yield f"static_assert(sizeof({ours}::{field}) == sizeof((({theirs}*)0)->{path}));"
                    if called:
                        yield f"SAME_CALL({ours}{{}}.{field}, (({theirs}*)0)->{path})"
    yield "static_assert(sizeof(kvflow::verbs::PortFacts) >= sizeof(ibv_port_attr));"


def complaints(header):
    source = "\n".join(["#include <utility>", header.replace("#pragma once", ""), PRELUDE, *checks(header)])
    return subprocess.run(
        ["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"], input=source, capture_output=True, text=True
    ).stderr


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

"""Our declarations of HIXL agree with vllm-ascend's, which are built against the real library."""

import ast
import ctypes
import re
import subprocess
from enum import IntEnum
from pathlib import Path

import pytest
from support import wheels

HEADER = (Path(__file__).parents[2] / "kvflow" / "_native" / "backends" / "hixl" / "hixl.h").read_text()
ENUMS, STRUCTS = ["MemType", "TransferOp", "TransferStatus"], ["MemDesc", "TransferOpDesc", "TransferArgs"]
pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]  # may download the wheel


@pytest.fixture(scope="module")
def binding():
    """The constants and classes at the top of its ctypes binding."""
    tree = ast.parse((wheels.vllm_ascend() / "distributed" / "eplb" / "hixl_compat.py").read_text())
    end = next(at for at, node in enumerate(tree.body) if isinstance(node, ast.FunctionDef))
    tree.body = [node for node in tree.body[:end] if isinstance(node, ast.Assign | ast.ClassDef)]
    exec(compile(tree, "hixl_compat.py", "exec"), names := {"ctypes": ctypes, "IntEnum": IntEnum})
    return names


def test_every_symbol_is_one_that_it_imports_or_looks_up(binding):
    ours = set(re.findall(r'"(_Z\w+)"', re.sub(r'"\s*\\\n\s*"', "", HEADER)))
    assert len(ours) == HEADER.count("  X(")
    imported = set(re.findall(r"_Z\w+", (wheels.vllm_ascend() / "libengram_hixl.so").read_text("latin-1")))
    looked_up = {value for value in binding.values() if isinstance(value, str)}
    assert ours - imported - looked_up == set()


def test_every_constant_and_struct_matches(binding):
    def complaints(header):
        command = ["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"]
        source = header.replace("#pragma once", "") + "using namespace kvflow::hixl;"
        source += "".join(f"static_assert({check});" for check in checks)
        return subprocess.run(command, input=source, capture_output=True, text=True).stderr

    theirs = binding | {each.name: each for name in ENUMS for each in binding[name]}
    constants = re.findall(r"constexpr \w+ (\w+) = .*; *// (\w+)", HEADER)
    assert len(constants) == HEADER.count("constexpr")
    checks = [f"{ours} == {int(theirs[name])}" for ours, name in constants]
    for name in STRUCTS:
        checks.append(f"sizeof({name}) == {ctypes.sizeof(binding[name])}")
        used = (field for field, _ in binding[name]._fields_ if field not in ("reserved", "user_data"))
        checks += [f"offsetof({name}, {field}) == {getattr(binding[name], field).offset}" for field in used]
    assert complaints(HEADER) == ""
    for right, wrong in [("kRead = 0", "kRead = 1"), ("local_addr, remote_addr", "remote_addr, local_addr")]:
        assert "static assertion failed" in complaints(HEADER.replace(right, wrong))

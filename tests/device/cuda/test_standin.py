"""The stand-in for libcuda notices the faults that the other tests rely on it to notice."""

import contextlib
import re
import struct
from ctypes import addressof, byref, c_uint32, c_void_p

import numpy as np
import pytest
from support import any_transport, cuda, on_gpu, standin
from support.cuda import Allocation, attempt, call, create
from support.streams import Stream

pytestmark = [pytest.mark.standin, on_gpu, any_transport]
PTX = re.search(rb'(?s)R"ptx\((.*)\)ptx"', (standin.KERNEL.parent / "kernel.ptx.inc").read_bytes())[1]


def broken():
    return [violation.rpartition(" (")[0] for violation in standin.take_violations()]


def launch(stream, table, dst, src, blocks=1):
    np.asarray(table)[:] = np.frombuffer(struct.pack("4Q2I", dst, src, 0, 0, 64, 1), np.uint8)
    function = create("cuModuleGetFunction", create("cuModuleLoadData", PTX), b"kvflow_copy_tiles")
    values = c_void_p(table.address), c_uint32(1)
    arguments = (c_void_p * 2)(*map(addressof, values))
    call("cuLaunchKernel", function, blocks, 1, 1, 1024, 1, 1, 0, stream.handle, arguments, None)


@pytest.mark.parametrize("bad", ["past the end", "pageable", "closed mapping", "table changed", None])
async def test_a_kernels_bad_access_is_a_fault_that_lasts(stream, bad):
    table, memory, ordinary = Allocation(40, 0, "pinned"), Allocation(128, 0), np.zeros(64, np.uint8)
    elsewhere = Allocation(64, 1, "vmm")
    sources = {
        "past the end": memory.address + 65,
        "pageable": ordinary.ctypes.data,
        "closed mapping": elsewhere.address,
    }
    stream.hold()
    with cuda.on(0):
        launch(stream, table, memory.address, sources.get(bad, memory.address + 64))
        np.asarray(table)[32] -= 16 * (bad == "table changed")
        stream.release()
        codes = attempt("cuStreamSynchronize", stream.handle), attempt("cuStreamSynchronize", 0)
    assert codes == ((700, 700) if bad else (0, 0))
    assert broken() == ["a kernel with a bad address"] * (bad in sources)
    standin.reset()
    stream.synchronize()


async def test_each_broken_rule_is_recorded(stream):
    table, memory = Allocation(40, 0, "pinned"), Allocation(128, 0)

    def wait_for_an_event_that_spins():
        call("cuEventRecord", event := create("cuEventCreate", 0), stream.handle)
        call("cuEventSynchronize", event), call("cuEventDestroy_v2", event)

    cases = {
        "whole device synchronised": lambda: call("cuCtxSynchronize"),
        "a wait that spins": wait_for_an_event_that_spins,
        "a kernel on many SMs": lambda: launch(stream, table, memory.address, memory.address + 64, blocks=32),
        "PTX that is too new": lambda: attempt("cuModuleLoadData", byref(c_void_p()), b".version 9.0"),
        "export from inside an allocation": lambda: attempt(
            "cuIpcGetMemHandle", bytes(64), memory.address + 8
        ),
        "a copy stream that waits for the default stream": lambda: call(
            "cuStreamDestroy_v2", create("cuStreamCreateWithPriority", 0, 0)
        ),
    }
    for rule, break_it in cases.items():
        with cuda.on(0):
            break_it()
        assert broken() == [rule]
    stream.synchronize()
    assert (attempt("cuStreamSynchronize", 0), broken()) == (201, ["no context on this thread"])


@pytest.mark.parametrize("held", [True, False])
async def test_a_queue_is_full_only_if_its_events_cannot_run(stream, held):
    with cuda.on(0):
        event = create("cuEventCreate", 0)
        standin.hold(stream.handle)
        for _ in range(1024):
            call("cuEventRecord", event, stream.handle)
        standin.hold(stream.handle, held)
        call("cuEventRecord", event, stream.handle)
        standin.hold(stream.handle, False)
        call("cuEventDestroy_v2", event)
    assert broken() == ["more than 1024 tasks on a stream"] * held


async def test_an_unsafe_call_spoils_a_capture(lab):
    with contextlib.closing(Stream(cuda)) as stream, cuda.on(0):
        call("cuStreamBeginCapture_v2", stream.handle, 0)
        call("cuThreadExchangeStreamCaptureMode", byref(c_uint32(0)))
        assert attempt("cuMemAlloc_v2", byref(c_void_p()), 64) == 900
        assert attempt("cuStreamEndCapture", stream.handle, byref(c_void_p())) == 901
    assert broken() == ["unsafe call while a graph is being captured"]


async def test_a_call_is_found_as_it_was_in_the_version_asked_for(lab):
    def found(name, version):
        code = attempt("cuGetProcAddress_v2", name, byref(address := c_void_p()), version, 0, None)
        return code, address.value

    old, new = (c_void_p.from_buffer(cuda.library()[f"cuMemcpyBatchAsync{end}"]).value for end in ("", "_v2"))
    assert [found(b"cuMemcpyBatchAsync", version) for version in (12080, 13000, 13010)] == [
        (0, old),
        (0, new),
        (1, None),
    ]
    assert found(b"cuNothing", 12000) == (0, None)

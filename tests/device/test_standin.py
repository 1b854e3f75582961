"""The stand-in notices the faults that the other tests rely on it to notice."""

import ctypes
import os
from ctypes import byref, c_int, c_int32, c_size_t, c_uint32
from pathlib import Path

import numpy as np
import pytest
from support import FAR, NEAR, Pool, acl, any_transport, moved, require, standin
from support.acl import ON_DEVICE, TO_DEVICE, Allocation, attempt, call, create
from support.confine import libc

pytestmark = [pytest.mark.standin, any_transport]
NBYTES = 4096


def broken():
    return [violation.rpartition(" (")[0] for violation in standin.take_violations()]


def copy(dst, src, kind, stream):
    return attempt("aclrtMemcpyAsync", dst, NBYTES, src, NBYTES, kind, stream)


def batch(dst, src):
    dsts, srcs, sizes, starts = (byref(c_size_t(value)) for value in (dst, src, NBYTES, 0))
    route = (c_uint32 * 8)(0, 1, 0, 1)
    return attempt("aclrtMemcpyBatch", dsts, sizes, srcs, sizes, 1, route, starts, 1, byref(c_size_t()))


def on_other_device(*arguments):
    with acl.on(1):
        return attempt(*arguments)


def with_no_context(*arguments):
    standin.reset()
    return attempt(*arguments)


async def test_each_broken_rule_is_recorded_and_gives_its_error(stream):
    memory = [Allocation(NBYTES, 0), Allocation(NBYTES, 1), Allocation(NBYTES, 0, "pinned")]
    (here, there, pinned), ordinary = (each.address for each in memory), np.zeros(NBYTES, np.uint8)
    on = stream.npu_stream
    wide = 5_000_001
    cases = [
        ("torn down under torch", 0, attempt, "aclFinalize"),
        ("whole device synchronised", 0, attempt, "aclrtSynchronizeDevice"),
        ("stop-on-failure spreads to torch's streams", 0, attempt, "aclrtSetStreamFailureMode", on, 1),
        ("no context on this thread", 107002, with_no_context, "aclrtSynchronizeStream", on),
        ("stream or event of another context", 107003, on_other_device, "aclrtSynchronizeStream", on),
        ("a timeout is -1 or positive", 107000, attempt, "aclrtSynchronizeStreamWithTimeout", on, 0),
        ("device task with unpinned memory", 0, copy, here, ordinary.ctypes.data, TO_DEVICE, on),
        ("async copy from host to host", 207000, copy, pinned, pinned, 0, on),
        ("copy of the wrong kind", 107000, copy, pinned, here, TO_DEVICE, on),
        ("copy beyond an allocation", 107000, copy, here + 1, pinned, TO_DEVICE, on),
        ("memory of another context", 107003, copy, there, pinned, TO_DEVICE, on),
        ("device to device in a batch", 107000, batch, here, here),
        (
            "2D copy too large",
            107000,
            attempt,
            "aclrtMemcpy2dAsync",
            here,
            wide,
            pinned,
            wide,
            wide,
            1,
            1,
            on,
        ),
        ("peer access flags must be 0", 107000, attempt, "aclrtDeviceEnablePeerAccess", 1, 1),
    ]
    for rule, code, function, *arguments in cases:
        with acl.on(0):
            assert (function(*arguments), broken()) == (code, [rule])


async def test_two_devices_need_peer_access(lab):
    def copy_across(side):
        here, there = Allocation(NBYTES, 0), Allocation(NBYTES, 1)
        with acl.on(0):
            refused = attempt("aclrtMemcpy", here.address, NBYTES, there.address, NBYTES, ON_DEVICE)
            call("aclrtDeviceEnablePeerAccess", 1, 0)
            call("aclrtMemcpy", here.address, NBYTES, there.address, NBYTES, ON_DEVICE)
        return refused, broken()

    assert await (await lab.process()).run(copy_across) == (
        107000,
        ["copy between devices without peer access"],
    )


async def test_the_host_cannot_touch_device_memory(lab):
    memory = Allocation(NBYTES, 0)
    reader, writer = os.pipe()
    with open(reader), open(writer), pytest.raises(OSError, match="Bad address"):
        os.write(writer, np.asarray(memory))


async def test_the_kernel_cannot_pin_pinned_memory(lab):
    memory, into = np.asarray(Allocation(3 * NBYTES, 0, "pinned")), np.zeros(1, np.uint8)
    memory[:] = 7
    first, middle, ours = ((c_size_t * 2)(array.ctypes.data, 1) for array in (memory, memory[NBYTES:], into))
    with pytest.raises(OSError, match="Bad address"):
        libc("process_vm_readv", os.getpid(), ours, c_size_t(1), middle, c_size_t(1), c_size_t(0))
    require("secretmem" in Path("/proc/self/maps").read_text(), "the kernel gives no secret memory")
    reader, writer = os.pipe()
    with open(reader), open(writer):
        with pytest.raises(OSError, match="Bad address"):
            libc("vmsplice", writer, first, c_size_t(1), 0)
        assert (os.write(writer, memory), os.read(reader, 2)) == (3 * NBYTES, b"\7\7")


async def test_an_event_passes_a_failed_copy_and_only_a_synchronize_reports_it(stream):
    src, dst = Pool(FAR, memory="npu"), Pool(NEAR, memory="npu")
    standin.fail_next_copy()
    stream.hold()
    stream.copy(src, dst)
    with acl.on(0):
        event, status = create("aclrtCreateEventExWithFlag", 2), c_int()
        call("aclrtRecordEvent", event, stream.npu_stream)
        call("aclrtQueryEventStatus", event, byref(status))
        assert status.value == 0
        stream.release()
        assert attempt("aclrtSynchronizeStream", stream.npu_stream) == 507053
        call("aclrtQueryEventStatus", event, byref(status))
        call("aclrtDestroyEvent", event)
    assert (status.value, dst.received()) == (1, {})
    assert "stops torch" in standin.take_violations().pop()
    stream.copy(src, dst)
    stream.synchronize()
    assert dst.received() == moved(FAR, src.blocks, dst.blocks)


async def test_freeing_memory_under_a_queued_copy_is_noticed(stream):
    memory = Allocation(2 * NBYTES, 0)
    stream.hold()
    with acl.on(0):
        assert copy(memory.address, memory.address + NBYTES, ON_DEVICE, stream.npu_stream) == 0
    del memory
    assert broken() == ["released under a queued copy"]


async def test_the_rules_of_ipc_hold_between_processes(lab):
    def bare_pid(side):
        call("aclrtDeviceGetBareTgid", byref(pid := c_int32()))
        return pid.value

    def open_and_download(side, key):
        address, into = ctypes.c_void_p(), np.zeros(NBYTES, np.uint8)
        with acl.on(1):
            if attempt("aclrtIpcMemImportByKey", byref(address), key, 1) == 0:
                attempt("aclrtMemcpy", into.ctypes.data, NBYTES, address, NBYTES, acl.TO_HOST)
        return broken()

    def close(side, key):
        with acl.on(1):
            call("aclrtIpcMemClose", key)

    importer, memory, key = await lab.process(), Allocation(NBYTES, 0), ctypes.create_string_buffer(65)
    keyless, expandable = Allocation(NBYTES, 0, "keyless"), Allocation(NBYTES, 0, "expandable")
    with acl.on(0):
        for refused in (keyless.address, expandable.address + NBYTES):  # The second is inside a huge page.
            assert attempt("aclrtIpcMemGetExportKey", refused, NBYTES, key, 65, 0) != 0
        call("aclrtIpcMemGetExportKey", memory.address, NBYTES, key, 65, 0)
        attempt("aclrtIpcMemSetImportPid", key, byref(c_int32(importer.pid)), 1)
        assert broken() == ["pid not from aclrtDeviceGetBareTgid"]
        assert await importer.run(open_and_download, key.value) == ["importer not on the pid list"]
        call("aclrtIpcMemSetImportPid", key, byref(c_int32(await importer.run(bare_pid))), 1)
        assert await importer.run(open_and_download, key.value) == [
            "host copy of memory imported from another device"
        ]
        call("aclrtIpcMemClose", key)
    assert broken() == [standin.EXPORTER_FIRST]
    await importer.run(close, key.value)


async def test_the_audit_sees_leaks_and_broken_rules_in_a_child_too(lab):
    def misbehave(side):
        with acl.on(0):
            (
                create("aclrtCreateStream"),
                create("aclrtCreateEventExWithFlag", 2),
                create("aclrtMallocHost", 64),
            )
            call("aclFinalize")

    child = await lab.process()
    await child.run(misbehave)
    lab._owned.remove(child)
    assert [finding.partition(": ")[2] for finding in await child.close()] == [
        "device events (1)",
        "device pinned_nbytes (64)",
        "device streams (1)",
        "device rule: torn down under torch (aclFinalize)",
    ]

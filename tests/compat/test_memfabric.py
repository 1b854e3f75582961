"""`kvflow.compat.memfabric_hybrid`, beyond what test_transfer_engines.py covers."""

import asyncio
import inspect
import logging
import threading

import numpy as np
import pytest
from support import acl, any_transport, both_ways, real, standin, still_pending
from support.memory import new_memory
from support.streams import Stream

from kvflow.compat import memfabric_hybrid as mf
from kvflow.compat.memfabric_hybrid import shm

from . import originals
from .hosts import NBYTES, Host, pattern, process, two
from .signatures import assert_absent, parameters


def sweep(rank, url, sessions, memory):
    """A benchmark as users write it: addresses go round by all_gather, then rank 0 writes from threads."""
    assert mf.initialize(0) == 0
    engine, kv = mf.TransferEngine(), new_memory((NBYTES,), np.uint8, memory)
    assert engine.initialize(url, sessions[rank], ("Prefill", "Decode")[rank], 0) == 0
    kv.array[:] = pattern(rank)
    kv.upload()
    ours = kv.address()
    assert engine.register_memory(ours, NBYTES) == 0
    assert shm.initialize(url, 2, rank, 0, shm.ShmConfig()) == 0
    handle = shm.create(0, 2, rank, 1 << 30, shm.ShmDataOpType.MTE, 0)
    assert (handle.local_rank, handle.rank_size) == (rank, 2)
    theirs = int.from_bytes(handle.all_gather(ours.to_bytes(8, "little"))[8:], "little")
    codes = []

    def write(start):
        codes.append(engine.transfer_sync_write(sessions[1], ours + start, theirs + start, 1 << 15))
        offsets = range(start + (1 << 15), start + NBYTES // 4, 1 << 15)
        lists = [ours + at for at in offsets], [theirs + at for at in offsets], [1 << 15] * len(offsets)
        codes.append(engine.batch_transfer_sync_write(sessions[1], *lists))

    if rank == 0:
        threads = [threading.Thread(target=write, args=(at,)) for at in range(0, NBYTES, NBYTES // 4)]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))
        assert codes == [0] * 8
    assert handle.barrier() == handle.destroy() == 0
    shm.uninitialize(0)
    engine.destroy()
    engine.unInitialize()
    mf.uninitialize()
    return np.array_equal(kv.download(), pattern(0))


@any_transport
@pytest.mark.parametrize("memory", ["ordinary", "npu"])
async def test_a_benchmark_program_moves_the_right_bytes(lab, memory):
    ranks = [await process(lab), await process(lab)]
    url, *sessions = [lab.silent_address() for _ in range(3)]
    calls = [
        child.run(lambda _, rank: sweep(rank, f"tcp://{url}", sessions, memory), rank)
        for rank, child in enumerate(ranks)
    ]
    assert await asyncio.gather(*calls) == [True, True]


@any_transport
@both_ways
@pytest.mark.standin
@pytest.mark.parametrize("memory", ["npu/npu", "pinned/ordinary"])
async def test_a_submit_follows_its_stream_and_is_done_once_that_is_synchronised(lab, memory, way):
    near, far = await two(lab, "memfabric", memory)
    other, stream = new_memory((NBYTES,), np.uint8, "npu"), Stream()
    other.array[:] = pattern(3)
    other.upload()
    try:
        stream.hold()
        # The stream has yet to produce what is written, or to consume what a read overwrites.
        dst, src = (near.base, other.tensor().address)[:: 1 if way == "push" else -1]
        kind = acl.ON_DEVICE if memory == "npu/npu" else acl.TO_HOST if way == "push" else acl.TO_DEVICE
        with acl.on(real.device()):
            acl.call("aclrtMemcpyAsync", dst, NBYTES, src, NBYTES, kind, stream.npu_stream)
        engine = near.engine
        submit = engine.transfer_async_write_submit if way == "push" else engine.transfer_async_read_submit
        submitting = asyncio.ensure_future(
            asyncio.to_thread(submit, far.name, near.base, far.base, NBYTES, stream.npu_stream)
        )
        assert await still_pending(submitting)
        stream.release()
        assert await submitting == 0
        stream.synchronize()
    finally:
        stream.close()
    if way == "push":
        assert np.array_equal(await far.bytes(), pattern(3))
    else:
        assert np.array_equal(near.bytes(), pattern(2)) and np.array_equal(other.download(), pattern(1))


@any_transport
async def test_batch_submits_take_host_memory_and_report_a_failure(lab):
    near, far = await two(lab, "memfabric")
    write, read = near.engine.batch_transfer_async_write_submit, near.engine.batch_transfer_async_read_submit
    assert write(far.name, [near.base], [far.base + 100], [100], 0) == 0
    assert read(far.name, [near.base + 100], [far.base], [200], stream=0, flags=0) == 0
    assert np.array_equal(near.bytes()[100:300], np.concatenate([pattern(2)[:100], pattern(1)[:100]]))
    assert write(far.name, [near.base], [far.base + NBYTES], [1], 0) == -2000
    assert "no registered region" in mf.get_and_clear_last_err_msg()
    assert mf.get_last_err_msg() == ""


@any_transport
async def test_an_engine_is_initialised_once_until_it_is_destroyed(lab):
    host = lab._own(Host("memfabric", 1))
    engine = host.engine
    assert (host.register(), host.register(), host.register(8, 8)) == (0, 0, 0)  # overlaps are allowed
    assert engine.initialize("", "127.0.0.1", "Decode") == -1
    engine.destroy()
    assert (engine.get_rpc_port(), host.register()) == (0, -1)
    assert engine.initialize("", host.name, "Mix") == -1
    assert engine.initialize("", "127.0.0.1:99999", "Prefill") == -2000
    assert engine.initialize("", host.name, "Prefill", 0, engine.TransDataOpType.DEVICE_RDMA) == 0
    assert f"127.0.0.1:{engine.get_rpc_port()}" == host.name


def collectives(side, url, rank):
    config = shm.ShmConfig()
    config.start_store = False
    assert shm.initialize(url, 3, rank, config=config) == 0
    for _ in range(3):  # A number can be used again at once.
        shm.create(7, 3, rank, 0).destroy()
    side.handle, second = shm.create(7, 3, rank, 0), shm.create(8, 3, 2 - rank, 0)
    with pytest.raises(RuntimeError, match="exists already"):
        shm.create(7, 3, rank, 0)
    with pytest.raises(RuntimeError, match="different numbers of bytes"):
        second.all_gather(b"x" * rank)
    return side.handle.all_gather(b"%d." % rank), second.all_gather(b"%d." % rank)


@any_transport
async def test_ranks_meet_through_a_config_store_and_notice_a_death(lab):
    server, *ranks = [await process(lab) for _ in range(4)]
    url = f"tcp://{lab.silent_address()}"
    calls = [child.run(collectives, url, rank) for rank, child in enumerate(ranks)]
    assert await server.run(lambda _: [mf.create_config_store(url), mf.create_config_store(url)]) == [0, 0]
    assert await asyncio.gather(*calls) == [(b"0.1.2.", b"2.1.0.")] * 3
    await server.kill()
    await ranks.pop().kill()
    for child in ranks:
        assert await child.run(lambda side: side.handle.barrier()) == -1
        await child.run(lambda _: shm.uninitialize())


@any_transport
async def test_shm_refuses_what_it_cannot_do(lab):
    url = f"tcp://{lab.silent_address()}"
    with pytest.raises(RuntimeError, match=r"shm\.initialize first"):
        shm.create(0, 1, 0, 0)
    assert (
        shm.initialize(url, 2, 2) == shm.initialize("nowhere", 2, 0) == mf.create_config_store("x") == -2000
    )
    try:
        assert shm.initialize(url, 2, 0) == 0
        handle = shm.create(0, 1, 0, 1 << 21)
        for name in "gva", "set_context", "topology_can_reach", "query_support_data_operation":
            assert_absent(handle, name, "no symmetric device memory")
        shm.uninitialize()
        assert handle.barrier() == -1
        assert shm.initialize(url, 2, 0, 0, shm.ShmConfig(create_timeout=0.1)) == 0
        with pytest.raises(RuntimeError, match="timed out"):
            shm.create(0, 2, 0, 0)
    finally:
        shm.uninitialize()


def test_what_is_not_supported_says_so():
    assert mf.set_conf_store_tls(False, "") == 0
    with pytest.raises(NotImplementedError, match="kvflow does not support TLS"):
        mf.set_conf_store_tls(True, "certificates")
    for name in "set_conf_store_tls_key", "bm", "offload", "get_include_path", "get_lib_path":
        assert_absent(mf, name)
    assert_absent(mf.TransferEngine(), "batch_transfer_write_with_quant", "quantise")


def test_an_external_logger_hears_causes_down_to_the_level(monkeypatch, request):
    log, heard = logging.getLogger("kvflow"), []
    monkeypatch.setattr(log, "handlers", [])
    request.addfinalizer(lambda: log.setLevel(logging.NOTSET))
    assert mf.set_extern_logger(print) == mf.set_extern_logger(lambda *record: heard.append(record)) == 0
    for level in 2, 3:
        assert mf.set_log_level(level) == 0
        assert mf.TransferEngine().register_memory(4096, 1) == -1
    assert heard == [(2, "registering failed: the engine is not initialized")]
    assert len(log.handlers) == 1 and mf.set_log_level(5) == -2000


def interface():
    """Each public name, with an enum's values or a call's parameters and their defaults."""
    import memfabric_hybrid

    found = {}

    def describe(path, value):
        if hasattr(value, "__members__"):
            found[path] = {name: int(member) for name, member in value.__members__.items()}
        elif inspect.isclass(value) or path == "shm":
            for name in getattr(value, "__all__", dir(value)):
                if not name.startswith("_"):
                    describe(f"{path}.{name}", getattr(value, name))
        else:
            found[path] = parameters(value) if inspect.isroutine(value) else None

    for name in memfabric_hybrid.__all__:
        describe(name, getattr(memfabric_hybrid, name))
    config = memfabric_hybrid.shm.ShmConfig()
    return found | {path: getattr(config, path.split(".")[2]) for path in found if "ShmConfig." in path}


@pytest.mark.heavy
@pytest.mark.timeout(300)  # may download the wheel
def test_names_signatures_and_values_are_the_wheels():
    theirs, ours = originals.on_original("memfabric_hybrid", interface), originals.on_kvflow(interface)
    assert ours.keys() <= theirs.keys() and len(theirs) > 40
    # With no NPU there is no device to name.
    theirs["TransferEngine.initialize"][3] += "=0"
    theirs["shm.initialize"][3:] = ["device_id=0", "config=None"]
    assert {path.rpartition(".")[2] for path in theirs.keys() - ours.keys()} == {
        *("batch_transfer_write_with_quant", "set_conf_store_tls_key", "get_include_path", "get_lib_path"),
        *("bm", "offload", "gva", "set_context", "topology_can_reach", "query_support_data_operation"),
    }
    for path in ours:
        assert ours[path] == theirs[path], path


@any_transport
@pytest.mark.standin
@pytest.mark.parametrize("memory", ["pinned/ordinary"])
async def test_a_null_stream_is_no_stream(lab, memory):
    near, far = await two(lab, "memfabric", memory)
    standin.refuse("aclrtRecordEvent")
    submit = near.engine.transfer_async_write_submit
    assert await asyncio.to_thread(submit, far.name, near.base, far.base, NBYTES, 0) == 0

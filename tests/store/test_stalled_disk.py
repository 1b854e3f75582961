"""A disk that does not answer for a while loses nothing, and holds up nothing else."""

import contextlib
import fcntl
import signal

from support import any_transport, eventually
from support.scarcity import spare_descriptors

import kvflow

from .test_disk import KEYS, MEMORY, NBYTES, fill, on
from .values import hits, keys_in, put

pytestmark = any_transport


@contextlib.contextmanager
def stalled(paths):
    """Opening a file waits for whoever has a lease on it, who is told by a signal."""
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    with contextlib.ExitStack() as stack:
        for path in paths:
            fcntl.fcntl(stack.enter_context(path.open("r+b")), fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield


async def test_a_stalled_folder_gives_misses_and_the_others_go_on(fleet, tmp_path):
    async def run(side):
        for name, keys in ("healthy", KEYS[:16]), ("slow", KEYS[16:32]):
            async with kvflow.Store(side.engine, capacity=MEMORY, **on(tmp_path / name)) as store:
                await fill(store, keys)
        both = on(tmp_path / "healthy", tmp_path / "slow")
        async with kvflow.Store(side.engine, capacity=MEMORY, **both) as store:
            with stalled((tmp_path / "slow").glob("*.data")):
                assert await hits(store, KEYS[16:32], NBYTES, timeout=1) == 0
                assert store.stats()["disk_timeouts"] == 1
                assert await hits(store, KEYS[:16], NBYTES) == 16
            assert await hits(store, KEYS[:32], NBYTES) == 32

    await (await fleet.lab.far("node")).run(run)


async def test_a_value_that_is_evicted_before_it_is_written_again_keeps_its_old_copy(fleet, tmp_path):
    async def run(side):
        await fill(store := side.store, KEYS[:160])
        await put(store, ["998"], 1)
        await store._service._flush()
        with stalled([max(tmp_path.glob("*.data"))]):
            await put(store, ["999"], 1)
            assert await hits(store, KEYS[:1], NBYTES) == 1
            await eventually(lambda: not store.stats()["disk_unwritten_nbytes"])
            await put(store, keys_in(range(1000, 1016)), NBYTES)
        assert await hits(store, KEYS[:2], NBYTES) == 2

    await (await fleet.node(MEMORY, on(tmp_path, capacity="2MiB"))).run(run)


async def test_a_shortage_of_descriptors_loses_nothing(fleet, tmp_path):
    async def run(side):
        await fill(store := side.store, KEYS[:64])
        with spare_descriptors(0):
            assert await hits(store, KEYS[:1], NBYTES, timeout=1) == 0
        assert await hits(store, KEYS[:64], NBYTES) == 64

    await (await fleet.node(MEMORY, on(tmp_path))).run(run)

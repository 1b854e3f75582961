"""What a member may hold once the load and the faults have paused. All of this runs in its process."""

import ctypes
import gc
import re
import sys
from collections import Counter
from typing import NamedTuple

from kvflow.store import wire

from ..support import hixl, leaks, standin
from ..support.scarcity import status_nbytes
from . import disks
from .blocks import SIZES
from .findings import Finding
from .paths import STORES, WITH_DISKS

STAGING_NBYTES = 64 << 20
_PINNED_BUFFERS = STAGING_NBYTES // (16 << 20)
# Staging buffers, streams and a cache's exports are made when they are first needed, and then kept.
_KEPT_FOR_A_DEVICE = Counter(
    {
        "device pinned_nbytes": STAGING_NBYTES,
        "descriptor /memfd:kvflow (deleted)": _PINNED_BUFFERS,
        "mapping /memfd:kvflow (deleted)": _PINNED_BUFFERS,
        "device streams": 4,
        "device contexts": 1,
        "device exports": len(SIZES),
        "descriptor /memfd:device-export (deleted)": len(SIZES),
        "native object": 24,
    }
)
# Each stream's event and table of tiles, a descriptor for each exported mapping, and the threads that wait
# for the one stream that callers use.
_KEPT_FOR_A_GPU = Counter(
    {
        "device events": 4,
        "device pinned_nbytes": 4 * (1280 << 10),
        "descriptor /memfd:cuda-export (deleted)": len(SIZES),
        "descriptor /memfd:device-memory (deleted)": 64,
        "thread kvflow-cuda": 4,
    }
)
# Likewise its buffers, of which one is for scratch, and one engine with its listener.
_HIXL_BUFFERS = STAGING_NBYTES // (8 << 20) + 1
_KEPT_FOR_HIXL = Counter(
    {
        "descriptor /memfd:device-memory (deleted)": _HIXL_BUFFERS,
        "native object": _HIXL_BUFFERS + 2,
        "device hixl_engines": 1,
        "device contexts": 1,
        "descriptor socket": 1,
    }
)
# A store node's memory, index and grant.
_KEPT_BY_A_NODE = Counter(
    {"descriptor /memfd:kvflow (deleted)": 1, "mapping /memfd:kvflow (deleted)": 1, "native object": 4}
)
_KEPT_FOR_A_DISK = Counter(
    {
        "thread kvflow-read": 8,
        "thread kvflow-write": 1,
        "thread kvflow-sync": 1,
        "descriptor anon_inode:[eventfd]": 1,
        "native object": 1,
    }
)


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


_LIBC = ctypes.CDLL(None)
_LIBC.mallinfo2.restype = _MallocInfo


class Footprint(NamedTuple):
    # Anonymous pages, which count the allocators' fragments too. Staging buffers have their own bound.
    resident_nbytes: int
    allocated_nbytes: int  # Had from malloc, and not given back.
    python_objects: int  # The small ones do not come from malloc.
    descriptors: int
    threads: int


async def check_blocks(member):
    """Links are still up, so this also finds what only their ends would free."""

    async def held():
        stats = member.engine.stats()
        counts = Counter({name: stats[name] for name in ("offers", "reservations", "operations", "messages")})
        counts["grants"] = stats["grants"] - member.idle_grants
        counts["blocks"] = sum(pool.taken for pool in member.pools.values())
        counts["calls"] = len(member.watch.tasks)
        return dict(+counts)

    member.serving = False
    await member.watch.until_none(f"leak: {member.name} still holds", held)
    for pool in member.pools.values():
        pool.check_free()


def stored(member):
    stats = member.store.stats()
    return {name: stats[name] for name in ("keys", "used_nbytes", "disk_unwritten_nbytes") if stats.get(name)}


def check_device(member):
    if "hixl" in member.outfit.transports:
        hixl.land_abandoned_reads()
        member.tally["hixl", "rests with a buffer retired"] += bool(
            member.engine.stats()["hixl_retired_nbytes"]
        )
    for rule in standin.take_violations():
        # An importer that is frozen, or starved, for long enough is not waited for.
        if not rule.startswith(standin.EXPORTER_FIRST):
            raise Finding(f"device rule: {rule}")
        member.tally["device", "rests at which an export had not outlasted its import"] += 1


def holdings():
    held = Counter()
    for name, count in leaks.holdings().items():
        if not name.startswith("task "):
            held[re.sub(r"(kvflow|cuda-export)-\d+", r"\1", name)] += count  # Each has a name of its own.
    return held


def _kept_after_first_use(member):
    if "rdma" in member.outfit.transports:
        return Counter({"native object": member.idle_grants})  # Each memory's registration with the NICs.
    if "hixl" in member.outfit.transports:
        return _KEPT_FOR_A_DEVICE + _KEPT_FOR_HIXL
    if "cuda" in member.outfit.memory:
        return _KEPT_FOR_A_DEVICE + _KEPT_FOR_A_GPU
    return _KEPT_FOR_A_DEVICE if member.outfit.memory == "npu" else Counter()


def _kept_by_a_node(member):
    kept = _KEPT_BY_A_NODE if member.name in STORES else Counter()
    if member.name in WITH_DISKS:
        folder = disks.folder_of(member.name)
        kept = (
            kept + _KEPT_FOR_A_DISK + Counter([f"descriptor {folder}", f"descriptor {folder}/kvflow.header"])
        )
    return kept


def _removals_nbytes(member):
    """What a node's list of removals takes. It has a bound of its own, which few runs reach."""
    if member.name not in STORES:
        return 0
    nbytes, start = 0, None
    while start != 0:
        answer = member.store._node.ask(wire.Verb.UNHEARD, (0, start or 0), b"")
        _, removals, _, (start,) = wire.parse(answer, bytes, bytes, bytes, "<u8")
        nbytes += len(removals)
    return nbytes


async def footprint(member):
    """With no link left, a member has to hold exactly what it began with."""

    async def gained():
        for name in member.engine.peers:
            await member.unlink(name, force=False)
        gc.collect()
        return dict(holdings() - allowed)

    allowed = member.first_holdings + _kept_after_first_use(member) + _kept_by_a_node(member)
    await member.watch.until_none(f"leak: {member.name} has gained", gained)
    removals = _removals_nbytes(member)
    _LIBC.malloc_trim(0)
    heap = _LIBC.mallinfo2()
    return Footprint(
        status_nbytes(None, "RssAnon") - removals,
        heap.uordblks + heap.hblkhd,
        sys.getallocatedblocks(),
        len(leaks.descriptors()),
        len(leaks.thread_names()),
    )

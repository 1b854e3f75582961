"""What a run has to have seen before it may pass."""

from .faults import kinds_of

LOADS = ["fetch", "deliver", "pull", "push", "read", "write", "get"]


def missing(path, tally):
    wanted = [
        *((size, load) for size in ("eager", "bulk") for load in LOADS),
        *(("fault", kind) for kind in kinds_of(path)),
        *(("transport", name) for name in path.transports),
        *(
            (lease, end)
            for lease in ("offer", "reserve")
            for end in ("done", "declined", "expired", "revoked")
        ),
        *(("error", name) for name in ("cancelled", "DeadlineError", "PeerLostError", "NotFoundError")),
        ("call", "alone on its link"),
        ("call", "among others"),
        ("abort", "retried"),
        ("abort", "abandoned"),
        ("put", "stored"),
        ("store", "evictions"),
        ("store", "removed keys looked for"),
        ("remove", "found"),
    ]
    if path.restarted_nodes:
        wanted += [("store", f"bytes {how}") for how in ("read from disks", "drained", "repaired")]
        wanted += [("store", "keys recovered"), ("remove", "failed")]
    if any(outfit.transports == ("tcp",) for outfit in path.outfits):
        wanted.append(("link", "encrypted"))
    if not all(outfit.encrypt for outfit in path.outfits):
        wanted.append(("link", "plain"))
    if path.partitions:
        wanted.append(("network", "dropped packets"))
    return [key for key in wanted if not tally[key]]

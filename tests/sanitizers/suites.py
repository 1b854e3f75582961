"""Which tests run under the sanitizers. Those that measure time or memory, or set a cap on it, cannot."""

SUITES = [
    *(f"engine/test_{name}" for name in ("transfers", "regions", "failures", "forgeries", "fences", "fork")),
    *(
        f"engine/test_{name}"
        for name in ("links", "messages", "registrations", "malformed", "aborted_pushes")
    ),
    *(f"engine/handoff/test_{name}" for name in ("offers", "reservations", "resharding", "bad_handoffs")),
    "engine/handoff/test_handoff_interleavings",
    "blocking/test_blocking",
    "control/test_authentication",
    "control/test_tampering",
    "memory/test_layouts",
    *(
        f"device/test_{name}"
        for name in ("faults", "imports", "ordering", "paths", "registration", "unpinnable")
    ),
    *(f"device/cuda/test_{name}" for name in ("copies", "ipc", "streams")),
    "backends/test_hixl",
    *(f"store/test_{name}" for name in ("store", "fleet", "layouts", "restarts", "disk")),
]
# These move 128 MiB or make thousands of calls. The C++ tests cancel and revoke at full speed too.
SLOW = ["full_speed", "midway", "cancelled_copy", "thousand", "interleavings", "test_fleet"]
SLOW += ["sender_has_ended", "on_its_retry", "test_restarts", "killed_as_it_writes"]
_NOT_FOR_THREAD = [
    # ThreadSanitizer runs a thread of its own, and only a process with one may enter a user namespace.
    "control/test_authentication.py::test_listening_beyond_loopback_needs_a_secret_or_consent",
    "device/cuda/test_ipc.py::test_between_containers_descriptors_are_not_taken_from_the_wrong_process",
    # Its shadow memory is several times what the test touches.
    "store/test_fleet.py::test_a_value_above_four_gibibytes",
]


def arguments_for(name, *, brief):
    # ThreadSanitizer cannot follow a fork of a process that has threads.
    files = [f"tests/{suite}.py" for suite in SUITES if (name, suite) != ("thread", "engine/test_fork")]
    if name == "thread":
        files += [f"--deselect=tests/{test}" for test in _NOT_FOR_THREAD]
    if not brief:
        return ["-m", "not torch", "--timeout=900", *files]
    # One loop is enough, since no native code depends on it.
    cases = " and ".join(f"not {name}" for name in ["asyncio-", *SLOW])
    return ["-m", "not heavy and not torch", "-k", cases, f"--sample={name}", *files]

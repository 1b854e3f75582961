"""Two new network namespaces, joined to each other and to nothing else.

They need root, or the user namespace that the peers run in. The MTU is 1,500. The forwarder of `delay` costs
two more copies on the same cores, so read those rates against `limits@delay`, whose `link` says what ran.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.compiled import compiled
from benchmarks.conditions.stage import Stage, UnavailableError

_DEVICE = "wire"
_HOSTS = "192.0.2.1", "192.0.2.2"
_ONE_WAY_US = 500
# As `ip netns exec` does: UCX looks for its devices in /sys.
_OWN_SYSFS = "unshare", "--mount", "sh", "-ec", 'mount -t sysfs sysfs /sys; exec "$@"', "sh"


@contextmanager
def veth() -> Iterator[Stage]:
    with _namespaces() as (near, far):
        _add_veth(near, far)
        yield _bring_up(near, far, "veth")


@contextmanager
def delay() -> Iterator[Stage]:
    """A round trip takes 1 ms longer: by netem or, where the kernel lacks it, through `forwarder.c`."""
    with _namespaces() as (near, far), ExitStack() as stack:
        _add_veth(near, far)
        try:
            for side in near, far:
                _run(side, f"tc qdisc add dev {_DEVICE} root netem delay {_ONE_WAY_US}us limit 100000")
            link = "netem"
        except UnavailableError:
            _run(near, f"ip link delete {_DEVICE}")
            forwarder = compiled(Path(__file__).with_name("forwarder.c"))
            stack.enter_context(_running(forwarder, _DEVICE, str(_ONE_WAY_US), _file(near), _file(far)))
            link = "forwarder"
        yield _bring_up(near, far, link)


@contextmanager
def _namespaces() -> Iterator[tuple[int, int]]:
    """The pids of two processes that each hold a namespace, which thus ends with the benchmark."""
    holder = "unshare", "--net", "sh", "-c", "echo; exec cat"
    with _running(*holder) as near, _running(*holder) as far:
        yield near, far


@contextmanager
def _running(*command: str) -> Iterator[int]:
    """A program that prints a line once it is ready, and ends with its input."""
    pipe = subprocess.PIPE
    try:
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    except OSError as error:
        raise UnavailableError(str(error)) from error
    with child:
        assert child.stdout
        if not child.stdout.readline():
            raise UnavailableError(child.communicate()[1].strip())
        yield child.pid


def _add_veth(near: int, far: int) -> None:
    _run(near, f"ip link add {_DEVICE} type veth peer name {_DEVICE} netns {far}")


def _bring_up(near: int, far: int, link: str) -> Stage:
    for side, host in zip((near, far), _HOSTS, strict=True):
        _run(side, f"ip address add {host}/24 dev {_DEVICE}; ip link set lo up")
        _run(side, f"ip link set {_DEVICE} txqueuelen 10000 up")
    # The carrier comes a moment later, and UCX passes over a device that has none.
    down = f"ip link show {_DEVICE} | grep -q 'NO-CARRIER\\|state DOWN'"
    for side in near, far:
        _run(side, f"for _ in $(seq 500); do {down} || exit 0; sleep 0.01; done; exit 1")
    return Stage(
        {"host": _HOSTS[1], "interface": _DEVICE, "link": link},
        wrappers=([*_enter(near), *_OWN_SYSFS], [*_enter(far), *_OWN_SYSFS]),
        namespaces=(_file(near), _file(far)),
    )


def _file(holder: int) -> str:
    return f"/proc/{holder}/ns/net"


def _enter(holder: int) -> list[str]:
    return ["nsenter", f"--net={_file(holder)}"]


def _run(holder: int, script: str) -> None:
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    command = [*_enter(holder), "sh", "-ec", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise UnavailableError(f"{script}: {done.stderr.strip()}")

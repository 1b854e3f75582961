"""Namespaces and seccomp filters for a child that has no engine yet. None of it needs root."""

import ctypes
import errno
import functools
import os
import platform
import shutil
import signal
import struct
import subprocess
from pathlib import Path

from .pool import FAR, NEAR
from .waiting import require

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET = 0x2_0000, 0x1000_0000, 0x2000_0000, 0x4000_0000
PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 1, 22, 38, 2
SYSTEM_CALLS = {
    "process_vm_readv": {"x86_64": 310, "aarch64": 270},
    "memfd_create": {"x86_64": 319, "aarch64": 279},
    "vmsplice": {"x86_64": 278, "aarch64": 75},
}

# From the range reserved for documentation, and reachable only inside the namespaces made here.
HOSTS = "192.0.2.1", "192.0.2.2"

# A user's PATH often lacks the sbin directories.
_IP = shutil.which("ip", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")


def libc(name, *args):
    if (result := getattr(ctypes.CDLL(None, use_errno=True), name)(*args)) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def ip(side, command):
    subprocess.run([_IP, *command.split()], check=True)


def _isolate(side, others=CLONE_NEWNET):
    uid, gid = os.getuid(), os.getgid()
    libc("unshare", CLONE_NEWUSER | others)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
    Path("/proc/self/gid_map").write_text(f"0 {gid} 1")


def _isolate_beside(side, pid, others=CLONE_NEWNET):
    with open(f"/proc/{pid}/ns/user") as namespace:
        libc("setns", namespace.fileno(), CLONE_NEWUSER)
    libc("unshare", others)


async def two_hosts(lab):
    """Two processes, seeded NEAR and FAR, each with its own network and one of HOSTS on a veth pair."""
    require(_IP, "the ip command (iproute2) is not installed")
    first, second = await lab.process(seed=NEAR), await lab.process(seed=FAR)
    try:
        await first.run(_isolate)
    except OSError as error:
        require(False, f"unprivileged user namespaces are not allowed: {error}")
    await second.run(_isolate_beside, first.pid)
    await first.run(ip, f"link add name wire type veth peer name wire netns {second.pid}")
    for child, host in zip((first, second), HOSTS, strict=True):
        for command in (f"address add {host}/24 dev wire", "link set dev wire up", "link set dev lo up"):
            await child.run(ip, command)
    return first, second


def _contain(beside):
    """Go on as the first process of a container. The process that the test knows only waits for that one."""
    others = CLONE_NEWPID | CLONE_NEWNS
    _isolate_beside(None, beside, others) if beside else _isolate(None, others)
    os.environ["STANDIN_HOST_PROC"] = f"/proc/self/fd/{os.open('/proc', os.O_RDONLY)}"
    if inner := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(inner, 0)[1]))
    libc("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
    libc("mount", b"proc", b"/proc", b"proc", ctypes.c_ulong(0), None)


async def two_containers(lab):
    """Two processes, seeded NEAR and FAR, that share a network as a pod's containers do. Each is pid 1."""
    allowed = subprocess.run(["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "true"])
    require(allowed.returncode == 0, "unprivileged user namespaces are not allowed")
    first = await lab.process(seed=NEAR, prepare=functools.partial(_contain, None))
    assert await first.run(lambda side: os.getpid()) == 1
    return first, await lab.process(seed=FAR, prepare=functools.partial(_contain, first.pid))


def forbid(side, call):
    """Make the call fail with EPERM, as a container's seccomp profile may."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    refuse, allow = 0x0005_0000 | errno.EPERM, 0x7FFF_0000
    program = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, SYSTEM_CALLS[call][platform.machine()]),
        (give, 0, 0, refuse),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    zero = ctypes.c_ulong(0)
    libc("prctl", PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), zero, zero, zero)
    libc("prctl", PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), header, zero, zero)

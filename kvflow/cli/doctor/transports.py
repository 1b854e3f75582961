"""Tries each transport for host memory between this process and a second one."""

import resource
import secrets
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kvflow
from kvflow._native import DEFAULT_TRANSPORTS, openssl_version
from kvflow._util.time import deadline
from kvflow.cli.harness.process import Process
from kvflow.control.trust import Encrypt, encryption_of

from .finding import Finding
from .kernel import refusal_of, setting

# Too large to be sent inline on the control connection, which would leave the transport untried.
_NBYTES = 256 << 10
_TIMEOUT = 60
_YAMA = "/proc/sys/kernel/yama/ptrace_scope"


class _Trial(NamedTuple):
    ports: list[str]
    # Why the two could not link, or what each kind of memory failed with.
    unlinked: str | None = None
    ordinary: str | None = None
    shared: str | None = None


async def examine() -> AsyncIterator[Finding]:
    judges: dict[str, Callable[[_Trial], Finding]] = {"local": _local, "rdma": _rdma, "tcp": _tcp}
    for transport in DEFAULT_TRANSPORTS:
        yield judges[transport](await _try(transport))


async def examine_encryption() -> Finding:
    trial, chosen = await _try("tcp", "always"), encryption_of(None)
    if failure := trial.unlinked or trial.ordinary:
        return Finding("encryption", "no", failure)
    works = f"TLS 1.3 works, with {' '.join(openssl_version().split()[:2])}"
    if chosen == "off":
        note = "it is turned off, so a connection is plain unless the other end asks for it"
        return Finding("encryption", "limited", works, [note])
    if chosen == "always":
        return Finding("encryption", "ok", f"{works}; it covers all TCP, and rdma and hixl are left out")
    covers = "it covers TCP that leaves this host"
    note = "rdma and hixl carry their payloads in the clear; KVFLOW_ENCRYPT=always leaves them out"
    return Finding("encryption", "ok", f"{works}; {covers}", [note])


def _local(trial: _Trial) -> Finding:
    if trial.unlinked or trial.shared:
        mapping = "processes map each other's memory through /proc/PID/fd, which a security module may forbid"
        notes = [refusal_of("memfd_create") or mapping]
        return Finding("local", "no", trial.unlinked or trial.shared or "", notes)
    if trial.ordinary:
        notes = [_why_unreadable(), "or allocate caches with kvflow.empty, which is faster too"]
        return Finding.working("local", "carries kvflow.empty memory only; the rest takes rdma or tcp", notes)
    return Finding("local", "ok", "carries ordinary and kvflow.empty memory between two processes")


def _why_unreadable() -> str:
    if refusal := refusal_of("process_vm_readv"):
        return refusal
    if (scope := setting(_YAMA)) in ("", "0"):
        return "a security module, such as AppArmor or SELinux, forbids ptrace between processes; allow it"
    change = (
        "only a reboot can lower it"
        if scope == "3"
        else "run `sysctl kernel.yama.ptrace_scope=0` on the host, or grant CAP_SYS_PTRACE"
    )
    return f"Yama's ptrace scope is {scope}, which forbids process_vm_readv; {change}"


def _rdma(trial: _Trial) -> Finding:
    notes = []
    for path in sorted(Path("/sys/class/infiniband").glob("*/ports/*/state")):
        if "ACTIVE" not in (state := setting(path)):
            port, word = f"{path.parents[2].name}:{path.parent.name}", state.rpartition(" ")[2]
            notes.append(f"port {port} is {word}; check its cable, and `ip link` or the subnet manager")
    if (limit := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) != resource.RLIM_INFINITY:
        notes.append(
            f"the memlock limit is {limit >> 10:,} KiB, and RDMA locks each cache once for each port; "
            "use `ulimit -l unlimited`, or `--ulimit memlock=-1` for a container"
        )
    if failure := trial.unlinked or trial.ordinary:
        return Finding("rdma", "no", failure, notes)
    return Finding.working("rdma", f"works between two processes, with {', '.join(trial.ports)}", notes)


def _tcp(trial: _Trial) -> Finding:
    if failure := trial.unlinked or trial.ordinary:
        note = refusal_of("memfd_create") or "every link begins over TCP; is the loopback interface up?"
        return Finding("tcp", "no", failure, [note])
    refusal = refusal_of("vmsplice")
    notes = [f"it copies once more, because {refusal}"] if refusal else []
    return Finding.working("tcp", "works between two processes", notes)


async def _try(transport: str, encrypt: Encrypt = None) -> _Trial:
    secret = secrets.token_hex(16)
    try:
        async with (
            deadline(_TIMEOUT, lambda: "trying it"),
            kvflow.Engine("doctor", transports=[transport], secret=secret, encrypt=encrypt) as engine,
        ):
            with Process(_Peer) as other:
                other.send("listen", transport, secret)
                peer = await engine.link(await other.async_reply())
                kinds = _kinds(transport)
                failures = {kind: await _round_trip(engine, peer, kind, kinds[kind]) for kind in kinds}
            ports = [key.split()[1] for key in engine.stats() if key.startswith("rdma_nbytes ")]
            return _Trial(ports, **failures)
    except kvflow.KVFlowError as error:
        return _Trial([], unlinked=str(error).removeprefix("starting the rdma transport: "))


def _kinds(transport: str) -> dict[str, Callable[[int, str], Any]]:
    return {"ordinary": np.zeros} | ({"shared": kvflow.empty} if transport == "local" else {})


class _Peer:
    async def listen(self, transport: str, secret: str) -> str | None:
        self._engine = kvflow.Engine("partner", listen="127.0.0.1:0", transports=[transport], secret=secret)
        await self._engine.start()
        for kind, allocate in _kinds(transport).items():
            self._engine.register_region(kind, allocate(_NBYTES, "uint8"), access="rw")
        return self._engine.address


async def _round_trip(
    engine: kvflow.Engine, peer: kvflow.Peer, kind: str, allocate: Callable[[int, str], Any]
) -> str | None:
    """There and back, so that each process reads the other: Yama lets only a parent read its child."""
    memory = allocate(2 * _NBYTES, "uint8")
    memory[:_NBYTES] = np.frombuffer(secrets.token_bytes(_NBYTES), "uint8")
    try:
        ours, theirs = engine.register_region(kind, memory), await peer.region(kind)
        await engine.write(ours, theirs, [(0, 0, _NBYTES)])
        await engine.read(theirs, ours, [(0, _NBYTES, _NBYTES)])
    except kvflow.KVFlowError as error:
        return str(error)
    return None if np.array_equal(memory[:_NBYTES], memory[_NBYTES:]) else "wrong bytes arrived"

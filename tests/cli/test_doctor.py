"""`kvflow doctor`, in real processes that are really confined."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import support.hixl
from support import any_transport, eventually, rdma_only, require, standin

import kvflow
from kvflow._util.cores import usable_cores
from kvflow.cli.doctor import devices, hixl, link, npu, transports
from kvflow.control.address import parse_address

PR_SET_THP_DISABLE = 41
# It confines itself, and then becomes the command, which inherits that.
CONFINED = """
import os, resource, sys
sys.path.insert(0, {tests!r})
from support import confine
{confinement}
os.execv(sys.executable, [sys.executable, "-m", "kvflow", *sys.argv[1:]])
"""


class Report:
    def __init__(self, *arguments, confinement=None, **environment):
        start = ["-m", "kvflow"]
        if confinement:
            start = ["-c", CONFINED.format(tests=str(Path(__file__).parents[1]), confinement=confinement)]
        command, environment = [sys.executable, *start, "doctor", *arguments], os.environ | environment
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        self.status, self.complaint = done.returncode, done.stderr
        found = re.findall(r"^(\S.*?) +(ok|limited|no|n/a) +(.*(?:\n .*)*)", done.stdout, re.M)
        self._findings = {subject: f"{verdict}: {text}" for subject, verdict, text in found}

    def says(self, subject, pattern):
        assert re.match(pattern, self._findings.get(subject, ""), re.S), (self._findings, self.complaint)


def shadowing(directory, *libraries):
    """For LD_LIBRARY_PATH: the loader finds these first, and cannot load them."""
    for name in libraries:
        (directory / name).write_text("no library")
    return str(directory)


def test_a_bare_host_has_two_transports_and_hears_what_it_lacks(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not in the base install')")
    path = shadowing(tmp_path, "libibverbs.so.1", "libascendcl.so", "libcuda.so.1")
    report = Report(LD_LIBRARY_PATH=path, PYTHONPATH=path)
    assert (report.status, report.complaint) == (0, "")
    report.says("local", "(ok|limited): carries")
    report.says("tcp", "ok")
    report.says("rdma", "no: libibverbs is missing.*install rdma-core")
    for kind, library, node in ("npu", "libascendcl.so", "davinci"), ("cuda", "libcuda.so.1", "nvidia"):
        present = any(Path("/dev").glob(f"{node}[0-9]*"))
        report.says(
            kind, f"no: {library} is missing" if present else f"n/a: this host has no {library}[^\n]*$"
        )
    report.says("hixl", "n/a: it is only for NPU memory$")
    report.says("huge pages", ".*ordinary memory: .*kvflow.empty: ")
    report.says("cores", f".*{usable_cores()} of {os.cpu_count()} usable")


def test_what_a_container_takes_away_is_named():
    confinement = f"""
confine.forbid(None, "process_vm_readv")
confine.forbid(None, "vmsplice")
confine.libc("prctl", {PR_SET_THP_DISABLE}, *map(confine.ctypes.c_ulong, (1, 0, 0, 0)))
resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
"""
    report = Report(confinement=confinement)
    assert (report.status, report.complaint) == (0, "")
    report.says("local", "limited: carries kvflow.empty memory only.*seccomp filter forbids process_vm_readv")
    report.says("tcp", "limited.*seccomp filter forbids vmsplice")
    report.says("rdma", "no.*memlock limit is 64 KiB.*ulimit -l")
    report.says("huge pages", "no: ordinary memory: no; kvflow.empty: no.*PR_SET_THP_DISABLE")
    report.says("cores", "limited: 1 of.*second core")


@pytest.mark.parametrize("descriptors", [20, 22])
def test_a_lack_of_descriptors_is_a_finding(descriptors):
    report = Report(confinement=f"resource.setrlimit(resource.RLIMIT_NOFILE, ({descriptors},) * 2)")
    assert (report.status, report.complaint) == (1, "kvflow doctor: no transport works here\n")
    report.says("tcp", "no.*Too many open files")


def test_the_status_is_1_if_no_transport_works():
    report = Report(confinement='confine.forbid(None, "memfd_create")')
    assert (report.status, report.complaint) == (1, "kvflow doctor: no transport works here\n")
    for transport in "local", "tcp":
        report.says(transport, "no: .*seccomp filter forbids memfd_create")


@pytest.mark.parametrize(("scope", "advice"), [("1", "sysctl"), ("3", "reboot"), ("0", "AppArmor")])
def test_the_advice_follows_the_ptrace_scope(scope, advice, tmp_path, monkeypatch):
    """Only root can change the real one, and for the whole host."""
    (tmp_path / "scope").write_text(scope + "\n")
    monkeypatch.setattr(transports, "_YAMA", tmp_path / "scope")
    assert advice in transports._why_unreadable()


def test_a_missing_library_is_a_fault_where_there_is_a_device(tmp_path, monkeypatch):
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(devices, "_NODES", tmp_path)
    finding = devices.without_library("cuda", "libcuda.so.1", OSError("why"), "nvidia", "advice")
    assert finding == ("cuda", "no", "libcuda.so.1 is missing (why)", ["advice"])


@pytest.mark.standin
def test_each_npu_is_tried():
    report = Report(LD_LIBRARY_PATH=str(standin.build()))
    assert (report.status, report.complaint) == (0, "")
    for device in "npu:0", "npu:1":
        report.says(device, "ok: blocks went to the device and back")
    report.says("hixl", "no: it needs libcann_hixl.so.*install CANN 9.1")


@pytest.fixture
def with_hixl(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{standin.build()}:{standin.build() / 'hixl'}")


@pytest.mark.standin
@pytest.mark.usefixtures("with_hixl")
async def test_hixl_is_tried_between_two_npus():
    finding = await hixl.examine(["npu:0", "npu:1"])
    assert finding.verdict == "ok" and "from npu:0 to npu:1 and back" in finding.text


@pytest.mark.standin
@pytest.mark.usefixtures("with_hixl")
@pytest.mark.parametrize(
    ("fault", "cause", "advice"),
    [
        ("Initialize", "starting at 127.0.0.1:", "driver 25.5"),
        ("Connect", "connecting to 127.0.0.1:", "TLS switches"),
        ("reads_to_fail", "a READ has failed", "hccn_tool"),
    ],
)
async def test_hixls_fallback_is_not_taken_for_hixl(fault, cause, advice, monkeypatch, tmp_path):
    monkeypatch.setenv("STANDIN_SETTINGS", f"{fault}=1000000")
    monkeypatch.setattr(hixl, "_HCCN", tmp_path / "hccn.conf")
    finding = await hixl.examine(["npu:0", "npu:1"])
    assert finding.verdict == "no" and cause in finding.text
    assert advice in finding.notes[0] and "hccn.conf here" in finding.notes[-1]


@pytest.mark.standin
@any_transport
async def test_an_engine_with_hixl_is_linked_to_without_it(lab):
    support.hixl.load()
    async with kvflow.Engine(listen="127.0.0.1:0", transports=["hixl"]) as far:
        finding = await link.examine(parse_address(far.address), 60)
    assert "over tcp" in finding.text and "also offers hixl" in finding.notes[-1]
    assert not any(note.startswith("not hixl") for note in finding.notes)


async def examine_npus(_, control, *arguments):
    standin.load()
    getattr(standin, control)(*arguments)
    return await npu._examine()


@pytest.mark.standin
@any_transport
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (["refuse", "aclrtSetDevice", 1], "opening it failed with ACL error 507899"),
        (["fail_next_copy"], "ACL error"),
    ],
)
async def test_an_npu_that_fails_is_told_from_the_others(lab, fault, cause):
    child = await lab.process()
    first, second, *_ = await child.run(examine_npus, *fault)
    assert (first.verdict, second.verdict) == ("no", "ok")
    assert cause in first.text and "npu-smi" in first.notes[0]
    await child.kill()


@pytest.mark.parametrize(
    ("only", "encrypt", "how", "encryption"),
    [
        (None, "off", "local, within this host", "limited: .*turned off"),
        ("tcp", "on", "tcp, not encrypted", "ok: TLS 1.3 works, with OpenSSL.*rdma and hixl .* in the clear"),
        ("tcp", "always", "tcp, encrypted", "ok: .*all TCP"),
    ],
)
def test_an_address_gives_the_transport_and_the_round_trip(only, encrypt, how, encryption):
    with kvflow.blocking.Engine("far\n", listen="127.0.0.1:0", secret="hush", transports=only) as far:
        report = Report(far.address, "--encrypt", encrypt, KVFLOW_SECRET="hush")
        report.says("encryption", encryption)
        assert (report.status, report.complaint, far.stats()["messages"]) == (0, "", 0)
        over = f"ok: 'far\\\\n' at {far.address}, over {how}; round trip [1-9][\\d,]* us"
        report.says("link", over + (".*not local: that engine lacks it.*not rdma" if only else "$"))
        if encrypt == "always":
            report.says("link", '.*not rdma: encrypt is "always" here.*only this end asked for encryption')


def test_a_wrong_secret_is_one_line_and_status_1():
    with kvflow.blocking.Engine(listen="127.0.0.1:0", secret="hush") as far:
        report = Report(far.address, KVFLOW_SECRET="wrong")
        assert report.status == 1
        assert re.fullmatch(
            f"kvflow doctor: no link to {far.address}: .*secrets differ.*\n", report.complaint
        )


@any_transport
@pytest.mark.parametrize(
    ("what", "cause"),
    [
        ("nobody", "Connection refused"),
        ("registry", "a registry listens there"),
        ("web", "not kvflow"),
        ("rude", "may be no kvflow engine"),
        ("mute", "it is no kvflow engine, or its event loop is blocked"),
    ],
)
async def test_what_is_no_engine_is_named_without_waiting_for_one(lab, what, cause):
    async def answer(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n" if what == "web" else b"")
        if what != "rude":
            await asyncio.gather(reader.read(), return_exceptions=True)
        writer.close()
        answered.set()

    answered = asyncio.Event()
    async with kvflow.Registry() as registry, await asyncio.start_server(answer, "127.0.0.1") as server:
        others = {"nobody": lab.silent_address(), "registry": registry.url}
        address = parse_address(others.get(what) or server.sockets[0].getsockname())
        with pytest.raises(kvflow.KVFlowError, match=cause):
            await link.examine(address, 0.5 if what == "mute" else 600)
        if what not in others:
            await answered.wait()


@any_transport
async def test_another_pid_namespace_is_no_bar_to_local(lab):
    unshare = ["unshare", "--user", "--map-current-user", "--pid", "--fork", "--mount-proc"]
    require(subprocess.run([*unshare, "true"]).returncode == 0, "unprivileged pid namespaces are not allowed")
    near = await lab.near()
    command = [*unshare, sys.executable, "-m", "kvflow", "doctor", near.engine.address]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert "over local" in done.stdout and "not local" not in done.stdout


@rdma_only
@pytest.mark.skipif("RDMA_VM" not in os.environ, reason="it takes down one of the guest's cables")
@pytest.mark.timeout(600)
async def test_rdma_is_tried_and_a_port_that_is_down_is_named(transport):
    state = Path("/sys/class/infiniband/rxe3/ports/1/state")
    subprocess.run(["ip", "link", "set", "veth3", "down"], check=True)
    try:
        await eventually(lambda: "DOWN" in state.read_text())
        with kvflow.blocking.Engine("far", listen="127.0.0.1:0", transports=["rdma", "tcp"]) as far:
            report = Report(far.address, "--timeout", "60")
    finally:
        subprocess.run(["ip", "link", "set", "veth3", "up"], check=True)
        await eventually(lambda: "ACTIVE" in state.read_text())
    assert (report.status, report.complaint) == (0, "")
    report.says("rdma", "limited: works between two processes, with rxe0:1, rxe1:1.*port rxe3:1 is DOWN")
    report.says("link", "ok: 'far' .* over rdma")

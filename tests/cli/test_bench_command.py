"""`kvflow bench`, in real processes and at tiny sizes. Nothing here depends on speed."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import WAIT_TIMEOUT, Relay, acl, eventually, on_npu, real, tcp_only, torch_device
from support.confine import HOSTS, forbid, two_hosts

import kvflow

SIZES = "4 KiB", "16 KiB", "64 KiB", "256 KiB", "1 MiB", "4 MiB"
CASES = {
    *((workload, op) for workload in ("paged", "small", "concurrent") for op in ("pull", "push")),
    *(("sweep", f"{op} {size}") for op in ("pull", "push") for size in SIZES),
    ("latency", "read 4 KiB"),
    ("latency", "write 32 KiB"),
    ("store", "put"),
    ("store", "get"),
}
COLLECTIVES = {("barrier", f"{name} x{size}") for name in ("barrier", "all_gather") for size in (2, 4)}
BRIEF = "--quick", "--workloads", "paged", "--transports", "tcp"
ENDLESS = "--quick", "--workloads", "sweep", "--rounds", "1000"
SECRET = {"KVFLOW_SECRET": "open sesame"}


def command(*arguments, prelude=""):
    program = f"import sys\nfrom kvflow.cli import main\n{prelude}\nsys.exit(main())"
    return [sys.executable, "-c", program, "bench", *arguments]


def environment(extra):
    return {name: value for name, value in os.environ.items() if not name.startswith("KVFLOW_")} | (
        extra or {}
    )


def bench(*arguments, prelude="", env=None, **options):
    return subprocess.run(
        command(*arguments, prelude=prelude),
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=100,
        **options,
    )


def start(*arguments, prelude="", env=None):
    return subprocess.Popen(
        command(*arguments, prelude=prelude),
        env=environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


@contextlib.contextmanager
def running(*arguments, **options):
    with start(*arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def listening(**options):
    with running("--listen", "127.0.0.1:0", **options) as process:
        process.address = process.stdout.readline().split()[-1]
        yield process


def until(process, text):
    assert any(text in line for line in process.stderr)


def document_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def cases_of(document, transport):
    return {(one["workload"], one["case"]) for one in document["results"] if one["transport"] == transport}


def assert_fails(done, complaint):
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert re.search(f"^kvflow bench: .*{complaint}", done.stderr, re.M), done.stderr
    assert "Traceback" not in done.stderr


def descendants(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            found.append((int(path.parent.name), int(path.read_text().rpartition(") ")[2].split()[1])))
    family = [pid]
    for member in family:
        family += [child for child, parent in found if parent == member]
    return family[1:]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def resident_nbytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_alone_it_measures_every_case_on_every_path_with_only_the_base_install(tmp_path):
    for absent in "torch", "benchmarks":
        (tmp_path / f"{absent}.py").write_text("raise ImportError('not in the base install')")
    done = bench("--quick", "--json", cwd=tmp_path)
    document = document_of(done)
    assert cases_of(document, "tcp") == CASES | COLLECTIVES
    assert cases_of(document, "shared") == CASES
    for transport in "local", "rdma":
        assert cases_of(document, transport) == (set() if transport in document["skipped"] else CASES)
    for result in document["results"]:
        timed = result["workload"] in ("latency", "barrier")
        assert all(
            result["figures"][name] > 0 for name in (["p50_us"] if timed else ["gb_s", "cpu_s_per_gb"])
        )
        assert ("late_p99_ms" in result["figures"]) == (result["workload"] == "concurrent")
    assert (document["machine"]["kvflow"], document["peer"]) == (kvflow.__version__, None)
    assert all(re.fullmatch(r"\[\d+/\d+\] [\w ]+", line) for line in done.stderr.splitlines())


def test_stderr_gets_the_progress_and_stdout_the_table():
    done = bench("--quick", "--workloads", "latency,paged", "--transports", "tcp,shared")
    assert done.returncode == 0
    assert done.stderr.startswith("[1/6] tcp paged\n")
    assert re.search(r"^Workload +Case +Unit +tcp +shared$", done.stdout, re.M)
    assert re.search(r"^paged +push +GB/s +[\d.]+ +[\d.]+$", done.stdout, re.M)
    assert re.search(r"^latency +read 4 KiB +p50 / p99, us( +[\d.]+ / [\d.]+){2}$", done.stdout, re.M)


def test_a_fallback_does_not_pass_for_the_local_transport():
    options = {"preexec_fn": lambda: forbid(None, "process_vm_readv")}
    document = document_of(bench("--quick", "--workloads", "paged", "--json", **options))
    assert "fall back" in document["skipped"]["local"]
    assert not cases_of(document, "local") and cases_of(document, "shared")
    assert_fails(bench("--quick", "--transports", "local", **options), "cannot measure local")


def test_the_listener_outlives_a_killed_peer_frees_its_memory_and_serves_the_next():
    with listening(env=SECRET) as listener:
        idle, pool = resident_nbytes(listener.pid), 512 << 20
        sweep = "--workloads", "sweep", "--transports", "shared", "--rounds", "1000"
        with running("--peer", listener.address, *sweep, env=SECRET):
            asyncio.run(eventually(lambda: resident_nbytes(listener.pid) > idle + pool * 0.9))
            assert_fails(bench("--peer", listener.address, *BRIEF, "--wait", "3", env=SECRET), "is busy")
        until(listener, "done with")
        assert resident_nbytes(listener.pid) < idle + pool / 4

        document = document_of(bench("--peer", listener.address, *BRIEF, "--json", env=SECRET))
        assert cases_of(document, "tcp") == {("paged", "pull"), ("paged", "push")}
        assert document["peer"]["cpus"] > 0
        listener.terminate()
        assert listener.wait(WAIT_TIMEOUT) == 0


@tcp_only
async def test_it_runs_between_network_namespaces(new_lab):
    def listen(side):
        side.listener = start("--listen", HOSTS[1], env=SECRET)
        return side.listener.stdout.readline()

    def stop(side):
        with side.listener as listener:
            listener.send_signal(signal.SIGINT)
        return listener.returncode

    async with new_lab as lab:
        here, there = await two_hosts(lab)
        try:
            assert (await there.run(listen)).endswith(f"--peer {HOSTS[1]}:26600\n")
            arguments = "--peer", HOSTS[1], "--quick", "--transports", "tcp", "--json"
            done = await here.run(lambda side: bench(*arguments, env=SECRET))
        finally:
            status = await there.run(stop)
    document = document_of(done)
    assert (cases_of(document, "tcp"), document["skipped"], status) == (CASES | COLLECTIVES, {}, 130)


async def test_with_one_port_open_the_transfers_run_and_the_rest_is_skipped():
    with running("--listen", "127.0.0.2:0") as listener:
        relay = Relay(listener.stdout.readline().split()[-1])  # on 127.0.0.1, which has no other of its ports
        await relay.start()
        try:
            arguments = "--peer", relay.address, "--quick", "--transports", "tcp", "--wait", "3", "--json"
            document = document_of(await asyncio.to_thread(bench, *arguments))
        finally:
            await relay.close()
    assert cases_of(document, "tcp") == {case for case in CASES if case[0] != "store"}
    assert {what for what, why in document["skipped"].items() if "ports" in why} == {"store", "barrier"}


@pytest.mark.parametrize("workload", ["paged", "concurrent", "store"])
def test_one_wrong_bit_from_this_end_fails_it(workload, one_wrong_bit):
    with listening() as listener:
        arguments = "--peer", listener.address, "--quick", "--workloads", workload, "--transports", "tcp"
        done = bench(*arguments, env=one_wrong_bit)
    assert_fails(done, r"wrong bytes arrived in block \d+ of tensor 3")


def test_one_wrong_bit_from_the_listener_fails_it(one_wrong_bit):
    with listening(env=one_wrong_bit) as listener:
        assert_fails(
            bench("--peer", listener.address, *BRIEF), r"wrong bytes arrived in block \d+ of tensor 3"
        )


def test_a_wrong_secret_or_version_is_named_and_the_listener_goes_on():
    with listening(env=SECRET) as listener:
        arguments = "--peer", listener.address, *BRIEF
        assert_fails(bench(*arguments, env={"KVFLOW_SECRET": "wrong"}), "secret")
        older = "import kvflow; kvflow.__version__ = '0.0.1'"
        assert_fails(bench(*arguments, env=SECRET, prelude=older), "0.0.1; use one version")
        assert bench(*arguments, env=SECRET).returncode == 0


def test_an_absent_listener_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert_fails(bench("--peer", address, "--quick", "--wait", "0.2"), address)


async def test_an_engine_that_is_no_listener_is_named():
    async with kvflow.Engine("prefill", listen="127.0.0.1:0") as engine:
        done = await asyncio.to_thread(bench, "--peer", engine.address, "--quick", "--wait", "3")
    assert_fails(done, "'prefill' did not answer")


def test_a_listener_that_dies_fails_its_peer():
    with listening() as listener, running("--peer", listener.address, *ENDLESS) as peer:
        until(peer, "[1/")
        listener.kill()
        output, errors = peer.communicate(timeout=60)
    assert (peer.returncode, output) == (1, "")
    assert re.fullmatch(r"kvflow bench: .*(listener is gone|bench-|linking to).*\n", errors), errors


async def test_the_listener_refuses_what_no_workload_asks_for():
    refusals = {
        "no workload has that shape": ["allocate", [[1 << 20], 1 << 10, 1], False],
        "that shape": ["node", [[1 << 20], 1 << 10, 1 << 10], "127.0.0.1"],
        "size must be": ["group", 100, 1],
        "not allocated": ["fill", [0], 1],
        "GB of memory": ["require", 1 << 60],
        "cannot do": ["answer", ["cpu"]],
        "cannot do 7": 7,
    }
    with listening() as listener:
        async with kvflow.Engine() as engine:
            peer = await engine.link(listener.address)
            for complaint, request in refusals.items():
                await engine.send(peer, request)
                _, (outcome, text) = await engine.receive(timeout=WAIT_TIMEOUT)
                assert outcome == "error" and complaint in text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
async def test_no_child_is_left_behind(number):
    with running("--workloads", "barrier", "--rounds", "1000") as process:
        await eventually(lambda: len(descendants(process.pid)) == 4, every=0.05)  # two ends and two ranks
        family = descendants(process.pid)
        os.killpg(process.pid, number)
        status = process.wait(WAIT_TIMEOUT)
        if number == signal.SIGINT:
            assert (status, process.stderr.read()) == (130, "[1/2] tcp barrier x2\n")
            assert not any(map(alive, family))
        await eventually(lambda: not any(map(alive, family)))


def test_too_little_memory_is_refused():
    prelude = "from kvflow.cli import machine; machine.FreeMemory.free_nbytes = lambda _: 10**9"
    assert_fails(bench(prelude=prelude), r"needs 2\.\d+ GB of memory.*1\.00 GB available; use --quick")


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("--workloads paged,pigeon", 2, "'pigeon' is not among paged"),
        ("--transports ,", 2, "is not among tcp"),
        ("--rounds 0", 2, "from 1 to 1000"),
        ("--wait nan", 2, "seconds above 0"),
        ("--device xpu:0", 2, "is not cpu, cuda:N or npu:N"),
        ("--quick --device cuda:0", 1, "a GPU needs libcuda.so.1"),
        ("--peer localhost:port", 2, "needs a port"),
        ("--listen --peer localhost", 2, "not allowed with"),
        ("--listen 127.0.0.1:0 --json", 1, "--json is for the end that has --peer"),
        ("--listen 0.0.0.0:0", 1, "secret"),
        ("--quick --device npu:0", 1, "needs torch and torch_npu"),
    ],
)
def test_bad_arguments_are_explained(arguments, status, complaint, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('not in the base install')")
    (tmp_path / "libcuda.so.1").write_text("no library")
    done = bench(*arguments.split(), cwd=tmp_path, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr and "Traceback" not in done.stderr


def test_the_other_commands_do_not_import_it():
    program = "import sys, kvflow.cli; assert 'kvflow.cli.bench' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@on_npu
@pytest.mark.usefixtures("torch")
def test_it_runs_on_a_device(memory):
    acl.library()  # built once, here
    arguments = "--quick", "--workloads", "paged,store", "--json", "--device", f"npu:{real.device()}"
    done = bench(*arguments, env=torch_device.environment())
    document = document_of(done)
    assert "Traceback" not in done.stderr
    assert len(cases_of(document, "tcp")) == len(cases_of(document, "local")) == 4
    assert "host memory" in document["skipped"]["shared"]

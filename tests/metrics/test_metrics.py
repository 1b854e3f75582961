"""What Prometheus sees of engines, stores, registries and the servers. Proxies have tests of their own."""

import asyncio
import contextlib
import re
import select
import socket
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from limits.table import most
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support import (
    LARGE,
    WAIT_TIMEOUT,
    any_transport,
    both_sizes,
    both_ways,
    eventually,
    outcome,
    started,
    tcp_only,
)

import kvflow
from kvflow.metrics.families import FAMILIES


def total(text, name, **labels):
    """The sum of the samples that have these labels. No series may come twice."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert len({(sample.name, str(sample.labels)) for sample in samples}) == len(samples)
    named = [sample for sample in samples if sample.name == f"kvflow_{name}"]
    return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


class Scraper:
    def __init__(self, *sources):
        self.registry = CollectorRegistry()
        self.registry.register(kvflow.Metrics(*sources))

    def text(self):
        return generate_latest(self.registry).decode()

    def __call__(self, name, **labels):
        return total(self.text(), name, **labels)


def text_of(side):
    return Scraper(side.engine).text()


async def until_far(pair, name, value, **labels):
    await pair.far.run(lambda side: eventually(lambda: total(text_of(side), name, **labels) == value))


@both_ways
@both_sizes
async def test_both_ends_count_a_transfer(pair, way, transport):
    moved = [await pair.move(way, [0, 1], [2, 3]) for _ in range(3)]
    near, nbytes = Scraper(pair.engine), sum(each.nbytes for each in moved)
    labels = {"engine": "near", "operation": way, "transport": transport}
    assert near("transferred_bytes_total", **labels) == near("transferred_bytes_total") == nbytes
    assert near("transfer_seconds_sum", **labels) == pytest.approx(sum(each.seconds for each in moved))
    for bound in FAMILIES["transfer_seconds"].bounds:
        assert near("transfer_seconds_bucket", le=str(bound)) == sum(each.seconds <= bound for each in moved)
    assert near("transfer_seconds_count") == 3
    assert near("transfer_failures_total") == near("transfers_in_flight") == near("served_bytes_total") == 0
    assert near("links", transport=transport) == near("links") == 1
    # A pull on one host reads the source's pages, and tells it nothing.
    seen = (way, transport) != ("pull", "local")
    await until_far(pair, "served_transfers_total", 3 * seen, operation=way)
    await until_far(pair, "served_bytes_total", nbytes * seen)


@tcp_only
@pytest.mark.parametrize("block_nbytes", [LARGE])
async def test_a_fetch_that_times_out_cancels_its_transfer(lab):
    pair = await lab.pair(relayed=True)
    ticket = await pair.far.run(lambda side: side.engine.offer(side.cache.select(range(16))).ticket)
    pair.relay.inbound.pause(after=LARGE)
    with pytest.raises(kvflow.DeadlineError, match="moving the bytes: timed out after 1 s"):
        await pair.engine.fetch(ticket, pair.cache.select(range(16)), timeout=1)
    assert Scraper(pair.engine)("transfer_failures_total", cause="cancelled") == 1


@tcp_only
@pytest.mark.parametrize("block_nbytes", [LARGE])
async def test_failures_are_counted_once_by_their_cause(lab):
    pair = await lab.pair(relayed=True)
    near = Scraper(pair.engine)
    await pair.far.run(lambda side: side.engine.unregister(side.cache))
    assert isinstance(await outcome(pair.push([0], [0])), kvflow.NotFoundError)
    await until_far(pair, "served_failures_total", 1, operation="push", cause="not_found")
    await pair.far.freeze()
    assert isinstance(await outcome(pair.pull([0], [0], timeout=0.01)), kvflow.DeadlineError)
    cancelled, lost = await started(pair.pull([0], [0])), await started(pair.pull([1], [1]))
    assert near("transfers_in_flight") == 2
    cancelled.cancel()
    await outcome(cancelled)
    await pair.far.kill()
    await outcome(lost)
    await pair.peer.closed()
    assert isinstance(await outcome(pair.pull([0], [0])), kvflow.PeerLostError)
    causes = {"not_found": 1, "deadline": 1, "cancelled": 1, "peer_lost": 2}
    assert {cause: near("transfer_failures_total", cause=cause) for cause in causes} == causes
    assert near("transfer_failures_total") == 5 and near("links_ended_total") == 1
    assert near("transferred_bytes_total") == near("transfers_in_flight") == near("links") == 0


@any_transport
async def test_a_copy_that_is_refused_counts_unless_its_arguments_were_bad(lab):
    side = await lab.near()
    engine, blocks = side.engine, np.zeros((2, 8), np.uint8)
    one, twin = (engine.register_cache(name, [blocks]) for name in ("one", "twin"))
    with pytest.raises(kvflow.InvalidArgumentError, match="overlap"):
        await engine.copy_blocks(one, twin, [0], [0])
    assert Scraper(engine)("transfer_failures_total") == 0
    # Of the core's refusals, a grant that has gone is the simplest to bring about.
    engine._context.core.revoke(twin._grant)
    with pytest.raises(kvflow.NotFoundError):
        await engine.copy_blocks(one, twin, [0], [1])
    assert Scraper(engine)("transfer_failures_total", operation="copy", cause="not_found") == 1


@any_transport
async def test_blocks_are_held_until_their_hand_off_ends(lab):
    issuer, reader = await lab.near("issuer"), await lab.near("reader")
    ours, theirs, metrics = issuer.add_cache(), reader.add_cache(), Scraper(issuer.engine, reader.engine)
    fetched, declined, expiring = (issuer.engine.offer(ours.select(ids)) for ids in ([0, 1, 2], [3], [4, 5]))
    slot = issuer.engine.reserve(ours.select([6]))
    assert (metrics("blocks_held", kind="offer"), metrics("blocks_held", kind="reservation")) == (6, 1)
    assert metrics("handoffs_open", engine="issuer") == 4
    await reader.engine.fetch(fetched.ticket, theirs.select([0, 1, 2]))
    await fetched
    assert metrics("blocks_held") == 4
    await reader.engine.decline(declined.ticket)
    expiring.renew(0.001)
    await asyncio.gather(declined, expiring, slot.revoke())
    await outcome(reader.engine.fetch(expiring.ticket, theirs.select([0, 1])))
    assert metrics("blocks_held") == metrics("handoffs_open") == 0
    for kind, ending in zip(
        ["offer"] * 3 + ["reservation"], ["done", "declined", "expired", "revoked"], strict=True
    ):
        assert metrics("handoffs_total", kind=kind, outcome=ending) == 1
    assert metrics("ticket_call_seconds_count", engine="reader", call="fetch") == 1
    assert metrics("ticket_call_failures_total", call="fetch", cause="expired") == 1


@any_transport
async def test_a_wrong_secret_is_counted_at_both_ends(lab):
    host, stranger = await lab.near("host", secret="one"), await lab.near("stranger", secret="other")
    metrics = Scraper(host.engine, stranger.engine)
    await outcome(stranger.engine.link(host.engine.address))
    assert metrics("connections_refused_total", engine="host", cause="access_denied") == 1
    assert metrics("link_failures_total", engine="stranger", cause="access_denied") == 1


async def test_a_store_counts_hits_puts_and_evictions():
    name = 'a "b"\n} 1\\ é'
    async with kvflow.Engine(name) as engine:
        async with kvflow.Store(engine, namespace=name, capacity="1MiB") as store:
            metrics, value = Scraper(store, engine), bytes(400 << 10)
            assert await store.batch_put(["a", "b", "c"], [value] * 3) == ["stored", "stored", "full"]
            assert [await store.put(key, value) for key in "ad"] == ["exists", "stored"]
            assert await store.batch_get(["a", "b"], [bytearray(value), bytearray(value)]) == [True, False]
            assert (await store.get("d"), await store.get("e")) == (value, None)
            assert await store.match_prefix(["a", "b", "d"]) == 1
            assert await store.exists(["a", "b", "d"]) == [True, False, True]
            assert isinstance(await outcome(store.batch_get(["a"], [bytearray(1)])), ValueError)
            for call, counts in {"get": [2, 2], "match_prefix": [1, 2], "exists": [2, 1]}.items():
                labels = {"engine": name, "namespace": name, "call": call}
                assert [metrics("store_lookups_total", **labels, result=r) for r in ("hit", "miss")] == counts
            assert [metrics("store_puts_total", result=r) for r in ("stored", "exists", "full")] == [3, 1, 1]
            assert [metrics("store_bytes_total", call=call) / len(value) for call in ("put", "get")] == [3, 2]
            assert metrics("store_call_seconds_count", call="get") == 3
            assert metrics("store_call_failures_total", call="get", cause="invalid_argument") == 1
            assert [metrics("node_lookups_total", call="read", result=r) for r in ("hit", "miss")] == [3, 1]
            assert (metrics("node_keys"), metrics("node_evictions_total"), metrics("store_nodes")) == (
                2,
                1,
                1,
            )
            assert (metrics("node_used_bytes"), metrics("node_capacity_bytes")) == (2 * len(value), 1 << 20)
        assert (metrics("node_keys"), metrics("node_evictions_total")) == (0, 1)


@any_transport
async def test_a_node_or_a_registry_that_fails_shows(fleet):
    node, (store, near) = await fleet.node(), await fleet.client()
    metrics = Scraper(store, fleet.registry)
    assert (metrics("registry_members"), metrics("registry_entries"), metrics("registry_in_touch")) == (
        2,
        3,
        1,
    )
    await fleet.registry.close()
    await eventually(lambda: metrics("registry_in_touch") == 0)
    await node.kill()
    assert await store.put("key", b"value") == "failed"
    assert metrics("store_visit_failures_total", engine=near.engine.name, cause="peer_lost") == 1


def copy_once(engine, nbytes):
    cache = engine.register_cache("kv", [np.zeros((2, nbytes), "uint8")])
    return engine.copy_blocks(cache, cache, [0], [1])


def test_one_collector_shows_whatever_runs_and_adds_up_namesakes():
    metrics = Scraper()
    with kvflow.blocking.Engine("twin") as first, kvflow.blocking.Engine("twin") as second:
        copy_once(first, 100)
        copy_once(second, 20)
        with kvflow.blocking.Engine("other") as third, kvflow.blocking.Store(third, capacity="1MiB") as store:
            assert metrics("transferred_bytes_total", engine="twin", operation="copy") == 120
            assert metrics("node_capacity_bytes", engine="other") == Scraper(store)("node_capacity_bytes") > 0
            assert Scraper(first, first)("transferred_bytes_total") == 100
        assert 'engine="other"' not in metrics.text()
    with pytest.raises(ValueError, match="Duplicated"):
        metrics.registry.register(kvflow.Metrics())
    with pytest.raises(kvflow.InvalidArgumentError, match="not a list"):
        kvflow.Metrics([first])


@tcp_only
async def test_a_thread_scrapes_what_was_served_while_the_loop_is_blocked(lab):
    side = await lab.near()
    side.add_cache()
    metrics = Scraper(side.engine)
    with kvflow.blocking.Engine() as puller:
        remote = await asyncio.to_thread(lambda: puller.link(side.engine.address).cache("kv"))
        cache = puller.register_cache("kv", side.pool.layers)
        nbytes = puller.pull_blocks(remote, cache, [0], [1]).nbytes
        with ThreadPoolExecutor(1) as thread:  # The source counts just after it has answered.
            thread.submit(asyncio.run, eventually(lambda: metrics("served_bytes_total"))).result(WAIT_TIMEOUT)
        assert metrics("served_bytes_total") == nbytes


async def test_counts_never_fall_while_engines_start_work_and_close():
    engines = [kvflow.Engine("churn") for _ in range(20)]
    given, running, seen, done = Scraper(*engines), Scraper(), [], threading.Event()

    def scrape():
        while not done.is_set():
            running.text()
            seen.append(given("transferred_bytes_total"))

    scraping = asyncio.create_task(asyncio.to_thread(scrape))
    try:
        await eventually(lambda: seen)
        for engine in engines:
            async with engine, kvflow.Store(engine, capacity="1MiB") as store:
                await copy_once(engine, 1000)
                await store.put("key", bytes(24))
        await eventually(lambda: seen[-1] == 20 * 1024)
    finally:
        done.set()
        await scraping
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 20 * 1024)


def test_nothing_heavy_is_imported_until_it_is_used():
    program = """
import contextlib, sys, kvflow.cli
with kvflow.blocking.Engine() as engine, contextlib.suppress(SystemExit):
    kvflow.Metrics(engine)
    kvflow.cli.main(["--help"])
sys.exit(sorted({"prometheus_client", "aiohttp", "torch"} & sys.modules.keys()) or 0)
"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)


def test_the_manual_lists_every_metric_with_its_labels():
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    listed = re.findall(r"^\| `(\w+)` \| (counter|gauge|histogram) \|([^|]*)\|", page, re.M)
    assert [(name, kind, tuple(labels.replace(",", " ").split())) for name, kind, labels in listed] == [
        (name + "_total" * (kind == "counter"), kind, tuple(label for label in labels if label != "engine"))
        for name, (kind, labels, *_) in FAMILIES.items()
    ]


def test_native_code_and_python_name_causes_alike():
    source = (Path(__file__).parents[2] / "kvflow/_native/core/counters.cpp").read_text()
    native = re.findall(r'"(\w+)"', re.search(r"kCauseNames\[\] = \{(.*?)\}", source, re.S)[1])
    errors = [asyncio.CancelledError, *kvflow.errors._BY_CODE.values()]
    assert native == [kvflow.metrics.cause_of(error()) for error in errors]


@contextlib.contextmanager
def server(*words):
    """Give its first line, and a way to scrape it. It must end quietly."""
    command = [sys.executable, "-m", "kvflow", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            first = process.stdout.readline().strip()
            yield first, process.stdout.readline().removeprefix("Metrics at ").strip()
        finally:
            process.terminate()
        assert (process.communicate(timeout=WAIT_TIMEOUT), process.returncode) == (("", ""), 0)


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=WAIT_TIMEOUT
    ) as answer:
        return answer.read().decode()


def test_the_servers_serve_metrics_on_their_own_host(monkeypatch):
    monkeypatch.delenv("KVFLOW_SECRET", raising=False)
    with (
        server("registry", "--listen", "127.0.0.2:0", "--metrics-port", "0") as (url, of_registry),
        server("store", "--capacity", "2MiB", "--registry", url, "--metrics-port", "0") as (_, of_node),
        server("proxy", "--port", "0", "--registry", url, "--metrics-port", "127.0.0.3:0") as (
            front,
            of_proxy,
        ),
        kvflow.blocking.Engine(registry=url) as engine,
        kvflow.blocking.Store(engine) as store,
    ):
        hosts = [urllib.parse.urlsplit(each).hostname for each in (of_node, of_registry, of_proxy)]
        assert hosts == ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
        store.put("key", bytes(1000))
        with pytest.raises(urllib.error.HTTPError, match="503"):
            get(urllib.request.Request(f"{front}/v1/completions", b'{"prompt": "hi"}'))
        with socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(of_node).port)) as rude:
            rude.sendall(b"nonsense\r\n\r\n")
            rude.recv(1)
        assert total(get(of_node), "served_bytes_total", operation="push") == 1000
        assert total(get(of_registry), "registry_members") == 3
        assert total(get(of_proxy), "proxy_failures_total", cause="no_healthy_worker") == 1
        assert total(get(of_proxy), "proxy_bytes_total", direction="in") == 16
        assert "process_open_fds" in get(of_node)


def test_idle_connections_to_a_metrics_port_make_way_for_a_scrape():
    with (
        server("registry", "--listen", "127.0.0.1:0", "--metrics-port", "0") as (_, url),
        contextlib.ExitStack() as stack,
    ):
        address = "127.0.0.1", urllib.parse.urlsplit(url).port
        idle = []
        for _ in range(most("Connections to `--metrics-port`")):
            assert "kvflow_registry_members" in get(url)  # They are accepted in order.
            idle.append(stack.enter_context(socket.create_connection(address, WAIT_TIMEOUT)))
        assert "kvflow_registry_members" in get(url)
        assert select.select([idle[0], idle[-1]], [], [], 5)[0] == [idle[0]]  # Sooner than its time limit.
        assert idle[0].recv(1) == b""


@pytest.mark.parametrize(("port", "cause"), [(None, "already in use"), ("70000", "0 to 65535")])
def test_a_metrics_port_that_cannot_be_had_stops_the_server(port, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--listen", "127.0.0.1:0", "--metrics-port", port or str(taken.getsockname()[1])]
        command = [sys.executable, "-m", "kvflow", "registry", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=WAIT_TIMEOUT)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr

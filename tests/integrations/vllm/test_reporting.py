"""What the vLLM connector counts, logs and publishes."""

import logging
import pickle

import msgspec
import prometheus_client
import pytest

import kvflow
from kvflow._util.log import log
from kvflow.integrations.common import logs
from kvflow.integrations.common.stats import PrometheusMetrics, Stats

from . import queries
from .clients import lost
from .test_handoff import PROMPT, hand_over

BLOCK_NBYTES = 2 * 2 * 16 * 8 * 4  # Of the rig's two layers and two heads.


def tally(server):
    return {kind: (each.count, each.failures, each.nbytes) for kind, each in server.stats().transfers.items()}


def scrape(registry):
    return prometheus_client.generate_latest(registry).decode()


def metrics_in(registry, labelnames):
    def registered(kind):
        return lambda **fields: kind(registry=registry, **fields)

    return PrometheusMetrics(
        "vllm:", labelnames, *map(registered, (prometheus_client.Counter, prometheus_client.Histogram))
    )


@pytest.fixture
def options(rig):
    return {"store": True, "registry": rig.registry(), "lookup_timeout": 20}


def test_each_worker_counts_its_part_of_a_hand_off(rig):
    prefill, decode = rig.server(), rig.server(tp=2)
    hand_over(prefill, decode, local_tokens=16)
    assert tally(prefill) == {"handoff_send": (1, 0, 5 * BLOCK_NBYTES)}
    assert tally(decode) == {"handoff_load": (2, 0, 4 * BLOCK_NBYTES)}
    assert not decode.stats()


@pytest.mark.parametrize("fault", ["wrong address", "another model", "another prompt", "another connector"])
def test_a_hand_off_that_moves_nothing_is_a_failure_on_both_sides(rig, fault):
    prefill = rig.server(ttl=0.01)
    decode = rig.server(identity="other" if fault == "another model" else "model")
    computed, params = prefill.prefill(PROMPT[1:] if fault == "another prompt" else PROMPT)
    params = {"wrong address": lost(params), "another connector": {"do_remote_prefill": True}}.get(
        fault, params
    )
    prefill.release(computed)
    waiting = decode.queue(PROMPT, params)
    if decode.scheduler.matched_tokens(waiting, 0):
        assert decode.admit(waiting) and not decode.load(waiting)
    assert (tally(prefill), tally(decode)) == ({"handoff_send": (1, 1, 0)}, {"handoff_load": (1, 1, 0)})


def test_a_load_that_is_aborted_and_tickets_that_are_declined_are_no_failures(rig):
    prefill, decode = rig.server(), rig.server()
    aborted = decode.queue(PROMPT, rig.server().prefill(PROMPT)[1])
    decode.admit(aborted)
    decode.finish(aborted, "FINISHED_ABORTED")
    decode.load(aborted)
    computed, params = prefill.prefill(PROMPT[:33])
    assert decode.admit(decode.queue(PROMPT[:33], params), local_tokens=32) == 0
    prefill.release(computed)
    assert not prefill.stats() and not decode.stats()


def test_the_documented_query_gives_the_share_of_tokens_that_the_store_had(rig, options):
    first, second = rig.server(**options, store_capacity="1MiB"), rig.server(**options)
    for _ in range(2):
        first.release(first.prefill(PROMPT, params={})[0])
    assert tally(first) == {"store_save": (2, 0, 4 * BLOCK_NBYTES)}
    waiting = second.queue([*PROMPT, *range(70)])
    assert second.admit(waiting, local_tokens=16) == 48 and second.load(waiting)
    assert second.scheduler.is_handed_over(waiting) is False

    observe = metrics_in(registry := prometheus_client.CollectorRegistry(), ["engine"]).observer([0])
    before = scrape(registry)
    observe(stats := second.stats())
    query = queries.documented("vllm:kvflow_store_hit_tokens_total")
    assert queries.evaluate(query, before, scrape(registry)) == 48 / 128
    assert str(stats).startswith(
        "store_loads=1, store_load_failures=0, store_load_MB=0.006, store_load_mean_ms="
    )
    assert str(stats).endswith(", store_hit_percent=37.5")


def test_the_documented_query_for_a_stores_own_client():
    with kvflow.blocking.Engine() as engine, kvflow.blocking.Store(engine, capacity="1MiB") as store:
        (registry := prometheus_client.CollectorRegistry()).register(kvflow.Metrics(store))
        store.put("a", b"value")
        before = scrape(registry)
        store.match_prefix(["a", "b", "c", "d"])
        assert (
            queries.evaluate(queries.documented("kvflow_store_lookups_total"), before, scrape(registry))
            == 1 / 4
        )


@pytest.mark.parametrize("labels", [{}, {"model_name": 'a "name"\n', "engine": "0"}], ids=len)
def test_tallies_travel_merge_and_feed_the_metrics(labels):
    first, second = Stats(), Stats()
    first.record("store_load", 100, 0.002)
    second.record("store_load", 50, 0.2)
    second.record_failure("store_load")
    second.record_lookup(32, 0, failed=True)
    merged = pickle.loads(pickle.dumps(first)).merge(second)
    arrived = Stats.from_dict(msgspec.msgpack.decode(msgspec.msgpack.encode(merged.to_dict())))
    registry = prometheus_client.CollectorRegistry()
    metrics_in(registry, list(labels)).observer(list(labels.values()))(arrived)

    def value(name, **more):
        return registry.get_sample_value(f"vllm:kvflow_{name}", labels | more)

    names = "transfers_total", "transfer_failures_total", "transfer_bytes_total", "transfer_seconds_count"
    assert [value(name, kind="store_load") for name in names] == [3, 1, 150, 2]
    assert [value(name, kind="handoff_send") for name in names] == [0, 0, 0, 0]
    assert value("transfer_seconds_bucket", kind="store_load", le="0.1") == 1
    assert (value("store_queried_tokens_total"), value("store_lookup_failures_total")) == (32, 1)
    page = queries.PAGE.read_text()
    assert all(f"`{family.name}" in page for family in registry.collect())


def test_a_save_is_published_once_every_worker_has_stored_it(rig, options):
    server = rig.server(**options, tp=2, store_capacity="1MiB")
    made, _ = server.prefill(PROMPT, params={})
    assert not server.scheduler.saves.take_ended()
    server.release(made)
    assert server.scheduler.saves.take_ended() == [(made, 4)] and not server.scheduler.saves.take_ended()


def test_only_the_blocks_that_a_full_store_took_are_published(rig, options, caplog):
    server = rig.server(**options, store_capacity=2 * BLOCK_NBYTES)
    server.release(made := server.prefill(PROMPT, params={})[0])
    assert server.scheduler.saves.take_ended() == [(made, 2)]
    assert tally(server) == {"store_save": (1, 1, 0)} and "the store is full" in caplog.text
    assert server.admit(server.queue(PROMPT)) == 32


def test_records_take_the_engines_level_and_handlers_even_if_it_sets_them_later(monkeypatch, caplog):
    engine = logging.getLogger("an engine")
    monkeypatch.setattr(log, "parent", log.parent)
    monkeypatch.setattr(engine, "propagate", False)
    monkeypatch.setattr(engine, "handlers", [caplog.handler])
    log.info("before")
    logs.follow(engine)
    try:
        for level in "INFO", "ERROR":
            engine.setLevel(level)
            log.info("at %s", level)
    finally:
        engine.setLevel(logging.NOTSET)
    assert caplog.messages == ["at INFO"]

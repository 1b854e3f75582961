"""A vLLM server starts and serves without its registry and its store, and uses them when they are there."""

import contextlib
import queue
import socket

import pytest
from support import WAIT_TIMEOUT
from support.ports import holding_a_port

import kvflow
from kvflow.control.trust import Trust
from kvflow.proxy.fleet.discovery import member_of
from kvflow.registry import background

from .rig import until
from .test_handoff import HANDED, PROMPT, hand_over

LOST, BACK = "The store is out of reach", "The store is in use again"


@pytest.fixture
def address(rig, monkeypatch):
    """Where no registry listens yet, and none is waited for."""
    monkeypatch.setattr(background, "START_TIMEOUT", 0.05)
    with holding_a_port() as port:
        yield f"127.0.0.1:{port}"


def said(caplog, words):
    return [record.levelname for record in caplog.records if words in record.message]


def check_store_works(server, prompt=PROMPT):
    until(lambda: not any(half._store.outage for half in (server.scheduler, *server.workers)))
    server.release(server.prefill(prompt, params={})[0])
    waiting = server.queue(prompt)
    assert server.admit(waiting) == 64 and server.load(waiting) and server.holds(waiting, range(64))


@contextlib.contextmanager
def node_in(url):
    with (
        kvflow.blocking.Engine(listen="127.0.0.1:0", registry=url) as engine,
        kvflow.blocking.Store(engine, capacity="1MiB", drain_timeout=0) as store,
    ):
        yield engine, store


@pytest.mark.parametrize("fault", ["refuses", "is silent", "has no address"])
def test_the_store_and_the_announcement_begin_when_the_registry_does(
    rig, address, fault, monkeypatch, caplog
):
    caplog.set_level("INFO", "kvflow")
    url = f"tcp://{address.replace('127.0.0.1', 'registry.test') if fault == 'has no address' else address}"
    names, resolve = {}, socket.getaddrinfo

    def resolver(host, *arguments, **options):
        if host == "registry.test" and host not in names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(names.get(host, host), *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    with contextlib.ExitStack() as outage:
        if fault == "is silent":
            outage.enter_context(socket.create_server(("127.0.0.1", int(address.partition(":")[2]))))
        server = rig.server(store=True, store_capacity="1MiB", registry=url, announce="127.0.0.1:8000")
        waiting, arrived = hand_over(rig.server(), server)
        assert arrived and server.holds(waiting, HANDED)
        assert not server.prefill(PROMPT, params={})[0].held and server.admit(server.queue(PROMPT)) == 0
        stats = server.stats()
        assert (stats.lookup_failures, stats.transfers["store_save"].failures) == (1, 1)

    names["registry.test"] = "127.0.0.1"
    membership, views = member_of(rig.registry(address), Trust()), queue.Queue()
    check_store_works(server)
    try:
        rig.runner.run(membership.watch("workers/", lambda view: views.put(list(view.values()))))
        while {entry["role"] for entry in views.get(timeout=WAIT_TIMEOUT)} != {"prefill", "decode"}:
            pass
    finally:
        rig.runner.run(membership.close())
    assert (said(caplog, LOST), said(caplog, BACK)) == (["WARNING"], ["INFO"])


def test_a_registry_that_refuses_the_secret_stops_the_start(rig, monkeypatch):
    url = rig.registry()
    monkeypatch.setenv("KVFLOW_SECRET", "another")
    for options in {"store": True}, {"announce": "127.0.0.1:8000"}:
        with pytest.raises(kvflow.AccessDeniedError):
            rig.server(registry=url, **options)


def test_a_refusal_after_the_start_is_an_error_in_the_log_until_it_is_put_right(
    rig, address, monkeypatch, caplog
):
    monkeypatch.setattr(background, "_REFUSAL_DELAY", 0.01)
    server = rig.server(store=True, store_capacity="1MiB", registry=f"tcp://{address}")
    wrong = kvflow.Registry(address, secret="another")
    rig.runner.run(wrong.start())
    try:
        until(lambda: said(caplog, "the store cannot be used") == ["ERROR"] * 2)  # A scheduler and a worker.
    finally:
        rig.runner.run(wrong.close())
    rig.registry(address)
    check_store_works(server)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"registry": "htp://host"}, kvflow.InvalidArgumentError),
        ({"announce": "0.0.0.0:8000"}, kvflow.InvalidArgumentError),
        ({"store": True, "store_capacity": "1000TiB"}, kvflow.CapacityError),
    ],
    ids=["registry", "announce", "capacity"],
)
def test_a_wrong_setting_stops_the_start_while_the_registry_is_down(rig, address, options, error):
    with pytest.raises(error):
        rig.server(**{"registry": f"tcp://{address}"} | options)


def test_each_loss_of_the_nodes_is_logged_once_and_counted_for_every_request(rig, caplog):
    caplog.set_level("INFO", "kvflow")
    with contextlib.ExitStack() as nodes:
        nodes.enter_context(node_in(url := rig.registry()))
        server = rig.server(tp=2, store=True, registry=url)
        check_store_works(server)
    until(lambda: server.scheduler._store.outage)
    assert [server.admit(server.queue(PROMPT)) for _ in range(3)] == [0] * 3
    assert server.stats().lookup_failures == 3
    assert [record.levelname for record in caplog.records].count("WARNING") == len(said(caplog, LOST)) == 1
    with node_in(url):
        check_store_works(server)
        assert said(caplog, BACK) == ["INFO"]
    until(lambda: len(said(caplog, LOST)) == 2)


def test_a_node_that_is_listed_but_cannot_be_reached_is_a_loss_too(rig, caplog):
    caplog.set_level("INFO", "kvflow")
    url = rig.registry()
    with (
        holding_a_port() as port,
        kvflow.blocking.Engine(listen=(address := f"127.0.0.1:{port}"), registry=url) as engine,
        kvflow.blocking.Store(engine, capacity="1MiB"),
    ):
        engine.stop_listening()
        server = rig.server(store=True, registry=url, lookup_timeout=20)
        for _ in range(3):
            assert server.admit(server.queue(PROMPT)) == 0
            server.release(server.prefill(PROMPT, params={})[0])
        stats = server.stats()
        assert (stats.lookup_failures, stats.transfers["store_save"].failures) == (3, 3)
        assert said(caplog, LOST) == ["WARNING"] and len(said(caplog, "failed a call")) == 2
        engine.listen(address)

        def is_back():
            """Only a look-up finds that out."""
            server.scheduler.matched_tokens(server.queue(PROMPT), 0)
            server.step()
            return said(caplog, BACK) == ["INFO"]

        until(is_back)


def test_with_two_replicas_a_prefix_outlives_either_node(rig):
    for dying in range(2):
        url = rig.registry()
        with node_in(url) as first, node_in(url) as second:
            server = rig.server(store=True, registry=url, replicas=2, lookup_timeout=20)
            server.release(server.prefill(PROMPT, params={})[0])
            assert [store.stats()["keys"] for _, store in (first, second)] == [4, 4]
            (first, second)[dying][1].close()
            waiting = server.queue(PROMPT)
            assert server.admit(waiting) == 64 and server.load(waiting) and server.holds(waiting, range(64))

"""Lists of workers, as people write them."""

import argparse

import pytest

from kvflow import InvalidArgumentError
from kvflow.cli import proxy as command
from kvflow.proxy import Proxy
from kvflow.proxy.urls import parse_urls

LISTS = [
    "{0},{1}",
    "{0}, {1},",
    "{0};{1}",
    " {0}\n{1}\n",
    '"{0},{1}"',
    "'{0}' '{1}'",
    '["{0}", "{1}"]',
    "[{0}, {1}]",
    "http://{0}/v1,HTTP://{1}/v1/models",
]


def workers_of(*words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return [parse_urls(given) for given in command._workers(parser.parse_args(words))]


@pytest.mark.parametrize(
    "names", [("a:1", "b:2"), ("[::1]:1", "[fe80::1%eth0]:2"), ("10.0.0.1:1", "[::1]:2")]
)
@pytest.mark.parametrize("spelling", LISTS)
def test_a_list_is_read_alike_everywhere(names, spelling):
    text = spelling.format(*names)
    for urls in parse_urls(text), parse_urls([text]), *workers_of("--prefill", text, "--decode", text):
        assert tuple(url.name for url in urls) == names


async def test_the_api_and_the_admin_routes_take_lists_in_text(rig):
    await rig.workers(2, 2)
    prefill, decode = (", ".join(fake.name for fake in fakes) for fakes in (rig.prefills, rig.decodes))
    await rig.serve(prefill=prefill, decode=[], flow=" Pull")
    report = (await rig.post("/instances/add", {"type": "Decode", "instances": decode})).json
    assert ", ".join(report["current_prefill_instances"]) == prefill
    assert ", ".join(report["current_decode_instances"]) == decode


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ("a,b", ["a:1", "b:2"]),
        ("::1 [::2]", ["[::1]:1", "[::2]:2"]),
        ("[::1],[::2]", ["[::1]:1", "[::2]:2"]),
        ("http://a/, https://b", ["a:1", "https://b:2"]),
    ],
)
def test_hosts_and_ports_may_be_lists(hosts, expected):
    prefill, _ = workers_of("--prefiller-hosts", hosts, "--prefiller-ports", "1,2")
    assert [url.name for url in prefill] == expected


def test_bootstrap_ports_are_written_as_for_sglangs_router():
    prefill, _ = workers_of("--flow", "Transfer_ID", "--prefill", "a:1", "9", "--prefill", "b:2", "none")
    assert [(url.name, url.bootstrap_port) for url in prefill] == [("a:1", 9), ("b:2", None)]
    with pytest.raises(InvalidArgumentError, match="--flow bootstrap"):
        workers_of("--prefill", "a:1", "9")


@pytest.mark.parametrize("given", ["", " ", [""], b"a:1", {"a": 1}, None])
def test_what_names_no_worker_is_refused(given):
    with pytest.raises(InvalidArgumentError, match="expected 'host:port'"):
        Proxy(given)

"""What callers pass to kvflow's own API."""

import json
from types import SimpleNamespace
from urllib.parse import unquote

import kvflow
from kvflow import DeviceError
from kvflow._util.sizes import nbytes_of
from kvflow.control.address import parse_address
from kvflow.engine.handoff.tickets import parse_ticket
from kvflow.integrations.vllm.transfer_params import TransferParams
from kvflow.memory.devices import device_at
from kvflow.memory.dtypes import dtype_of
from kvflow.memory.layout import Layout, name_dimensions, parse_axes
from kvflow.proxy import urls
from kvflow.registry import urls as registry_urls
from kvflow.store.formats import Origin, described, format_of

from .target import check_usable, json_case, never_refused, text_case

ENDPOINT = "0123456789abcdef@[::1]:26000"


@text_case("10.0.0.1:80", " tcp://Node-1.example.:26000/", "[fe80::1%eth0]:1", ":0", "*:1", "host")
def address(text):
    check_usable(parse_address(text, default_port=7))


@text_case(f"kvflow:{ENDPOINT}/job%201", f"kvflow:{'0' * 16}@/!{'a' * 24}\n")
def ticket(text):
    if address := parse_ticket(text).address:
        check_usable(address)


@text_case(f"{ENDPOINT}\0a key/with ü", f"{'f' * 16}@\0!")
def endpoint_and_key(text):
    endpoint, _, key = text.partition("\0")
    made = kvflow.ticket(endpoint, key)
    with never_refused():
        parsed = parse_ticket(made)
    assert unquote(parsed.key.decode()) == key and parsed.incarnation == endpoint[:16]


@text_case("tcp://a:1", "a:1", "etcd://u:p%40ss@a:1,[::1]:2/x%20y/", "etcds://a:1?ca=/ca&cert=c&key=k")
def registry_url(text):
    url = registry_urls.parse_url(text)
    if isinstance(url, registry_urls.EtcdUrl):
        for endpoint in url.endpoints:
            check_usable(endpoint)
        url.prefix.encode()
    else:
        check_usable(url)


@text_case("a:8000", "https://Host/base/v1/chat/completions/", "http://0.0.0.0:1/?bootstrap_port=8998")
def worker_url(text):
    url = urls.parse_url(text)
    check_usable(url.address)
    with never_refused():
        assert urls.parse_url(f"{url}/v1") == url._replace(bootstrap_port=None, weights="", many=False)


@text_case("4GiB", " 1_000.5 kb", "7", "2T")
def size(text):
    nbytes = nbytes_of(text, "a size")
    with never_refused():
        assert nbytes >= 0 and nbytes_of(nbytes, "a size") == nbytes


@text_case("kv block token head dim", "block, ...")
def axes(text):
    names = parse_axes(text)
    with never_refused():
        assert parse_axes(" ".join(names)) == names
    assert len(name_dimensions(names, 5)) == 5


@text_case("torch.bfloat16", "fp16", "<u4")
def dtype(text):
    element = dtype_of(text)
    with never_refused():
        assert element.nbytes > 0 and dtype_of(element.name) == element


@text_case("cpu", "npu:3", raises=(DeviceError,))
def device(text):
    assert device_at(0, text).index >= -1


@text_case("mlx5_0, mlx5_1:2")
def rdma_devices(text):
    options = kvflow.RdmaOptions(devices=text)
    with never_refused():
        assert kvflow.RdmaOptions(devices=options.devices) == options


@json_case(["block head ...", [0, 2, 4], "tag", [["a", [["float16", [2, 8]]]]]])
def layout(value):
    parsed = Layout.parse(value)
    with never_refused():
        assert Layout.parse(json.loads(json.dumps(parsed))) == parsed
        str(parsed)
        stored = format_of(parsed, Origin())
        assert described(stored.id, stored.description).layout == stored.layout


@json_case(TransferParams([f"kvflow:{ENDPOINT}/a"], "digest", [16]).encode(), raises=())
def vllm_receipt(params):
    def read(params):
        return TransferParams.of(SimpleNamespace(kv_transfer_params=params, request_id="a"))

    if receipt := read(params):
        assert read(receipt.encode()) == receipt

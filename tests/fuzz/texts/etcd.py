"""What etcd's JSON gateway replies."""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

from kvflow import KVFlowError
from kvflow.registry import urls as registry_urls
from kvflow.registry.etcd import _EtcdSession, _Lease
from kvflow.registry.gateway import Gateway
from kvflow.registry.view import CachedView

from .target import TARGET


def etcd_replies(_):
    header, entry = {"header": {"revision": "2"}}, {"key": "L2svYQ==", "value": "AQ==", "mod_revision": "3"}
    events = {"result": header | {"events": [{"kv": entry}, {"type": "DELETE", "kv": entry}]}}
    replies = [header | {"token": "t"}, header | {"ID": "7"}, header, {"result": header | {"TTL": "5"}}]
    return [json.dumps([*replies, header | {"succeeded": True}, header | {"kvs": [entry]}, events]).encode()]


@TARGET.case(etcd_replies, raises=[KVFlowError])
async def etcds_replies(_, data):
    try:
        replies = iter([json.dumps(reply).encode() for reply in json.loads(data)])
    except (ValueError, TypeError, RecursionError):
        replies = iter(data.split(b"\n"))

    @contextlib.asynccontextmanager
    async def post(*_):
        async def lines():
            for reply in replies:
                yield reply + b"\n"

        async def read():
            return next(replies, b"")

        yield SimpleNamespace(status=200, read=read, content=SimpleNamespace(iter_any=lines))

    url = registry_urls.parse_url("etcd://user:password@etcd.invalid:1/k")
    with mock.patch("aiohttp.ClientSession", dict), mock.patch("aiohttp.TCPConnector", dict):
        gateway = Gateway(url, url.endpoints[0], None, 600)
    gateway._post, gateway.repeat = post, mock.AsyncMock(return_value=mock.Mock())
    session, view = _EtcdSession(gateway, url.prefix, _Lease(5)), CachedView("", 600)
    await gateway.log_in()
    assert isinstance(gateway._token, str | None)
    await session.put("a", b"\1")
    await session.renew()
    await session.delete("a")
    session._watches[""] = SimpleNamespace()
    try:
        await session._follow(view)
    finally:
        view.pause_expiry()

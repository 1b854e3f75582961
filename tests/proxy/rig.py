"""A proxy with its fake workers and a client, all on real sockets."""

import asyncio
import contextlib
import json
import socket
import sys
from typing import NamedTuple

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import WAIT_TIMEOUT, eventually
from yarl import URL

import kvflow
from kvflow.proxy import Proxy

from .fakes import Caches, Decode, Prefill

FLOWS = ["pull", "transfer-id", "layerwise", "bootstrap"]
every_flow = pytest.mark.parametrize("flow", FLOWS)
vllms_flows = pytest.mark.parametrize("flow", FLOWS[:3])
streaming_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])

COMPLETIONS = "/v1/completions"


def only(flow):
    return pytest.mark.parametrize("flow", [flow])


class Reply(NamedTuple):
    status: int
    headers: dict
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def events(self):
        *events, done, rest = self.raw.decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]

    @property
    def parts(self):
        assert self.status == 200, self.raw
        return self.events if "event-stream" in self.headers["Content-Type"] else [self.json]

    @property
    def texts(self):
        texts = {}
        for choice in (choice for part in self.parts for choice in part["choices"]):
            texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
        return [texts[index] for index in range(len(texts))]

    @property
    def error(self):
        """The status and code of one of the proxy's own errors."""
        assert self.headers["Content-Type"].startswith("application/json")
        assert self.json["error"].keys() == {"message", "type", "param", "code"}
        return self.status, self.json["error"]["code"]


class Rig:
    def __init__(self, flow, stack):
        self.flow = flow
        self.stack = stack
        self.host = "127.0.0.1"
        self.complaints = []
        self.queries = 0
        self.ranks = 2  # That a bootstrap server lists.
        self.callbacks_each = 1
        self.callbacks = []
        self.prefills, self.decodes = [], []
        self._meetings = {}

    async def open(self):
        connector = aiohttp.TCPConnector(limit=0)
        self.client = await self.stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        self.stack.push_async_callback(lambda: asyncio.gather(*self.callbacks, return_exceptions=True))

    async def workers(self, prefills=1, decodes=1):
        if self.flow == "pull" and not self.prefills:
            engines = kvflow.Engine(listen=(self.host, 0)), kvflow.Engine()
            self.caches = Caches(*[await self.stack.enter_async_context(engine) for engine in engines])
        for fakes, kind, count in ((self.prefills, Prefill, prefills), (self.decodes, Decode, decodes)):
            for _ in range(count):
                fakes.append(await kind(self).start())
                self.stack.push_async_callback(fakes[-1].stop)
        return self.prefills[0], self.decodes[0]

    def options(self, **options):
        """Each fake prefill is its own bootstrap server."""
        prefill = [f"{fake.url}?bootstrap_port={fake.address.port}" for fake in self.prefills]
        given = {"prefill": prefill, "decode": [fake.url for fake in self.decodes], "flow": self.flow}
        return given | {"health_interval": 600, "drain_timeout": 0} | options

    def make(self, **options):
        return Proxy(**self.options(**options))

    async def start(self, prefills=1, decodes=1, *, listen=None, **options):
        """Start workers and a proxy, and give the first prefill and the first decode."""
        firsts = await self.workers(prefills, decodes)
        await self.serve(listen=listen, **options)
        for fake in self.prefills + self.decodes:
            fake.listings.clear()
        return firsts

    async def serve(self, *, listen=None, **options):
        self.proxy = self.make(**options)
        self.url = await self.stack.enter_async_context(self.proxy.serve(listen or (self.host, 0)))

    async def command(self, *words, **options):
        """Run `kvflow proxy`, and use that one."""
        command = [sys.executable, "-m", "kvflow", "proxy", "--port", "0", *map(str, words)]
        process = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=-1, **options)

        async def stop():
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

        self.stack.push_async_callback(stop)
        self.url = (await process.stdout.readline()).decode().strip()
        return process

    def meeting(self, key):
        """Where prefill leaves the KV for decode."""
        if key not in self._meetings or self._meetings[key].cancelled():
            self._meetings[key] = asyncio.get_running_loop().create_future()
        return self._meetings[key]

    def call_back(self, url, body):
        self.callbacks.append(asyncio.create_task(self.request("POST", url, json=body)))

    async def request(self, method, route, **options):
        async with self.client.request(
            method, route if "://" in route else self.url + route, **options
        ) as got:
            return Reply(got.status, got.headers, await got.read())

    async def get(self, route, **options):
        return await self.request("GET", route, **options)

    async def post(self, route, body, **options):
        return await self.request("POST", route, json=body, **options)

    async def complete(self, prompt="hello", *, headers=None, **fields):
        return await self.post(COMPLETIONS, {"model": "m", "prompt": prompt, **fields}, headers=headers)

    async def dial(self, **fields):
        """Send a request on a socket of its own, with small buffers, and give the streams."""
        url, body = URL(self.url), json.dumps({"prompt": "hello", **fields}).encode()
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.stack.callback(writer.close)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body))
        writer.write(body)
        return reader, writer

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families((await self.get("/metrics")).raw.decode())
        samples = [sample for family in families for sample in family.samples]
        named = [sample for sample in samples if sample.name == f"kvflow_proxy_{name}"]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    async def until(self, name, value, **labels):
        async with asyncio.timeout(WAIT_TIMEOUT):
            while await self.metric(name, **labels) != value:
                await asyncio.sleep(0.002)

    async def outcomes(self):
        """How each offer ended. They would last ten minutes by themselves."""
        await eventually(lambda: all(offer.outcome for offer in self.caches.offers))
        return [offer.outcome for offer in self.caches.offers]

    async def settled(self):
        """Wait until nothing is in flight, in the proxy or in a worker, and no block is held."""
        await self.until("in_flight", 0)
        await self.until("worker_load", 0)
        await eventually(lambda: not any(fake.active for fake in self.prefills + self.decodes))
        if self.flow == "pull":
            await self.outcomes()

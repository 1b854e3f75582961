"""Clients that keep a fleet busy, and note each request and value that it loses. None of them retries."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import os
import random
import secrets
from collections import Counter
from unittest import mock

import aiohttp

import kvflow

from . import model
from .control_plane import NAMESPACE

PROXY = "http://kvflow-proxy:8000"
VALUE_NBYTES = 32 << 10

_CLIENTS = 3
_BATCH = 64


@contextlib.asynccontextmanager
async def repeating(*steps):
    """Take each step again and again. At the end, those that have begun are finished."""

    async def repeat(step):
        while going:
            await step()

    going = True
    async with asyncio.TaskGroup() as tasks:
        for step in steps:
            tasks.create_task(repeat(step))
        yield
        going = False


class Requests:
    """They go through the proxy's Service, on connections that are kept alive."""

    def __init__(self, http):
        self.answered, self.lost = 0, []
        self.steps, self.share_of_streams = [self.ask] * _CLIENTS, 0.7
        self._http, self._answers, self._random = http, model.answers(), random.Random(0)

    async def ask(self):
        prompt, expected = self._random.choice(self._answers)
        body = {
            "model": "/model",
            "prompt": prompt,
            "max_tokens": len(expected),
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": self._random.random() < self.share_of_streams,
            # With a new salt all of the KV has to be handed over. With the old one, the store may have it.
            "cache_salt": self._random.choice([secrets.token_hex(), "shared"]),
        }
        try:
            async with self._http.post("/v1/completions", json=body) as reply:
                text = await reply.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            self.lost.append(repr(error))
            return
        if reply.status == 200 and _tokens_in(text) == expected:
            self.answered += 1
        else:
            self.lost.append(f"{reply.status} {text[-400:]}")


def _tokens_in(text):
    parts = [line.removeprefix("data: ") for line in text.splitlines() if line and line != "data: [DONE]"]
    choices = [choice for part in parts for choice in json.loads(part).get("choices", ())]
    return [token for choice in choices for token in choice.get("token_ids") or ()]


@contextlib.asynccontextmanager
async def requests_to(cluster, url=PROXY):
    headers = {"Authorization": f"Bearer {(await cluster.secret('kvflow-keys'))['api-key']}"}
    async with aiohttp.ClientSession(url, headers=headers, timeout=aiohttp.ClientTimeout(120)) as http:
        yield Requests(http)


class Values:
    """Values in the fleet's store, whose bytes follow from their keys."""

    def __init__(self, store):
        self.reads, self.lost = 0, Counter()
        self.stored, self.watched = [], []
        self.steps = [self._read_and_add]
        self._store, self._numbers = store, itertools.count()

    async def add(self, count, *, replicas, watch):
        """Those that it is to `watch` are read all the time, and must never miss."""
        for at in range(0, count, _BATCH):
            keys = [f"value {next(self._numbers)}" for _ in range(min(_BATCH, count - at))]
            results = await self._store.batch_put(keys, list(map(_value_of, keys)), replicas=replicas)
            self.lost.update(f"put: {result}" for result in results if result != "stored")
            self.stored += keys
            self.watched += keys * watch

    async def read(self, keys):
        for at in range(0, len(keys), _BATCH):
            some = keys[at : at + _BATCH]
            into = [bytearray(VALUE_NBYTES) for _ in some]
            for key, hit, value in zip(some, await self._store.batch_get(some, into), into, strict=True):
                assert not hit or value == _value_of(key), key
                self.lost.update([key] * (not hit))
            self.reads += len(some)

    async def _read_and_add(self):
        await self.read(self.watched)
        await self.add(1, replicas=1, watch=True)
        await asyncio.sleep(0.4)  # A pace, which leaves the cores to the servers.


def _value_of(key):
    return hashlib.sha256(key.encode()).digest() * (VALUE_NBYTES // 32)


@contextlib.asynccontextmanager
async def values_in(cluster):
    """It joins the store with the files that the fleet's pods have, and they are kept up to date alike."""
    folder = cluster.pods("decode")[0].folder
    listing = await cluster.api.call("GET", f"/api/v1/namespaces/{NAMESPACE}/configmaps")
    [registry] = [each["data"]["REGISTRY"] for each in listing["items"] if "REGISTRY" in each["data"]]
    registry = registry.replace("/run/secrets/etcd", str(folder / "etcd-client"))
    with mock.patch.dict(os.environ, KVFLOW_SECRET_FILE=str(folder / "secret/secret")):
        async with (
            kvflow.Engine(registry=registry) as engine,
            kvflow.Store(engine, namespace="load") as store,
        ):
            yield Values(store)

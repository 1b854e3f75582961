"""Strict fake workers for every flow.

Prefill's "KV" is a hash of the prompt, and decode's text is made from the KV that reached it, so a hand-off
that goes astray shows in the answer. In the pull flow it travels by a real offer.
"""

import asyncio
import collections
import hashlib
import json
import re
import secrets
from typing import NamedTuple

import numpy as np
from aiohttp import web

from kvflow.control.address import Address

BLOCKS = 1024
TOKENS = 4
GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")


class Seen(NamedTuple):
    target: str
    headers: dict
    raw: bytes
    body: dict


def kv_of(prompt):
    return hashlib.sha256(json.dumps(prompt).encode()).digest()


def words(kv, seed=None):
    return [f"{kv[index]:02x}{seed or ''} " for index in range(TOKENS)]


def text_for(prompt, seed=None):
    return "".join(words(kv_of(prompt), seed))


def prompt_of(body):
    if ids := body.get("kv_transfer_params", {}).get("prompt_token_ids"):
        return ids
    prompt = next(body[name] for name in ("messages", "prompt", "text", "input_ids") if name in body)
    return (
        prompt[0] if "prompt" in body and isinstance(prompt[0], str | list) and len(prompt) == 1 else prompt
    )


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


async def stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    return response


def answers(status):
    async def act(request, body):
        return web.json_response({"error": {"message": f"said {status}"}}, status=status)

    return act


async def hangs(request, body):
    await asyncio.Event().wait()


def streams(*chunks, then=None):
    async def act(request, body):
        response = await stream(request)
        for chunk in chunks:
            await response.write(chunk)
        if then:
            await then(request, body)
        return response

    return act


async def dies(request, body):
    request.transport.close()
    await hangs(request, body)


class Fake:
    """`script` holds what to do with the next requests, in place of `work`. `always` follows it."""

    def __init__(self, rig):
        self.rig = rig
        self.seen = []
        self.script = collections.deque()
        self.always = self.work
        self.health = 200
        self.models = 200
        self.cards = [{"id": "m"}]
        self.info = {}  # What other routes answer to a GET: text, or a value for JSON.
        self.asked = collections.Counter()
        self.aborts = []
        self.checks = 0
        self.active = 0
        self.detokenize = None
        self.listings = []
        self.resets = []
        self.reset_works = True
        self.address = Address(rig.host, 0)
        self.engine_id = secrets.token_hex(4)
        self._runner = None

    @property
    def name(self):
        return str(self.address)

    @property
    def url(self):
        return f"http://{self.address}"

    async def start(self, tls=None):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{route:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, *self.address, backlog=1024, ssl_context=tls).start()
        self.address = Address(*self._runner.addresses[0][:2])
        return self

    async def stop(self):
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()

    async def _handle(self, request):
        sglang = self.rig.flow == "bootstrap"
        self.asked[request.path] += 1
        match request.method, request.path:
            case "GET", path if path == ("/ready" if sglang else "/health"):
                self.checks += 1
                return await hangs(request, None) if self.health is None else web.Response(status=self.health)
            case "GET", "/v1/models":
                self.listings.append(request.headers)
                cards = [card | {"owned_by": self.name} for card in self.cards]
                return web.json_response({"data": cards}, status=self.models or await hangs(request, None))
            case "GET", "/query":
                self.rig.queries += 1
                return web.json_response({rank: {"engine_id": f"{self.engine_id}-{rank}"} for rank in (0, 1)})
            case "POST", "/detokenize" if self.detokenize:
                return web.json_response({"prompt": self.detokenize((await request.json())["tokens"])})
            case "POST", "/detokenize":
                return web.Response(status=404)
            case "POST", "/reset_prefix_cache" if not sglang and self.reset_works is not None:
                self.resets.append(request.query_string)
                return web.json_response({"success": self.reset_works})
            case "POST", "/flush_cache" if sglang:
                self.resets.append(request.query_string)
                return web.Response(status=200 if self.reset_works else 400)
            case "POST", "/abort_request" if sglang:
                self.aborts.append(await request.json())
                return web.Response()
            case "POST", "/reset_prefix_cache":
                return web.Response(status=404)
            case ("GET" | "DELETE", path) | ("POST", path) if request.method != "POST" or path in self.info:
                if (info := self.info.get(path)) is None:
                    assert path != "/health", "SGLang's /health is a forward pass"
                    return web.json_response({"error": {"message": "no such thing"}}, status=404)
                self.seen += [Seen(request.raw_path, request.headers, await request.read(), None)] * (
                    request.method == "POST"
                )
                return web.Response(text=info) if isinstance(info, str) else web.json_response(info)
        self.active += 1
        try:
            raw = await request.read()
            assert request.content_type == "application/json"
            assert request.path in (*GENERATING, "/generate")
            body = json.loads(raw)
            self.seen.append(Seen(request.raw_path, request.headers, raw, body))
            if "model" in body and body["model"] not in [card["id"] for card in self.cards]:
                return await answers(404)(request, body)
            return await (self.script.popleft() if self.script else self.always)(request, body)
        except ConnectionError:  # It wrote before it saw the proxy hang up.
            return web.Response()
        except (AssertionError, LookupError) as error:
            self.rig.complaints.append(error)
            raise
        finally:
            self.active -= 1

    def check_one_sequence(self, body):
        assert body.get("n", 1) == 1
        assert "prompt" not in body or isinstance(prompt_of(body), str) or isinstance(prompt_of(body)[0], int)


class Prefill(Fake):
    async def work(self, request, body):
        self.check_one_sequence(body)
        if self.rig.flow == "bootstrap":
            return await self._bootstrap(request, body)
        if body.get("min_tokens", 0) > body["max_tokens"] or "stream_options" in body:
            return await answers(400)(request, body)
        assert (body["stream"], body["max_tokens"], body.get("max_completion_tokens", 1)) == (False, 1, 1)
        params, kv, reply = body["kv_transfer_params"], kv_of(prompt_of(body)), {"choices": [{"text": "P"}]}
        assert (params["do_remote_decode"], params["do_remote_prefill"]) == (True, False)
        if self.rig.flow == "pull":
            assert {name for name in params if params[name]} <= {"do_remote_decode", "prompt_token_ids"}
            if request.transport.is_closing():  # It has seen its client leave, and aborts.
                await hangs(request, body)
            reply["kv_transfer_params"] = self.rig.caches.offer(kv)
        elif self.rig.flow == "transfer-id":
            engine_id = f"{self.engine_id}-{request.headers['X-data-parallel-rank']}"
            self.rig.meeting((self.url, engine_id, params["transfer_id"])).set_result(kv)
        else:
            assert params["request_id"] == engine_request_id(request)
            self.rig.meeting((params["remote_engine_id"], *params["remote_block_ids"])).set_result(kv)
        return web.json_response(reply)

    async def _bootstrap(self, request, body):
        for (host, port, room), prompt in rooms_of(body):
            assert f"{host}:{port}" == self.name and 0 <= room < 1 << 63
            self.rig.meeting((host, port, room)).set_result(kv_of(prompt))
        return await generated(request, body, [{"meta_info": logprobs(p)} for _, p in rooms_of(body)])


class Decode(Fake):
    async def work(self, request, body):
        self.check_one_sequence(body)
        if request.path == "/generate":
            texts = ["".join(words(await self.rig.meeting(room))) for room, _ in rooms_of(body)]
            return await generated(request, body, [{"text": t, "meta_info": logprobs("D")} for t in texts])
        response = await stream(request) if body.get("stream") else None
        said = words(await self.receive(request, body), body.get("seed"))
        head = {"id": engine_request_id(request), "object": "completion"}
        usage = {"prompt_tokens": 7, "completion_tokens": TOKENS, "total_tokens": 7 + TOKENS}
        usage["prompt_tokens_details"] = {"cached_tokens": 6}
        if not response:
            return web.json_response(
                head | {"choices": [{"index": 0, "text": "".join(said)}], "usage": usage}
            )
        for word in said:
            await response.write(event(head | {"choices": [{"index": 0, "text": word}]}))
        if body.get("stream_options", {}).get("include_usage"):
            await response.write(event(head | {"choices": [], "usage": usage}))
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def receive(self, request, body):
        if self.rig.flow == "bootstrap":
            assert body.get("kv_transfer_params", {}).keys() <= {"prompt_token_ids"}
            return await self.rig.meeting(rooms_of(body)[0][0])
        params = body["kv_transfer_params"]
        assert (params["do_remote_decode"], params["do_remote_prefill"]) == (False, True)
        if self.rig.flow == "pull":
            return await self.rig.caches.fetch(params)
        if self.rig.flow == "transfer-id":
            names = ("remote_bootstrap_addr", "remote_engine_id", "transfer_id")
            return await self.rig.meeting(tuple(params[name] for name in names))
        assert re.fullmatch(r"http://.*/v1/metaserver", params["metaserver"])
        block = secrets.randbits(40)
        callback = {"request_id": engine_request_id(request), "remote_engine_id": self.engine_id}
        callback |= {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": [block]}
        for _ in range(self.rig.callbacks_each):
            self.rig.call_back(params["metaserver"], callback)
        return await self.rig.meeting((self.engine_id, block))


def engine_request_id(request):
    given = request.headers["X-Request-Id"]
    return f"chatcmpl-{given}" if "chat" in request.path else f"cmpl-{given}-0"


def rooms_of(body):
    room, prompt = (body["bootstrap_host"], body["bootstrap_port"], body["bootstrap_room"]), prompt_of(body)
    if "messages" in body or isinstance(prompt, str) or isinstance(prompt[0], int):
        return [(room, prompt)]
    return list(zip(zip(*room, strict=True), prompt, strict=True))


def logprobs(mark):
    return {"input_token_logprobs": [[-1.5, mark]]}


async def generated(request, body, items):
    if body.get("stream"):
        events = [event(item | {"index": index}) for index, item in enumerate(items)]
        return await streams(*events, b"data: [DONE]\n\n")(request, body)
    return web.json_response(items if isinstance(body["bootstrap_room"], list) else items[0])


class Caches:
    """Prefill's and decode's engines. A block is used once."""

    def __init__(self, issuer, reader):
        self.issuer, self.reader = issuer, reader
        self.computed, self.received = np.zeros((BLOCKS, 32), "uint8"), np.zeros((BLOCKS, 32), "uint8")
        self._theirs = issuer.register_cache("kv", [self.computed], axes="block dim")
        self._ours = reader.register_cache("kv", [self.received], axes="block dim")
        self.offers = []

    def offer(self, kv):
        block = len(self.offers)
        self.computed[block] = list(kv)
        self.offers.append(self.issuer.offer(self._theirs.select([block]), ttl=600))
        handoff = {"do_remote_prefill": True, "do_remote_decode": False, "block": block}
        return handoff | {"kvflow_tickets": [self.offers[-1].ticket]}

    async def fetch(self, params):
        await self.reader.fetch(params["kvflow_tickets"], self._ours.select([params["block"]]))
        return self.received[params["block"]].tobytes()

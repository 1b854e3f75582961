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
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATING = ("/v1/completions", "/v1/chat/completions", RESPONSES, MESSAGES)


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
    prompt = next(body[name] for name in ("messages", "prompt", "text", "input_ids", "input") if name in body)
    return (
        prompt[0] if "prompt" in body and isinstance(prompt[0], str | list) and len(prompt) == 1 else prompt
    )


def event(value):
    return f"data: {json.dumps(value)}\n\n".encode()


def named(kind, **fields):
    return f"event: {kind}\n".encode() + event({"type": kind} | fields)


def usage_of(route, cached):
    """Of a prompt of 7 tokens."""
    if route == MESSAGES:
        return {"input_tokens": 7 - cached, "cache_read_input_tokens": cached, "output_tokens": TOKENS}
    prompt, answer = (
        ("input_tokens", "output_tokens") if route == RESPONSES else ("prompt_tokens", "completion_tokens")
    )
    return {
        prompt: 7,
        answer: TOKENS,
        "total_tokens": 7 + TOKENS,
        f"{prompt}_details": {"cached_tokens": cached},
    }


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

    def __init__(self, rig, address=None):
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
        self.address = address or Address(rig.host, 0)
        self.engine_id = secrets.token_hex(4)
        self._runner = None

    @property
    def name(self):
        return str(self.address)

    @property
    def url(self):
        return f"http://{self.address}"

    def has(self, ranks=1, cache_tokens=1 << 20, path=None, version=None):
        """Say so, where its engine would."""
        self.info["/server_info"] = {"dp_size": ranks, "max_total_num_tokens": cache_tokens}
        self.info["/model_info"] = {"model_path": path, "weight_version": version}
        self.info["/weight_info"] = {"weight_version": version}
        lines = [f'vllm:num_requests_running{{engine="{rank}",model_name="m"}} 0.0' for rank in range(ranks)]
        lines.append(f'vllm:cache_config_info{{block_size="16",kv_cache_size_tokens="{cache_tokens}"}} 1.0')
        self.info["/metrics"] = "\n".join(lines)
        self.cards[0]["root"] = self.cards[0]["id"] if self.rig.flow == "bootstrap" else path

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
                return web.json_response(
                    {rank: {"engine_id": f"{self.engine_id}-{rank}"} for rank in range(self.rig.ranks)}
                )
            case "POST", "/detokenize" if self.detokenize:
                return web.json_response({"prompt": self.detokenize((await request.json())["tokens"])})
            case "POST", "/detokenize" if "/detokenize" not in self.info:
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
            case "POST", path if path in self.info:
                self.seen.append(Seen(request.raw_path, request.headers, await request.read(), None))
                return web.json_response(self.info[path])
            case "GET", path if path in self.info:
                info = self.info[path]
                return web.Response(text=info) if isinstance(info, str) else web.json_response(info)
            case "GET", _:
                return await answers(404)(request, None)
        self.active += 1
        try:
            raw = await request.read()
            assert request.content_type == "application/json"
            assert request.path in (*GENERATING, "/generate")
            body = json.loads(raw)
            self.seen.append(Seen(request.raw_path, request.headers, raw, body))
            # SGLang answers to any name.
            if not sglang and "model" in body and body["model"] not in [card["id"] for card in self.cards]:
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
    cached = None  # The tokens that its usage says were cached, if it has one.

    async def work(self, request, body):
        self.check_one_sequence(body)
        reply = {"choices": [{"text": "P"}]}
        reply |= {} if self.cached is None else {"usage": usage_of(request.path, self.cached)}
        if self.rig.flow == "bootstrap":
            return await self._bootstrap(request, body, reply)
        most = body["max_output_tokens" if request.path == RESPONSES else "max_tokens"]
        if body.get("min_tokens", 0) > most or "stream_options" in body:
            return await answers(400)(request, body)
        assert (body["stream"], most, body.get("max_completion_tokens", 1)) == (False, 1, 1)
        assert request.path != RESPONSES or not (body["store"] or body["background"])
        params, kv = body["kv_transfer_params"], kv_of(prompt_of(body))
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
            assert params["request_id"] == engine_request_id(request, body)
            self.rig.meeting((params["remote_engine_id"], *params["remote_block_ids"])).set_result(kv)
        return web.json_response(reply)

    async def _bootstrap(self, request, body, reply):
        for (host, port, room), prompt in rooms_of(body):
            assert f"{host}:{port}" == self.name and 0 <= room < 1 << 63
            self.rig.meeting((host, port, room)).set_result(kv_of(prompt))
        return await generated(request, body, [reply | {"meta_info": logprobs(p)} for _, p in rooms_of(body)])


class Decode(Fake):
    prefills_alone = False

    async def work(self, request, body):
        self.check_one_sequence(body)
        if request.path == "/generate":
            texts = ["".join(words(await self.rig.meeting(room))) for room, _ in rooms_of(body)]
            return await generated(request, body, [{"text": t, "meta_info": logprobs("D")} for t in texts])
        if request.path in (RESPONSES, MESSAGES):
            return await (self._respond if request.path == RESPONSES else self._message)(request, body)
        response = await stream(request) if body.get("stream") else None
        said = words(await self.receive(request, body), body.get("seed"))
        head = {"id": engine_request_id(request, body), "object": "completion"}
        usage = usage_of(request.path, 6)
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

    async def _respond(self, request, body):
        """As vLLM does, a stream begins before the KV has come."""
        previous = body.get("previous_response_id")
        if previous and f"{RESPONSES}/{previous}" not in self.info:
            return await answers(404)(request, body)
        whole = {"id": body.get("request_id", f"resp_{secrets.token_hex(8)}"), "error": None, "output": []}
        opening = named("response.created", response=whole, sequence_number=0)
        response = await streams(opening)(request, body) if body.get("stream") else None
        said = words(await self.receive(request, body))
        content = [{"type": "output_text", "text": "".join(said)}]
        whole |= {"output": [{"type": "message", "content": content}], "usage": usage_of(RESPONSES, 6)}
        self.info[f"{RESPONSES}/{whole['id']}"] = whole
        if not response:
            return web.json_response(whole)
        for number, word in enumerate(said, 1):
            await response.write(named("response.output_text.delta", delta=word, sequence_number=number))
        await response.write_eof(named("response.completed", response=whole, sequence_number=TOKENS + 1))
        return response

    async def _message(self, request, body):
        said, usage = words(await self.receive(request, body)), usage_of(MESSAGES, 6)
        whole = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
        if not body.get("stream"):
            return web.json_response(
                whole | {"content": [{"type": "text", "text": "".join(said)}], "usage": usage}
            )
        return await streams(
            named("message_start", message=whole | {"usage": {"input_tokens": 7, "output_tokens": 0}}),
            named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
            *(
                named("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
                for word in said
            ),
            named("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
            named("message_stop"),
        )(request, body)

    async def receive(self, request, body):
        if self.prefills_alone and not body.keys() & {"kv_transfer_params", "bootstrap_room"}:
            assert self.rig.flow != "bootstrap"
            return kv_of(prompt_of(body))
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
        callback = {"request_id": engine_request_id(request, body), "remote_engine_id": self.engine_id}
        callback |= {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": [block]}
        for _ in range(self.rig.callbacks_each):
            self.rig.call_back(params["metaserver"], callback)
        return await self.rig.meeting((self.engine_id, block))


def engine_request_id(request, body):
    given = request.headers["X-Request-Id"]
    if request.path == RESPONSES:
        return f"{body.get('request_id')}_0"
    return f"cmpl-{given}-0" if request.path == "/v1/completions" else f"chatcmpl-{given}"


def rooms_of(body):
    room, prompt = (body["bootstrap_host"], body["bootstrap_port"], body["bootstrap_room"]), prompt_of(body)
    if "messages" in body or "input" in body or isinstance(prompt, str) or isinstance(prompt[0], int):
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

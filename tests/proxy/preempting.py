"""A model on the fake workers that answers in vLLM's words, and is preempted as vllm-ascend's is.

Each token follows from all before it and from the KV that was handed over. Several tokens have the same
text, so a prompt that is tokenised again goes on differently.
"""

import asyncio
import collections
import hashlib
import itertools
import json

from aiohttp import web

from .fakes import engine_request_id, event, kv_of, prompt_of, stream

VOCABULARY = [f"{letter}{letter}.".encode() for letter in "abcdefghijklmnop"] * 4
HALVES = [len(VOCABULARY), len(VOCABULARY) + 1]
VOCABULARY += ["é".encode()[:1], "é".encode()[1:]]
CHAT_TOKENS = 20


class Model:
    def __init__(self, rig):
        self.cuts = collections.deque()  # After how many tokens each of the next requests is preempted.
        self.forced = {}  # Tokens, by their position in the first prompt's answer.
        self.takes_chats_as_ids = True
        self.drops_early_cuts = False  # As vLLM 0.27 does with one that comes before the first token.
        self.keeps_alive = False
        self.error = None  # An event that ends a stream that is cut, in the place of its finish reason.
        self.parser = lambda position, text, run: {"content": text}
        self.begun = asyncio.Event()  # The client has the answer's headers.
        self.runs = []  # The prompt and the answer of each, as tokens.
        self._numbers = itertools.count()
        for decode in rig.decodes:
            decode.always = lambda request, body, decode=decode: self._answer(decode, request, body)
            decode.detokenize = lambda ids: spell(ids, "replace")

    def _prompt(self, body):
        prompt = prompt_of(body if self.takes_chats_as_ids else body | {"kv_transfer_params": {}})
        return prompt if isinstance(prompt[0], int) else [byte % 16 for byte in kv_of(prompt)[:5]]

    def _generate(self, prompt, count, salt):
        tokens = list(prompt)
        for _ in range(count):
            drawn = hashlib.sha256(json.dumps([tokens, salt]).encode()).digest()[0] % 64
            tokens.append(self.forced.get(len(tokens) - 5, drawn))
        return tokens[len(prompt) :]

    async def _answer(self, decode, request, body):
        assert await decode.receive(request, body) == kv_of(prompt_of(body))
        run, chat, prompt = next(self._numbers), "messages" in body, self._prompt(body)
        most = body.get("max_completion_tokens") or body.get("max_tokens")
        most = most or (CHAT_TOKENS + 5 - len(prompt) if chat else 16)
        assert body.get("min_tokens", 0) <= most
        cut = self.cuts.popleft() if self.cuts else None
        salt = body.get("seed", run) if body.get("temperature") else None
        ids = self._generate(prompt, most if cut is None else cut, salt)
        self.runs.append((prompt, ids))
        end = {"finish_reason": "length", "stop_reason": None}
        if cut is not None:
            end = {"finish_reason": "stop", "stop_reason": "recomputed"}
        head = {"id": f"{engine_request_id(request, body)}-{run}", "created": run}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        usage |= {"total_tokens": len(prompt + ids), "prompt_tokens_details": {"cached_tokens": len(prompt)}}
        if not body.get("stream"):
            said = {"message": {"content": spell(ids)}} if chat else {"text": spell(ids)}
            return web.json_response(head | {"choices": [{"index": 0} | said | end], "usage": usage})

        response = await stream(request)
        with_ids, held, shown = body.get("return_token_ids"), max(map(len, body.get("stop", ["."]))) - 1, ""
        opening = {"prompt_token_ids": prompt if with_ids else None}

        async def say(choice, **beside):
            await response.write(event(head | beside | {"choices": [{"index": 0} | choice]}))
            # A cut that came in one read with the first event would only start the request again.
            if cut is not None and (ids or self.drops_early_cuts):
                await self.begun.wait()

        if self.keeps_alive:
            await response.write(b": keep-alive\n\n")
            await self.begun.wait()
        if chat:
            role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            await response.write(event(head | opening | {"choices": [role]}))
        # Runs differ in how many tokens share an event, as they do under load.
        starts = [*range(0, len(ids), 1 + run % 3), len(ids)]
        for start, stop in itertools.pairwise([*starts, len(ids)]):
            if not ids and self.drops_early_cuts:
                break
            if self.error and cut is not None and start == stop:
                await response.write_eof(self.error + b"data: [DONE]\n\n")
                return response
            text = spell(ids[:stop])
            new = (text if start == stop else text[: max(len(text) - held, 0)])[len(shown) :]
            choice = {"delta": self.parser(len(shown), new, run)} if chat else {"text": new}
            choice |= {"token_ids": ids[start:stop] if with_ids else None} | (end if start == stop else {})
            if body.get("logprobs"):
                entries = [{"token": str(token), "logprob": -1 - run / 1e6} for token in ids[start:stop]]
                choice["logprobs"] = {"content": entries}
            await say(choice if chat or start else choice | opening)
            shown += new
        if body.get("stream_options", {}).get("include_usage", True):
            await response.write(event(head | {"choices": [], "usage": usage}))
        await response.write_eof(b"data: [DONE]\n\n")
        return response


def spell(ids, errors="ignore"):
    return b"".join(VOCABULARY[token] for token in ids).decode(errors=errors)

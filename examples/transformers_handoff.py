"""Prefill a prompt in one process and decode it in another, with a real model.

The decode process is given the prompt's KV cache and the first token, not the prompt. It gets the cache
twice, into blocks of another size: by fetching an offer, then layer by layer into a reservation. Its greedy
tokens are compared with those of one process doing all the work. Needs torch and transformers, and downloads
the model (270 MB) on first use.
"""

import argparse
import asyncio
import multiprocessing
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import kvflow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model() -> PreTrainedModel:
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


class PagedCache:
    """A pool of blocks such as a serving engine keeps, with room for twice `length` tokens."""

    def __init__(self, engine: Any, model: PreTrainedModel, length: int, block_size: int) -> None:
        config, count = model.config, -(-length // block_size)
        self._blocks, self._tokens = random.sample(range(2 * count), count), range(length)
        block_shape = (block_size, config.num_key_value_heads, config.head_dim)
        self.layers = list(kvflow.empty((config.num_hidden_layers, 2, 2 * count, *block_shape), model.dtype))
        self.cache = engine.register_cache("kv", self.layers, axes="kv block token head dim", tag=MODEL)
        positions = torch.arange(length)
        self._where = slice(None), torch.tensor(self._blocks)[positions // block_size], positions % block_size

    def select(self, layers: list[int] | None = None) -> kvflow.Selection:
        return self.cache.select(self._blocks, tokens=self._tokens, layers=layers)

    def store(self, past: DynamicCache, index: int) -> None:
        layer = past.layers[index]  # transformers keeps (batch, head, token, dim)
        self.layers[index][self._where] = torch.cat([layer.keys, layer.values]).transpose(1, 2)

    def load(self, past: DynamicCache, index: int) -> None:
        past.update(*self.layers[index][self._where].transpose(1, 2).split(1), index)


def prefill(decode_address: str, prompt: list[int], block_size: int) -> None:
    """Has no event loop: the model calls back after each layer."""

    def compute(after_layer: Callable[[int], object]) -> int:
        def hook(index: int, *_: object) -> None:
            paged.store(past, index)
            after_layer(index)

        past = DynamicCache()
        with ExitStack() as hooks:
            for index, layer in enumerate(model.model.layers):
                hooks.enter_context(layer.register_forward_hook(partial(hook, index)))
            return int(model(torch.tensor([prompt]), past_key_values=past, logits_to_keep=1).logits.argmax())

    model = load_model()
    with kvflow.blocking.Engine("prefill") as engine:
        paged, peer = PagedCache(engine, model, len(prompt), block_size), engine.link(decode_address)

        first_token = compute(lambda _: None)
        offer = engine.offer(paged.select())
        engine.send(peer, [offer.ticket, first_token])
        offer.wait()  # the blocks are free again

        _, ticket = engine.receive(timeout=300)
        calls = []
        first_token = compute(
            lambda i: calls.append(engine.submit(engine.deliver, paged.select([i]), ticket))
        )
        for call in calls:
            call.result()
        engine.send(peer, first_token)


async def fetched(engine: kvflow.Engine, paged: PagedCache) -> tuple[DynamicCache, int]:
    _, (ticket, first_token) = await engine.receive(timeout=300)
    await engine.fetch(ticket, paged.select())
    past = DynamicCache()
    for index in range(len(paged.layers)):
        paged.load(past, index)
    return past, first_token


async def delivered(engine: kvflow.Engine, paged: PagedCache) -> tuple[DynamicCache, int]:
    slot = engine.reserve(paged.select(), ttl=300)
    await engine.send(engine.peers["prefill"], slot.ticket)
    past = DynamicCache()
    for index in range(len(paged.layers)):
        await slot.layer(index)  # prefill is still computing the later ones
        paged.load(past, index)
    _, first_token = await engine.receive(timeout=300)
    return past, first_token


def decode(model: PreTrainedModel, past: DynamicCache, first_token: int, max_tokens: int) -> list[int]:
    tokens = [first_token]
    while len(tokens) < max_tokens and tokens[-1] != model.generation_config.eos_token_id:
        logits = model(torch.tensor([tokens[-1:]]), past_key_values=past, use_cache=True).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


async def in_two_processes(
    model: PreTrainedModel, prompt: list[int], args: argparse.Namespace
) -> dict[str, list[int]]:
    answers = {}
    async with kvflow.Engine("decode", listen="127.0.0.1:0") as engine:
        context = multiprocessing.get_context("spawn")
        worker = context.Process(
            target=prefill, args=(engine.address, prompt, args.prefill_block), daemon=True
        )
        worker.start()
        for name, flow in {"Fetched whole": fetched, "Layer by layer": delivered}.items():
            paged = PagedCache(engine, model, len(prompt), args.decode_block)
            answers[name] = decode(model, *await flow(engine, paged), args.max_tokens)
            await engine.unregister(paged.cache)
    worker.join()
    return answers


def in_one_process(model: PreTrainedModel, prompt: list[int], max_tokens: int) -> list[int]:
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
    )
    return output[0, len(prompt) :].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "prompt", nargs="?", default="What is the capital of France, and what is it known for?"
    )
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--prefill-block", type=int, default=16, help="tokens in a block")
    parser.add_argument("--decode-block", type=int, default=24, help="tokens in a block")
    args = parser.parse_args()
    if min(args.max_tokens, args.prefill_block, args.decode_block) < 1:
        parser.error("--max-tokens and the block sizes must be at least 1")

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), load_model()
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    answers = asyncio.run(in_two_processes(model, prompt, args))
    expected = answers["One process"] = in_one_process(model, prompt, args.max_tokens)
    print(f"{len(prompt)} tokens, from blocks of {args.prefill_block} to blocks of {args.decode_block}")
    for name, tokens in answers.items():
        print(f"{name + ':':16}{tokenizer.decode(tokens)!r}")
    if any(tokens != expected for tokens in answers.values()):
        sys.exit("The tokens differ.")
    print(f"All {len(expected)} greedy tokens match.")


if __name__ == "__main__":
    main()

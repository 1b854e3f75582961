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
from common import torch_for
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import kvflow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load_model(device: str) -> PreTrainedModel:
    """The model itself stays on the CPU."""
    torch_for(device)
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


class PagedCache:
    """A pool of blocks such as a serving engine keeps, with room for twice `length` tokens."""

    def __init__(
        self, engine: Any, model: PreTrainedModel, length: int, block_size: int, device: str
    ) -> None:
        config, count = model.config, -(-length // block_size)
        self._blocks, self._tokens = random.sample(range(2 * count), count), range(length)
        shape = (2 * count, block_size, 2, config.num_key_value_heads, config.head_dim)
        self.layers = [
            torch.empty(shape, dtype=model.dtype, device=device) for _ in range(config.num_hidden_layers)
        ]
        self.cache = engine.register_cache("kv", self.layers, axes="block token kv head dim", tag=MODEL)

    def select(self, layers: list[int] | None = None) -> kvflow.Selection:
        return self.cache.select(self._blocks, tokens=self._tokens, layers=layers)

    def store(self, past: DynamicCache, index: int) -> None:
        layer, size = past.layers[index], self.cache.block_size
        tokens = torch.cat([layer.keys, layer.values]).permute(2, 0, 1, 3)  # from (kv, head, token, dim)
        padded = torch.cat([tokens, tokens.new_zeros(-len(tokens) % size, *tokens.shape[1:])])
        for block, values in zip(self._blocks, padded.split(size), strict=True):
            self.layers[index][block].copy_(values)

    def load(self, past: DynamicCache, index: int) -> None:
        tokens = torch.cat([self.layers[index][block].cpu() for block in self._blocks])[: len(self._tokens)]
        past.update(*tokens.permute(1, 2, 0, 3).split(1), index)


def prefill(decode_address: str, prompt: list[int], block_size: int, device: str) -> None:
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

    model = load_model(device)
    with kvflow.blocking.Engine("prefill") as engine:
        paged, peer = PagedCache(engine, model, len(prompt), block_size, device), engine.link(decode_address)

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
            target=prefill, args=(engine.address, prompt, args.prefill_block, args.device), daemon=True
        )
        worker.start()
        for name, flow in {"Fetched whole": fetched, "Layer by layer": delivered}.items():
            paged = PagedCache(engine, model, len(prompt), args.decode_block, args.device)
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
    parser.add_argument("--device", default="cpu", help="where the caches lie: cpu, cuda:N or npu:N")
    args = parser.parse_args()
    if min(args.max_tokens, args.prefill_block, args.decode_block) < 1:
        parser.error("--max-tokens and the block sizes must be at least 1")

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), load_model(args.device)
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

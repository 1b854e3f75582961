"""Prefill a prompt in one process and decode it in another, with a real model.

The decode process is given the prompt's KV cache and the first token, not the prompt. Its greedy tokens are
then compared with those of one process doing all the work. Needs torch and transformers, and downloads the
model (270 MB) on first use.
"""

import argparse
import asyncio
import multiprocessing
import random
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import kvflow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 16


def load_model() -> PreTrainedModel:
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


class PagedCache:
    """A pool of blocks such as a serving engine keeps, with room for twice `length` tokens."""

    def __init__(self, engine: kvflow.Engine, model: PreTrainedModel, length: int, access: str) -> None:
        config, count = model.config, -(-length // BLOCK_TOKENS)
        self.blocks = random.sample(range(2 * count), count)
        block_shape = (BLOCK_TOKENS, config.num_key_value_heads, config.head_dim)
        self.layers = list(kvflow.empty((config.num_hidden_layers, 2, 2 * count, *block_shape), model.dtype))
        self.cache = engine.register_cache(
            "kv", self.layers, axes="kv block token head dim", tag=MODEL, access=access
        )
        positions = torch.arange(length)
        self._block = torch.tensor(self.blocks)[positions // BLOCK_TOKENS]
        self._offset = positions % BLOCK_TOKENS

    def store(self, past: DynamicCache) -> None:
        for paged, layer in zip(self.layers, past.layers, strict=True):
            # transformers keeps (batch, head, token, dim).
            paged[:, self._block, self._offset] = torch.cat([layer.keys, layer.values]).transpose(1, 2)

    def load(self) -> DynamicCache:
        past = DynamicCache()
        for index, paged in enumerate(self.layers):
            keys, values = paged[:, self._block, self._offset].transpose(1, 2).split(1)
            past.update(keys, values, index)
        return past


async def prefill(decode_address: str, prompt: list[int]) -> None:
    model = load_model()
    output = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
    first_token = int(output.logits[0, -1].argmax())

    async with kvflow.Engine("prefill") as engine:
        paged = PagedCache(engine, model, len(prompt), access="r")
        paged.store(output.past_key_values)
        peer = await engine.link(decode_address)
        await engine.send(peer, {"blocks": paged.blocks, "length": len(prompt), "first_token": first_token})
        await peer.closed()  # the blocks must stay as they are until decode has them


async def decode(engine: kvflow.Engine, model: PreTrainedModel, max_tokens: int) -> list[int]:
    peer, request = await engine.receive(timeout=300)
    paged = PagedCache(engine, model, request["length"], access="private")
    transfer = await engine.pull_blocks(await peer.cache("kv"), paged.cache, request["blocks"], paged.blocks)
    await engine.unlink(peer)
    print(
        f"Pulled the cache of {request['length']} tokens: {transfer.nbytes} bytes over {transfer.transport}"
    )

    past, tokens = paged.load(), [request["first_token"]]
    while len(tokens) < max_tokens and tokens[-1] != model.generation_config.eos_token_id:
        logits = model(torch.tensor([tokens[-1:]]), past_key_values=past, use_cache=True).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


def run_prefill(decode_address: str, prompt: list[int]) -> None:
    asyncio.run(prefill(decode_address, prompt))


async def in_two_processes(model: PreTrainedModel, prompt: list[int], max_tokens: int) -> list[int]:
    async with kvflow.Engine("decode", listen="127.0.0.1:0") as engine:
        context = multiprocessing.get_context("spawn")
        worker = context.Process(target=run_prefill, args=(engine.address, prompt), daemon=True)
        worker.start()
        tokens = await decode(engine, model, max_tokens)
    worker.join()
    return tokens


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
    args = parser.parse_args()
    if args.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), load_model()
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    tokens = asyncio.run(in_two_processes(model, prompt, args.max_tokens))
    expected = in_one_process(model, prompt, args.max_tokens)
    print(f"Two processes: {tokenizer.decode(tokens)!r}")
    print(f"One process:   {tokenizer.decode(expected)!r}")
    if tokens != expected:
        sys.exit("The tokens differ.")
    print(f"All {len(tokens)} greedy tokens match.")


if __name__ == "__main__":
    main()

"""A second process reuses a long prompt's prefix from the store, with a real model.

The first process computes a document and stores its KV blocks. The second answers a question about that
document, first from nothing and then from the store, and shows the time to its first token. Needs torch and
transformers, and downloads the model (270 MB) on first use.
"""

import asyncio
import multiprocessing
import sys
import time

import torch
from common import PagedMemory, parse_device
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvflow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE, POOL_BLOCKS = 16, 64
DOCUMENT = " ".join(f"Shelf {shelf} holds {shelf * 7 % 31} boxes." for shelf in range(1, 51))


class Worker:
    def __init__(self, engine: kvflow.Engine, store: kvflow.Store, device: str) -> None:
        torch.set_grad_enabled(False)
        self.store, self.tokenizer = store, AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        config = self.model.config
        block = BLOCK_SIZE, 2, config.num_key_value_heads, config.head_dim
        self.memory = PagedMemory((config.num_hidden_layers, POOL_BLOCKS, *block), "float32", device)
        self.cache = engine.register_cache("kv", self.memory.layers, axes="block token kv head dim")

    def forward(self, tokens: list[int], past: DynamicCache) -> int:
        return int(self.model(torch.tensor([tokens]), past_key_values=past, logits_to_keep=1).logits.argmax())

    async def save(self, text: str) -> int:
        prompt, past = self.tokenizer.encode(text), DynamicCache()
        self.forward(prompt, past)
        keys = kvflow.block_keys(prompt, BLOCK_SIZE)
        kv = torch.stack([torch.cat([layer.keys, layer.values]).permute(2, 0, 1, 3) for layer in past.layers])
        self.memory.store(
            range(len(keys)),
            kv[:, : len(keys) * BLOCK_SIZE].unflatten(1, (-1, BLOCK_SIZE)).contiguous().numpy(),
        )
        return (await self.store.put_blocks(keys, self.cache, range(len(keys)))).count("stored")

    async def load(self, prompt: list[int], past: DynamicCache) -> int:
        keys = kvflow.block_keys(prompt[:-1], BLOCK_SIZE)  # the last token must be computed
        hit = await self.store.match_prefix(keys, [self.cache.layout])
        found = await self.store.get_blocks(keys[:hit], self.cache, range(hit))
        if hit := [*found, False].index(False):  # a block may have been evicted in between
            for index, layer in enumerate(torch.from_numpy(self.memory.load(range(hit))).flatten(1, 2)):
                past.update(*layer.permute(1, 2, 0, 3).split(1), index)
        return hit * BLOCK_SIZE

    async def answer(self, text: str, *, reuse: bool) -> list[int]:
        prompt, past, start = self.tokenizer.encode(text), DynamicCache(), time.perf_counter()
        reused = await self.load(prompt, past) if reuse else 0
        tokens = [self.forward(prompt[reused:], past)]
        waited = time.perf_counter() - start
        print(f"First token in {waited * 1e3:.0f} ms, having reused {reused} of {len(prompt)} tokens")
        while len(tokens) < 12:
            tokens.append(self.forward(tokens[-1:], past))
        return tokens


async def first_process(registry: str, device: str) -> None:
    async with kvflow.Engine(registry=registry) as engine, kvflow.Store(engine, namespace=MODEL) as store:
        print(f"Stored {await Worker(engine, store, device).save(DOCUMENT)} blocks", flush=True)


def run_first_process(registry: str, device: str) -> None:
    asyncio.run(first_process(registry, device))


async def main(device: str) -> None:
    async with (
        kvflow.Registry("127.0.0.1:0") as registry,
        kvflow.Engine(listen="127.0.0.1:0", registry=registry.url, liveness=120) as engine,
        kvflow.Store(engine, namespace=MODEL, capacity="64MiB") as store,
    ):
        first = multiprocessing.get_context("spawn").Process(
            target=run_first_process, args=(registry.url, device)
        )
        first.start()
        await asyncio.to_thread(first.join)
        worker, question = Worker(engine, store, device), f"{DOCUMENT} Shelf 3 holds"
        worker.forward([0], DynamicCache())  # warms up
        computed, reused = [await worker.answer(question, reuse=reuse) for reuse in (False, True)]
    if computed != reused:
        sys.exit("The tokens differ.")
    print(f"All {len(reused)} greedy tokens match.")


if __name__ == "__main__":
    asyncio.run(main(parse_device(__doc__)))

"""The connector's two halves on real engines, with a test in the place of vLLM's engine loop."""

import functools
import itertools
import random
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
from support import WAIT_TIMEOUT

import kvflow
from kvflow.blocking.runner import Runner
from kvflow.integrations.common.identity import Identity
from kvflow.integrations.common.stats import Stats
from kvflow.integrations.vllm.adapters import Adapters
from kvflow.integrations.vllm.caches import Model
from kvflow.integrations.vllm.groups import KVCacheGroup
from kvflow.integrations.vllm.options import Options
from kvflow.integrations.vllm.scheduler import Scheduler
from kvflow.integrations.vllm.worker import Worker, WorkerRank

BLOCKS, DIM, WINDOW, RING = 64, 4, 20, 8
NUMBERS = itertools.count()


def request(prompt, params=None, **fields):
    """The attributes of vLLM's `Request` that the connector uses."""
    tokens = list(prompt)
    defaults = {
        "request_id": f"request-{next(NUMBERS)}",
        "prompt_token_ids": list(tokens),
        "all_token_ids": tokens,
        "_all_token_ids": tokens,
        "num_prompt_tokens": len(tokens),
        "num_tokens": len(tokens),
        "num_computed_tokens": 0,
        "num_in_flight_tokens": 0,
        "num_preemptions": 0,
        "max_tokens": 1,
        "kv_transfer_params": params,
        "prompt_embeds": None,
        "mm_features": [],
        "lora_request": None,
        "cache_salt": None,
        "resumable": False,
        "block_hashes": [],
        "update_block_hashes": lambda: None,
    }
    return SimpleNamespace(**defaults | fields)


def until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def no_hub(name, revision, directory):
    raise FileNotFoundError(f"{name} has not been downloaded")


class Server:
    """Its "KV" is a number that tells the token, its position, the layer and the head.

    `style` is "vllm" (block, head, token, dim), or "ascend": a (K, V) of (block, token, head, dim).
    `heads` is a number, or one for each of a group's two layers. A "replayed" kind of group is a window that
    the prefix cache leaves out.
    """

    def __init__(
        self,
        *,
        tp=1,
        stages=1,
        block_size=16,
        heads=2,
        kinds=("full",),
        style="vllm",
        backend="PLAIN",
        identity="model",
        dtype="int32",
        can_prefill=True,
        produces=True,
        consumes=True,
        only_connector=True,
        recomputes=True,
        refuses=True,
        steps_in_flight=1,
        lookahead=0,
        checksums=False,
        **options,
    ):
        # No hold ends by expiry within a test's patience, unless the test asks for it.
        self.options, self.style = Options.parse({"ttl": 600} | options), style
        self.groups = [
            _group((f"layer {number}.0", f"layer {number}.1"), block_size, kind)
            for number, kind in enumerate(kinds)
        ]
        adapters = Adapters(None, no_hub, time.time_ns(), immutable=self.options.immutable_adapters)
        self.dtype, self.refused, self.scheduler = dtype, {}, None
        self.workers, self.memory, self.blocks, self.finished = [], [], {}, []
        self.loaded, self.released, self.failed = Counter(), Counter(), {}
        self.free = random.Random(next(NUMBERS)).sample(range(1, BLOCKS), BLOCKS - 1)
        for stage, rank in itertools.product(range(stages), range(tp)):
            groups = [group._replace(layers=group.layers[stage::stages]) for group in self.groups]
            shards = {
                layer: kvflow.Shard(rank, tp, count)
                for group in self.groups
                for layer, count in zip(group.layers, np.broadcast_to(heads, 2), strict=True)
            }
            tensors = {
                layer: self._layer(group, len(shards[layer].held))
                for group in groups
                for layer in group.layers
            }
            worker = Worker(self.options, groups, WorkerRank(stage * tp + rank, stages * tp), steps_in_flight)
            worker.register(
                self.registered(tensors),
                Model(
                    Identity(identity, "settings"),
                    shards,
                    BLOCKS,
                    dict.fromkeys(tensors, backend),
                    can_prefill,
                ),
            )
            self.workers.append(worker)
            self.memory.append((shards, tensors))
        self._make_scheduler = functools.partial(
            Scheduler,
            self.options,
            self.groups,
            adapters,
            produces=produces,
            consumes=consumes,
            only_connector=only_connector,
            recomputes=recomputes,
            refuse=self._refuse if refuses else None,
            lookahead=lookahead,
            checksums=checksums,
            publishes_events=True,
        )

    def registered(self, tensors):
        """What a worker is given for its layers of `memory`."""
        return tensors

    def start(self):
        """As in vLLM, the scheduler comes after the workers, and so finds their store nodes listed."""
        self.scheduler = self._make_scheduler()
        self.scheduler.set_workers(worker.info() for worker in self.workers)

    def close(self):
        for half in filter(None, (self.scheduler, *self.workers)):
            half.close()

    def step(self):
        metadata, finished, self.finished = self.scheduler.take_metadata(), self.finished, []
        for worker in self.workers:
            worker.start(metadata)
            report = worker.poll(finished)
            self.loaded.update(report.loaded)
            self.released.update(report.released)
            self.failed |= report.failed
            self.scheduler.failed(report.causes)
            released = [name for name in report.released if self.released[name] == len(self.workers)]
            self.scheduler.saves.update(released, report.short_saves)
        self.scheduler.loaded(name for name, count in self.loaded.items() if count == len(self.workers))
        assert all(count <= len(self.workers) for count in (self.loaded | self.released).values())

    def prefill(self, prompt, params=None, **fields):
        """Compute a prompt, and finish. Gives the request and its `kv_transfer_params`."""
        made = request(prompt, {"do_remote_decode": True} if params is None else params, **fields)
        self.scheduler.add(made)
        self._allocate(made, made.num_prompt_tokens)
        self.scheduler.allocated(made, self.blocks[made.request_id], 0)
        for cells, value in self._cells(made, range(made.num_prompt_tokens)):
            cells[...] = value
        made.num_computed_tokens, made.num_tokens = made.num_prompt_tokens, made.num_prompt_tokens + 1
        made.held, params = self.finish(made, "FINISHED_LENGTH_CAPPED")
        return made, params

    def queue(self, prompt, params=None, **fields):
        made = request(prompt, params, **fields)
        self.scheduler.add(made)
        return made

    def admit(self, made, local_tokens=0):
        """Give a request its blocks, and say how many tokens it loads."""
        until(lambda: self.scheduler.matched_tokens(made, local_tokens) is not None or self.step())
        tokens = self.scheduler.matched_tokens(made, local_tokens)
        self._allocate(made, local_tokens + tokens if tokens else made.num_prompt_tokens)
        self.scheduler.allocated(made, self.blocks[made.request_id], tokens)
        return tokens

    def refusal(self, made, local_tokens=0):
        """Why vLLM was told to end the request, which it must not be given blocks for meanwhile."""
        until(
            lambda: (
                self.scheduler.matched_tokens(made, local_tokens) is not None
                or made.request_id in self.refused
                or self.step()
            )
        )
        assert self.scheduler.matched_tokens(made, local_tokens) is None
        return self.refused[made.request_id]

    def finish(self, made, status):
        made.status = SimpleNamespace(name=status)
        self.finished.append(made.request_id)
        return self.scheduler.finish(made, self.blocks.get(made.request_id, [[] for _ in self.groups]))

    def load(self, made):
        """Step until every worker has reported its load, and say whether all succeeded."""
        until(lambda: self.step() or self.loaded[made.request_id] == len(self.workers))
        return made.request_id not in self.failed

    def release(self, made):
        until(lambda: self.step() or self.released[made.request_id] == len(self.workers))

    def stats(self):
        """What it has counted since the last call, as vLLM would merge it."""
        return functools.reduce(Stats.merge, (half.stats.take() for half in (self.scheduler, *self.workers)))

    def holds(self, made, tokens):
        return all((cells == value).all() for cells, value in self._cells(made, tokens))

    def untouched(self, blocks):
        layers = (layer for _, tensors in self.memory for layer in tensors.values())
        return not any(part[blocks].any() for layer in layers for part in _parts(layer))

    def _refuse(self, made, refusal):
        assert made.request_id not in self.refused
        self.refused[made.request_id] = refusal

    def _layer(self, group, heads):
        if group.kind == "state":
            return np.zeros((BLOCKS, 1, 1, DIM), "int32")
        if group.kind == "ring":
            return np.zeros((BLOCKS, group.block_size, heads, DIM), "int32")
        if self.style == "ascend":
            return tuple(np.zeros((BLOCKS, group.block_size, heads, dim), "int32") for dim in (2 * DIM, DIM))
        return np.zeros((BLOCKS, heads, group.block_size, 2 * DIM), self.dtype)

    def _allocate(self, made, tokens):
        """As in vLLM, block 0 stands for those that the next token does not need."""
        self.blocks[made.request_id] = lists = []
        for group in self.groups:
            count = 1 if group.kind == "ring" else -(-tokens // group.block_size)
            gone = {"window": max(tokens - WINDOW + 1, 0) // group.block_size, "state": count - 1}
            lists.append([0 if i < gone.get(group.kind, 0) else self.free.pop() for i in range(count)])

    def _cells(self, made, tokens):
        """Each place that holds one of `tokens`, and its value."""
        for number, (group, blocks) in enumerate(zip(self.groups, self.blocks[made.request_id], strict=True)):
            for (shards, tensors), (depth, name) in itertools.product(self.memory, enumerate(group.layers)):
                shard = shards[name]
                for side, part in enumerate(_parts(tensors.get(name, ()))):
                    if group.kind == "state":
                        yield part[blocks[-1]], hash((shard.rank, depth, tokens.stop)) % 2**31
                        continue
                    if group.kind == "ring":
                        for at in range(tokens.stop)[-group.block_size :]:
                            value = hash((made.all_token_ids[at], at, depth)) % 2**31
                            yield part[blocks[0], at % group.block_size], value
                        continue
                    view = part.swapaxes(1, 2) if self.style == "ascend" else part
                    needed = tokens if group.prefix_cacheable else range(tokens.stop)
                    for at, (index, head) in itertools.product(needed, enumerate(shard.held)):
                        if block := blocks[at // group.block_size]:
                            value = hash((made.all_token_ids[at], at, number, depth, side, head)) % 2**31
                            yield view[block, index, at % group.block_size], value


def _group(layers, block_size, kind):
    if kind == "ring":
        return KVCacheGroup(layers, RING, kind, prefix_cacheable=False)
    if kind == "replayed":
        return KVCacheGroup(layers, block_size, "window", prefix_cacheable=False)
    return KVCacheGroup(layers, block_size, kind)


def _parts(layer):
    return layer if isinstance(layer, tuple) else [layer]


class Rig:
    def __init__(self, stack):
        self._stack = stack
        self.runner = Runner()
        self.runner.start()
        stack.callback(self.runner.stop)

    def server(self, **shape_and_options):
        server = Server(**shape_and_options)
        self._stack.callback(server.close)
        server.start()
        return server

    def registry(self, listen="127.0.0.1:0"):
        registry = kvflow.Registry(listen)
        self.runner.run(registry.start())
        self._stack.callback(lambda: self.runner.run(registry.close()))
        return registry.url

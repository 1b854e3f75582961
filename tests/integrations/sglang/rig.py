"""The back end's halves on real engines, called as SGLang's schedulers call them."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from kvflow.integrations.common.stats import Stats
from kvflow.integrations.sglang.bootstrap import Bootstrap
from kvflow.integrations.sglang.caches import Caches
from kvflow.integrations.sglang.decode import Decode
from kvflow.integrations.sglang.kv_args import memory_of
from kvflow.integrations.sglang.options import HandoffOptions
from kvflow.integrations.sglang.polls import FAILED, SUCCESS, WAITING_FOR_INPUT, HandoffError
from kvflow.integrations.sglang.prefill import Prefill
from kvflow.integrations.sglang.ranks import Rank
from kvflow.integrations.sglang.receiver import ANY_RANK, Receiver
from kvflow.integrations.sglang.sender import Sender

from ..vllm.rig import until
from .models import PAGE_SIZE, TAIL_SLOTS, Pools, Shape

PLAIN = Shape()


class Rig:
    def __init__(self, stack):
        self._stack, self._rooms = stack, itertools.count(1)
        self.options = {"workers": 1, "staging": "32MiB"}

    def server(self, role, shape=PLAIN, **settings):
        return self._stack.enter_context(Server(role, shape, self.options, **settings))

    def pair(self, shape=PLAIN, **settings):
        return self.server("prefill", shape, **settings), self.server("decode", shape, **settings)

    def request(self, prefill, decode, room=None, **settings):
        return Request(prefill, decode, room or next(self._rooms), **settings)


class Server(contextlib.ExitStack):
    """`groups` has the schedulers of each data-parallel rank."""

    def __init__(
        self, role, shape, options, *, tp=1, pp=1, dp=1, identity="m", patience=600, port=0, memory="ordinary"
    ):
        super().__init__()
        self.stats, self.groups = Stats(), [[] for _ in range(dp)]
        if role == "prefill":
            engine = self.enter_context(HandoffOptions(listen=f"127.0.0.1:{port}", **options).engine(0))
            self.bootstrap, self.address = Bootstrap(engine, patience), engine.address
        for replica, stage, number in itertools.product(range(dp), range(pp), range(tp)):
            rank = Rank(number, tp, stage, pp, replica, dp)
            pools = Pools(shape, rank, memory)
            engine = self.enter_context(HandoffOptions(**options).engine(0))
            described = memory_of(pools.args(), pools.model, rank, sends=role == "prefill")
            caches = Caches(engine, described, rank, identity)
            kind = Prefill if role == "prefill" else Decode
            node = kind(engine, caches, rank, patience, self.stats.merge)
            if role == "prefill":
                node.post(node.join(self.address, 0))
            self.groups[replica].append(SimpleNamespace(node=node, pools=pools, engine=engine, caches=caches))


class Side:
    """Where a request lies in one server's pools."""

    def __init__(self, schedulers, first, pages, window):
        self.schedulers, self.ends = schedulers, []
        self.pages = np.arange(first, first + 2 * pages, 2, dtype=np.int32)[::-1].copy()
        self.aux, ring = first + 1, first % 3
        tail = [ring, TAIL_SLOTS - first, first, 0, 5 - first, TAIL_SLOTS]
        tail_rows = [ring * TAIL_SLOTS + slot % TAIL_SLOTS for slot in range(-first, 5 - first)]
        self.payloads = {"swa": np.arange(window) + first, "mamba": [np.array(first)], "dsa": self.pages}
        self.rows = {kind: np.ravel(rows) for kind, rows in self.payloads.items()} | {"dsa_tail": tail_rows}
        self.payloads["dsa_tail"] = tail

    def places(self, pools):
        """Each buffer with the request's items in it. Positions count back from the last."""
        yield from ((buffer, self.pages) for buffer in pools.kv + pools.draft)
        yield from ((buffer, [self.aux]) for buffer in pools.aux)
        yield from ((buffer, self.rows[kind]) for kind, each in pools.states.items() for buffer in each)

    def states(self, scheduler):
        return [self.payloads[kind] for kind in scheduler.pools.states]

    def poll(self):
        """As SGLang reduces it over a server's ranks."""
        return min(end.poll() for end in self.ends)

    def abort(self):
        for end in self.ends:
            end.abort()

    def failure(self):
        """Wait until the request has failed, and give what SGLang would report."""
        until(lambda: self.poll() == FAILED)
        causes = []
        for end in self.ends:
            with pytest.raises(HandoffError) as raised:
                end.failure_exception()
            end.clear()
            causes += [str(raised.value)] * (not raised.value.is_from_another_rank)
        return "\n".join(causes)


class Request:
    """Decode lacks `pages` after those that it has `cached`."""

    def __init__(self, prefill, decode, room, *, pages=5, cached=0, dp=0, named=True, seed=None):
        self.room, self.seed, self._address = room, seed or room, prefill.address
        self._cached, self._dp = cached * PAGE_SIZE, dp if named else ANY_RANK
        self.prefill = Side(prefill.groups[dp], 1, pages, window=3)
        self.decode = Side(decode.groups[-1], 2, pages, window=2)

    def reach_prefill(self):
        named = self._dp != ANY_RANK
        self.prefill.ends = [Sender(each, "", self.room, named) for each in self.prefill.schedulers]
        return self

    def reach_decode(self):
        self.decode.ends = [Receiver(each, self._address, self.room) for each in self.decode.schedulers]
        for receiver in self.decode.ends:
            receiver.init(self._dp)
        return self

    def routed(self):
        until(lambda: self.decode.poll() == WAITING_FOR_INPUT)
        return self

    def allocate(self):
        side = self.routed().decode
        for scheduler, receiver in zip(side.schedulers, side.ends, strict=True):
            receiver.send_metadata(side.pages, side.aux, side.states(scheduler), self._cached)
        return self

    def compute(self):
        """All stages start on the word of the first."""
        side = self.prefill
        until(lambda: all(end.poll_pp_consensus() == WAITING_FOR_INPUT for end in self._first_stage()))
        for scheduler, sender in zip(side.schedulers, side.ends, strict=True):
            assert sender.pop_decode_prefix_len() == self._cached
            sender.init(len(side.pages), side.aux)
            self.fill(scheduler, self.seed)
        return self

    def fill(self, scheduler, seed):
        for buffer, items in self.prefill.places(scheduler.pools):
            buffer.memory.array[items] = buffer.expected(seed, range(len(items), 0, -1))
            buffer.memory.upload()

    def begin(self):
        return self.reach_prefill().reach_decode().allocate().compute()

    def send(self, start=0, stop=None, *, only=slice(None)):
        side = self.prefill
        for scheduler, sender in list(zip(side.schedulers, side.ends, strict=True))[only]:
            sender.send(side.pages[start:stop], side.states(scheduler) if stop is None else None)
        return self

    def finish(self):
        """Both sides succeed, and decode has the request's bytes and no others. It then zeroes them."""
        until(lambda: all(end.poll_pp_release() in (SUCCESS, FAILED) for end in self._first_stage()))
        until(lambda: self.decode.poll() in (SUCCESS, FAILED))
        assert self.decode.poll() == SUCCESS, self.decode.failure()
        assert all(end.poll_pp_release() == SUCCESS for end in self._first_stage())
        for end in self.prefill.ends + self.decode.ends:
            end.clear()
        self.check_arrived()
        self.zero()

    def check_arrived(self):
        for scheduler in self.decode.schedulers:
            for buffer, items in self.decode.places(scheduler.pools):
                expected = np.zeros_like(buffer.memory.array)
                expected[items] = buffer.expected(self.seed, range(len(items), 0, -1))
                assert np.array_equal(buffer.memory.download(), expected), (buffer.name, buffer.layer)

    def zero(self):
        for buffer in self._decodes_buffers():
            buffer.memory.array[...] = 0
            buffer.memory.upload()

    def untouched(self):
        return not any(buffer.memory.download().any() for buffer in self._decodes_buffers())

    def _decodes_buffers(self):
        return (buffer for each in self.decode.schedulers for buffer, _ in self.decode.places(each.pools))

    def _first_stage(self):
        return [end for end in self.prefill.ends if end.kv_mgr.node.rank.stage == 0]

"""The classes that SGLang asks a transfer back end for."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.disaggregation.base import conn
from sglang.srt.disaggregation.utils import is_mla_backend
from sglang.srt.environ import envs

from ...control.address import Address, parse_address
from ...errors import InvalidArgumentError
from ..common.announcement import announced
from ..common.store import opened
from . import server
from .bootstrap import Bootstrap
from .caches import Caches
from .decode import Decode
from .hooks import hook_now
from .kv_args import Model, memory_of
from .options import HandoffOptions
from .prefill import Prefill
from .receiver import ANY_RANK, Receiver
from .sender import Sender

_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # By wildcard.
_QUEUE = "sglang.srt.disaggregation.decode.DecodePreallocQueue"


def class_of(kind: str) -> Any:
    if kind == "kvargs":  # A scheduler asks for this first.
        hook_now("sglang.srt.disaggregation.utils.setup_state_kv_args", _keep_pools)
        hook_now(f"{_QUEUE}._resolve_prefill_dp_rank", _named_rank)
        hook_now(f"{_QUEUE}._init_receiver", _with_request)
        return conn.KVArgs
    classes = {"manager": Manager, "sender": Sender, "receiver": Receiver}
    return classes.get(kind, BootstrapServer)


class BootstrapServer(conn.BaseKVBootstrapServer):
    def __init__(self, host: str, port: int) -> None:
        options = HandoffOptions.from_environment()
        if not options.trust().serves_other_hosts:
            host = _LOOPBACKS.get(host, host)
        # With a wildcard, an engine would look for an address to give out. Nobody is given this one's.
        listen, advertise = str(Address(host, port)), _LOOPBACKS.get(host)
        own = dataclasses.replace(options, listen=listen, advertise=advertise, registry=None, announce=None)
        self._stack = contextlib.ExitStack()
        engine = self._stack.enter_context(own.engine(0))
        self._node = Bootstrap(engine, envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get())


class Manager(conn.BaseKVManager):
    """One for each scheduler. docs/sglang.md has the options.

    Raises:
        InvalidArgumentError: for a wrong option, or a setting that it cannot serve.
    """

    # SGLang reads these, though its base class does not declare them.
    deferred_bootstrap, kv_shard_size, enable_all_cp_ranks_for_transfer = None, 1, False

    def __init__(
        self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False
    ) -> None:
        if context.get_memory().enable_hisparse:
            raise InvalidArgumentError("kvflow's back end does not support HiSparse")
        self.kv_args, role = args, disaggregation_mode.value
        options, rank = HandoffOptions.from_environment(), server.rank()
        identity = server.identity(options)
        memory = memory_of(args, _model_of(args), rank, sends=role == "prefill")
        self._stack = contextlib.ExitStack()
        engine, _ = self._stack.enter_context(opened(options, "", rank.number))
        caches = Caches(engine, memory, rank, ", ".join(filter(None, (str(identity), args.kv_layout))))
        self.node: Prefill | Decode
        if role == "prefill":
            patience = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
            self.node = Prefill(engine, caches, rank, patience, server.observer())
            self.register_to_bootstrap()
        else:
            patience = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
            self.node = Decode(engine, caches, rank, patience, server.observer())
        self.deregister_buffer_to_engine, self.register_buffer_to_engine = caches.unregister, caches.register
        if options.registry and options.announce and rank.number == 0:
            self._stack.enter_context(
                announced(options.registry, options.announce, [role], identity.weights, options.trust())
            )

    def register_to_bootstrap(self) -> None:
        assert isinstance(self.node, Prefill)
        parallel, serving = context.get_parallel(), context.get_serving()
        host = _LOOPBACKS.get(serving.host, serving.host)
        ports = context.get_disagg().disaggregation_bootstrap_port, serving.port
        if parallel.nnodes > 1:
            if parse_address(str(self.node.engine.address)).loopback:
                raise InvalidArgumentError("a prefill server on several hosts needs KVFLOW_SECRET")
            # A launcher may pick other ports on each host.
            ports = parallel.world_group.broadcast_object(ports, src=0)
            host = parse_address(parallel.dist_init_addr).host
        self.node.post(self.node.join(str(Address(host, ports[0])), ports[1]))

    def should_verify_kv_checksum(self, bootstrap_addr: str) -> bool:
        return isinstance(self.node, Decode) and self.node.is_split_alike(bootstrap_addr)

    def submit_prefill_recompute(self, kv_receiver: Receiver, payload: dict[str, Any]) -> None:
        if self.node.rank.leads:
            self.node.post(kv_receiver.recompute(payload))


def _keep_pools(
    original: Callable[..., None], args: Any, storage: Any, draft: Any, *more: Any, **named: Any
) -> None:
    """A manager is given only addresses, and on decode no count of heads."""
    original(args, storage, draft, *more, **named)
    args.kvflow_pools = storage, draft


def _named_rank(_: object, queue: Any, request: Any) -> int:
    """A receiver finds the rank by itself, where SGLang would ask its own bootstrap server over HTTP."""
    named: int | None = request.disagg_prefill_dp_rank
    return ANY_RANK if named is None else named


def _with_request(original: Callable[..., None], queue: Any, queued: Any, prefill_dp_rank: int) -> None:
    queued.kv_receiver.request = queued.req
    original(queue, queued, prefill_dp_rank)


def _model_of(args: Any) -> Model:
    (storage, draft), config = args.kvflow_pools, server.models()[0]
    # SGLang gives a layout to just those windows that have a pool of K and V to themselves.
    windows = {
        number: storage.view(entry.sub_pool)
        for number, entry in enumerate(storage.wire_entries())
        if storage.regions(entry.sub_pool).kv_layout
    }
    pool, hybrid = storage.view(storage.owner), config.swa_attention_layer_ids is not None
    return Model(
        pool,
        draft,
        windows,
        config.full_attention_layer_ids if hybrid and hasattr(pool, "swa_kv_pool") else range(1 << 16),
        config.swa_attention_layer_ids or (),
        server.heads,
        lambda view: is_mla_backend(view) and getattr(view, "storage_rank_replicated", True),
    )

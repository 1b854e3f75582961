"""vLLM's connector interface, for 0.36, 0.35 and 0.27, over `Scheduler` and `Worker`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.transformers_utils.repo_utils import hf_api

from ...errors import InvalidArgumentError
from ...memory.layout import Shard
from ..common import logs
from .adapters import Adapters
from .caches import Model
from .configuration import cache_access, can_prefill, check_supported, draft_lookahead, started_at
from .groups import groups_of
from .heads import total_heads
from .identity import identity_of
from .metadata import Report, StepMetadata, WorkerInfo
from .options import Options
from .refusals import Refusal
from .reporting import ConnectorMetrics, ConnectorStats, stored_events
from .request_errors import calling_scheduler, refuse
from .scheduler import Scheduler
from .worker import Worker, WorkerRank

# 0.27 takes a failed load only as block ids, and its engine stops on those if there are several groups.
_FAILS_BY_REQUEST = hasattr(base, "KVConnectorTransferResults")


@dataclass
class _Step(base.KVConnectorMetadata):
    metadata: StepMetadata


@dataclass
class _Handshake(base.KVConnectorHandshakeMetadata):
    info: WorkerInfo


@dataclass
class _Failures(base.KVConnectorWorkerMetadata):
    causes: dict[str, Refusal] = field(default_factory=dict)
    short_saves: dict[str, int] = field(default_factory=dict)

    def aggregate(self, other: "_Failures") -> "_Failures":
        """One worker's lasting fault counts for more than another's passing one."""
        lasting = {name: cause for name, cause in self.causes.items() if not cause.retryable}
        fewer = {
            name: min(count, other.short_saves.get(name, count)) for name, count in self.short_saves.items()
        }
        return _Failures(self.causes | other.causes | lasting, other.short_saves | fewer)


class KVFlowConnector(base.KVConnectorBase_V1):
    """vLLM makes one for its scheduler, and one for each worker. docs/vllm.md has the options.

    No call in a step waits for a peer. A load that fails is reported to vLLM, never raised. Blocks belong
    to the connector until it reports them loaded or released, even if their request is aborted meanwhile.

    Raises:
        InvalidArgumentError: at start-up, for a wrong option, or a setting or cache that it cannot serve.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        logs.follow(init_logger("vllm"))
        transfer = vllm_config.kv_transfer_config
        self._options = options = Options.parse(transfer.kv_connector_extra_config)
        groups = groups_of(kv_cache_config)
        check_supported(vllm_config, options)
        if len(groups) > 1 and not _FAILS_BY_REQUEST:
            raise InvalidArgumentError("with several KV cache groups, kvflow's connector needs vLLM 0.35")
        self._failed_blocks: set[int] = set()
        self._failures: _Failures | None = None
        if role == base.KVConnectorRole.SCHEDULER:
            adapters = Adapters(
                vllm_config.lora_config,
                _downloaded,
                started_at(vllm_config),
                immutable=options.immutable_adapters,
            )
            owner, events = calling_scheduler(), vllm_config.kv_events_config
            self._scheduler = Scheduler(
                options,
                groups,
                adapters,
                produces=transfer.is_kv_producer,
                consumes=transfer.is_kv_consumer,
                recomputes=transfer.kv_load_failure_policy == "recompute",
                refuse=functools.partial(refuse, owner) if owner else None,
                # MultiConnector gives each of its connectors a copy of the configuration.
                only_connector=not owner or owner.vllm_config is vllm_config,
                lookahead=draft_lookahead(vllm_config),
                checksums=getattr(transfer, "enable_kv_checksum", False),
                publishes_events=bool(events and events.enable_kv_cache_events),
            )
            self._block_size = groups[0].block_size
            self._close, self._stats = self._scheduler.close, self._scheduler.stats
        else:
            steps_in_flight = getattr(vllm_config, "max_concurrent_batches", 1)
            self._worker = Worker(options, groups, _worker_rank(vllm_config), steps_in_flight)
            self._close, self._stats = self._worker.close, self._worker.stats

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return base.KVCacheAccess[cache_access()]

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        self._close()

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        return ConnectorStats(self._stats.take().to_dict()) if self._stats else None

    # The API server's calls.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: Any,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> ConnectorMetrics:
        return ConnectorMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # The scheduler's calls.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._block_pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], _Handshake]) -> None:
        self._scheduler.set_workers(metadata[rank].info for rank in sorted(metadata))

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_load(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.matched_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        """A store node serves from its host's memory, also what it has just read from its disk."""
        sources = base.CacheHitSource
        source = sources.P2P if self._scheduler.is_handed_over(request) else sources.HOST
        return {source: num_external_tokens} if num_external_tokens else {}

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        ids = blocks.get_block_ids() if num_external_tokens else ()
        self._scheduler.allocated(request, ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        return _Step(self._scheduler.take_metadata())

    def update_connector_output(self, connector_output: Any) -> None:
        failures = connector_output.kv_connector_worker_meta or _Failures()
        self._scheduler.failed(failures.causes)
        self._scheduler.loaded(connector_output.finished_recving or ())
        self._scheduler.saves.update(connector_output.finished_sending or (), failures.short_saves)

    def take_events(self) -> Sequence[Any]:
        saved = self._scheduler.saves.take_ended()
        return stored_events(self._block_pool, saved, self._block_size) if saved else ()

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, [block_ids])

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, block_ids)

    def reset_cache(self) -> bool:
        """vLLM calls this when the weights change. The store's keys name the old ones, so stop using it."""
        self._scheduler.disable_store()
        return True

    # A worker's calls.

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        config, ranks = self._vllm_config, get_tp_group()
        rank, size = ranks.rank_in_group, ranks.world_size
        layers = {name: config.compilation_config.static_forward_context[name] for name in kv_caches}
        model = Model(
            identity=identity_of(config, self._options, _downloaded),
            shards={
                name: Shard(rank, size, total_heads(layer, size, config)) for name, layer in layers.items()
            },
            num_blocks=self._kv_cache_config.num_blocks,
            backends={name: _backend(layer) for name, layer in layers.items()},
            can_prefill=can_prefill(layers.values()),
        )
        self._worker.register(kv_caches, model)

    def unregister_kv_caches(self) -> None:
        """Even with no sleep mode, vLLM unmaps a GPU's cache to lend its memory to a weight update."""
        self._worker.unregister()

    def restore_kv_caches(self) -> None:
        self._worker.restore()

    def get_handshake_metadata(self) -> _Handshake:
        return _Handshake(self._worker.info())

    def bind_connector_metadata(self, connector_metadata: _Step) -> None:
        # Before the forward pass, so that transfers run beside it and decode does not wait for it.
        super().bind_connector_metadata(connector_metadata)
        self._worker.start(connector_metadata.metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        report = self._poll(finished_req_ids)
        return base.KVConnectorTransferResults(report.released, report.loaded, set(report.failed))

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        report = self._poll(finished_req_ids)
        self._failed_blocks.update(*report.failed.values())
        return report.released, report.loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._failed_blocks = self._failed_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> _Failures | None:
        failures, self._failures = self._failures, None
        return failures

    def _poll(self, finished: set[str]) -> Report:
        report = self._worker.poll(finished)
        if report.causes or report.short_saves:
            self._failures = _Failures(report.causes, report.short_saves).aggregate(
                self._failures or _Failures()
            )
        return report

    # No transfer touches a running request's blocks, so the forward pass waits for none.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass


if _FAILS_BY_REQUEST:
    base.SupportsHMA.register(KVFlowConnector)


def _worker_rank(config: Any) -> WorkerRank:
    ranks, stages = get_tp_group(), get_pp_group()
    rank = stages.rank_in_group * ranks.world_size + ranks.rank_in_group
    return WorkerRank(rank, stages.world_size * ranks.world_size, config.parallel_config.data_parallel_index)


def _downloaded(name: str, revision: str | None, directory: str | None) -> str:
    """The folder into which vLLM has downloaded a hub's model. The hub is not asked again."""
    if envs.VLLM_USE_MODELSCOPE:
        from modelscope.hub.snapshot_download import snapshot_download  # type: ignore[import-not-found]
    else:
        snapshot_download = hf_api().snapshot_download
    return str(
        snapshot_download(
            name, revision=revision, cache_dir=directory, local_files_only=True, ignore_patterns="*"
        )
    )


def _backend(layer: Any) -> str:
    backend = layer.get_attn_backend()
    # States come as raw bytes, and the CPU's kernels pack a block differently for each instruction set.
    stateful = hasattr(layer, "get_state_shape")
    packing = (layer.get_state_shape(), layer.get_state_dtype()) if stateful else getattr(layer, "isa", "")
    return f"{backend.get_name()} {backend.__name__} {packing}".strip()

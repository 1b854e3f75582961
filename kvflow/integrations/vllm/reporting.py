"""What vLLM's log, its `/metrics` and the subscribers to its KV events are told."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import msgspec
from vllm.distributed.kv_events import MEDIUM_STORAGE
from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

from ..common.stats import PrometheusMetrics, Stats
from .saves import Saved


class ConnectorStats(metrics.KVConnectorStats):  # type: ignore[misc]
    """vLLM sends only `data` to its API server."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not Stats.from_dict(self.data)

    def aggregate(self, other: "ConnectorStats") -> Self:
        self.data = Stats.from_dict(self.data).merge(Stats.from_dict(other.data)).to_dict()
        return self

    def reduce(self) -> dict[str, int | float]:
        return Stats.from_dict(self.data).summary()


class ConnectorMetrics(metrics.KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(
        self, config: Any, types: Any, labelnames: list[str], labelvalues: dict[int, list[object]]
    ) -> None:
        super().__init__(config, types, labelnames, labelvalues)
        # vLLM unregisters the metrics that have its prefix before it makes them again.
        made = PrometheusMetrics("vllm:", labelnames, self._counter_cls, self._histogram_cls)
        self._observers = {engine: made.observer(values) for engine, values in labelvalues.items()}

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._observers[engine_idx](Stats.from_dict(transfer_stats_data))


def stored_events(block_pool: Any, saved: Iterable[Saved], block_size: int) -> list[Any]:
    """A `BlockStored` for each save.

    The block pool makes them, so that a router finds the same hashes and extra keys as in vLLM's own events.
    """
    pool = copy.copy(block_pool)
    pool.kv_event_queue = []
    for request, blocks in saved:
        pool.emit_cached_block_events(request, blocks, block_size, 0)
    return [
        msgspec.structs.replace(each, medium=MEDIUM_STORAGE, locality="REMOTE") for each in pool.take_events()
    ]

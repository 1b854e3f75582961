"""What a server has moved, for its engine's own log and `/metrics`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, get_args

import msgspec
import prometheus_client

Kind = Literal["handoff_load", "handoff_send", "store_load", "store_save"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0)


class Transfers(msgspec.Struct):
    """Of one kind. The bytes and the times are of those that succeeded."""

    failures: int = 0
    nbytes: int = 0
    seconds: list[float] = []

    @property
    def count(self) -> int:
        return len(self.seconds) + self.failures


class Stats(msgspec.Struct):
    """A tally since it was last handed on. It is false while it is empty, and is for one thread."""

    transfers: dict[Kind, Transfers] = {}
    queried_tokens: int = 0
    hit_tokens: int = 0
    lookup_failures: int = 0

    def __bool__(self) -> bool:
        return bool(self.transfers or self.queried_tokens or self.lookup_failures)

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.summary().items())

    def record(self, kind: Kind, nbytes: int, seconds: float) -> None:
        transfers = self._of(kind)
        transfers.nbytes += nbytes
        transfers.seconds.append(seconds)

    def record_failure(self, kind: Kind) -> None:
        self._of(kind).failures += 1

    def record_lookup(self, queried_tokens: int, hit_tokens: int, *, failed: bool = False) -> None:
        """The tokens of one that `failed` count as misses."""
        self.queried_tokens += queried_tokens
        self.hit_tokens += hit_tokens
        self.lookup_failures += failed

    def merge(self, other: "Stats") -> Self:
        """Add `other` to this one."""
        for kind, theirs in other.transfers.items():
            ours = self._of(kind)
            ours.failures += theirs.failures
            ours.nbytes += theirs.nbytes
            ours.seconds += theirs.seconds
        self.queried_tokens += other.queried_tokens
        self.hit_tokens += other.hit_tokens
        self.lookup_failures += other.lookup_failures
        return self

    def take(self) -> "Stats":
        """Give the tally so far, and start this one again."""
        taken = copy.copy(self)
        self.transfers, self.queried_tokens, self.hit_tokens, self.lookup_failures = {}, 0, 0, 0
        return taken

    def summary(self) -> dict[str, int | float]:
        """The figures of a log line, by name. Kinds that did not occur are left out."""
        figures: dict[str, int | float] = {}
        for kind in KINDS:
            if each := self.transfers.get(kind):
                figures |= {f"{kind}s": each.count, f"{kind}_failures": each.failures}
                figures[f"{kind}_MB"] = round(each.nbytes / 1e6, 3)
                if each.seconds:
                    figures[f"{kind}_mean_ms"] = round(1e3 * sum(each.seconds) / len(each.seconds), 1)
        if self.queried_tokens:
            figures["store_hit_percent"] = round(100 * self.hit_tokens / self.queried_tokens, 1)
        if self.lookup_failures:
            figures["store_lookup_failures"] = self.lookup_failures
        return figures

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for msgpack or JSON."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Self:
        return msgspec.convert(plain, cls)

    def _of(self, kind: Kind) -> Transfers:
        return self.transfers.get(kind) or self.transfers.setdefault(kind, Transfers())


class PrometheusMetrics:
    """The metrics that `Stats` feed. docs/operations.md lists the same.

    Their names begin with the engine's `prefix`, such as "vllm:", and they have its `labelnames`. `counter`
    and `histogram` are called as prometheus_client's classes are.
    """

    def __init__(
        self,
        prefix: str,
        labelnames: Sequence[str],
        counter: Callable[..., Any] = prometheus_client.Counter,
        histogram: Callable[..., Any] = prometheus_client.Histogram,
    ) -> None:
        def make(metric: Callable[..., Any], name: str, text: str, *labels: str, **more: Any) -> Any:
            return metric(
                name=f"{prefix}kvflow_{name}", documentation=text, labelnames=[*labelnames, *labels], **more
            )

        self._by_kind = [
            make(counter, "transfers", "Transfers of KV that have ended", "kind"),
            make(counter, "transfer_failures", "Transfers of KV that failed", "kind"),
            make(counter, "transfer_bytes", "Bytes of the transfers that succeeded", "kind"),
            make(histogram, "transfer_seconds", "Time of those that succeeded", "kind", buckets=_BUCKETS),
        ]
        self._lookups = [
            make(counter, "store_queried_tokens", "Tokens that the store was asked for"),
            make(counter, "store_hit_tokens", "Tokens that the store said it had"),
            make(counter, "store_lookup_failures", "Look-ups that found the store out of reach"),
        ]

    def observer(self, labelvalues: Sequence[object]) -> Callable[[Stats], None]:
        """Make every series with these labels, at 0, and give the function that adds to them."""
        by_kind = {kind: [each.labels(*labelvalues, kind) for each in self._by_kind] for kind in KINDS}
        queried, hit, failed = (each.labels(*labelvalues) if labelvalues else each for each in self._lookups)

        def observe(stats: Stats) -> None:
            for kind, each in stats.transfers.items():
                count, failures, nbytes, times = by_kind[kind]
                count.inc(each.count)
                failures.inc(each.failures)
                nbytes.inc(each.nbytes)
                for seconds in each.seconds:
                    times.observe(seconds)
            queried.inc(stats.queried_tokens)
            hit.inc(stats.hit_tokens)
            failed.inc(stats.lookup_failures)

        return observe

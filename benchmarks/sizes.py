"""How much work each workload does. The harness has those that `kvflow bench` runs too."""

from dataclasses import dataclass

from benchmarks.traces import Trace
from kvflow.cli.harness import sizes as shared
from kvflow.cli.harness.sizes import MLA_LAYER, MLA_LAYERS, Geometry


@dataclass(frozen=True)
class Model:
    """A prompt's cache, in bfloat16."""

    layers: int
    heads: int
    head_size: int
    tokens: int


@dataclass(frozen=True)
class Split:
    """How one side holds a model's cache."""

    tp: int
    block_size: int
    axes: str


@dataclass(frozen=True)
class Sizes(shared.Sizes):
    bulk: Geometry
    model: Model
    live_offers: int
    stored_keys: int  # `keys` also has a node with a hundredth as many
    replay_requests: int  # in the seeded trace
    replay_blocks: int  # the small memory; the large one and the disk hold ten times as many
    streams: int  # `proxy` also opens five times as many
    time_scale: int  # how many times faster `routing` plays a trace
    peers: int  # the usual number; `scale` also takes ten times as many
    registrations: int  # likewise
    layer_regions: int  # likewise, for `registering`
    cold_blocks: int
    matrix_side: int
    idle_seconds: float
    fault_timeout: float = 75
    traces: tuple[Trace, ...] = ()  # replayed after the seeded one


FULL = Sizes(
    **vars(shared.FULL),
    bulk=Geometry(MLA_LAYER * MLA_LAYERS, blocks=120, moved=120),  # just over 1 GiB
    model=Model(layers=80, heads=8, head_size=128, tokens=1024),  # Llama-3-70B
    live_offers=100_000,
    stored_keys=10_000_000,
    replay_requests=8000,
    replay_blocks=2000,
    streams=2000,
    time_scale=60,
    peers=20,
    registrations=100,
    layer_regions=200,
    cold_blocks=4096,  # 128 MiB at each end, which is more than the processor caches
    matrix_side=8192,
    idle_seconds=5,  # long enough to include heartbeats
)

SMOKE = Sizes(
    **vars(shared.SMOKE),
    bulk=Geometry(MLA_LAYER * 2, blocks=16, moved=16),
    model=Model(layers=2, heads=8, head_size=128, tokens=128),
    live_offers=1000,
    stored_keys=30_000,
    replay_requests=200,
    replay_blocks=200,
    streams=20,
    time_scale=600,
    peers=1,
    registrations=4,
    layer_regions=4,
    cold_blocks=16,
    matrix_side=64,
    idle_seconds=0.1,
)


def sweep_rounds(sizes: Sizes) -> int:
    return max(1, sizes.rounds // 2)

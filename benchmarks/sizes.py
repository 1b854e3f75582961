"""How much work each workload does. `method/sizes.py` has those that `kvflow bench` runs too."""

from dataclasses import dataclass

from benchmarks.method import sizes as shared
from benchmarks.method.sizes import KIB, MIB, MLA_LAYER, MLA_LAYERS, Shape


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
    bulk: Shape
    model: Model
    live_offers: int
    stored_keys: int
    streams: int
    peers: int  # the usual number; `scale` also takes ten times as many
    registrations: int  # likewise
    idle_seconds: float
    patience: float = 75


FULL = Sizes(
    **vars(shared.FULL),
    bulk=Shape(MLA_LAYER * MLA_LAYERS, blocks=120, moved=120),  # just over 1 GiB
    model=Model(layers=80, heads=8, head_size=128, tokens=1024),  # Llama-3-70B
    live_offers=100_000,
    stored_keys=1_000_000,
    streams=2000,
    peers=20,
    registrations=100,
    idle_seconds=5,  # long enough to include heartbeats
)

SMOKE = Sizes(
    **vars(shared.SMOKE),
    bulk=Shape(MLA_LAYER * 2, blocks=16, moved=16),
    model=Model(layers=2, heads=8, head_size=128, tokens=128),
    live_offers=1000,
    stored_keys=20_000,
    streams=20,
    peers=1,
    registrations=4,
    idle_seconds=0.1,
)


def sweep_rounds(sizes: Sizes) -> int:
    return max(1, sizes.rounds // 2)


def size_label(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"

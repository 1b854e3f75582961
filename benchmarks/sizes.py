"""How much work each workload does."""

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Shape:
    """A pool of `blocks` blocks, of which a round moves `moved`."""

    block_nbytes: tuple[int, ...]  # in each tensor
    blocks: int
    moved: int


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
class Sizes:
    paged: Shape
    small: Shape
    bulk: Shape
    model: Model
    live_offers: int
    stored_keys: int
    in_flight: int
    streams: int
    pings: int
    rounds: int
    idle_seconds: float
    patience: float = 75


# DeepSeek-R1 in bfloat16, 128 tokens to a block: a latent and a rope tensor in each layer.
_MLA_LAYER = (128 * KIB, 16 * KIB)

FULL = Sizes(
    paged=Shape(_MLA_LAYER * 61, blocks=128, moved=32),
    small=Shape((4 * KIB,) * 64, blocks=4096, moved=256),
    bulk=Shape(_MLA_LAYER * 61, blocks=120, moved=120),  # just over 1 GiB
    model=Model(layers=80, heads=8, head_size=128, tokens=1024),  # Llama-3-70B
    live_offers=100_000,
    stored_keys=1_000_000,
    in_flight=64,
    streams=2000,
    pings=256,
    rounds=7,
    idle_seconds=5,  # long enough to include heartbeats
)

SMOKE = Sizes(
    paged=Shape(_MLA_LAYER * 2, blocks=16, moved=4),
    small=Shape((4 * KIB,) * 4, blocks=64, moved=16),
    bulk=Shape(_MLA_LAYER * 2, blocks=16, moved=16),
    model=Model(layers=2, heads=8, head_size=128, tokens=128),
    live_offers=1000,
    stored_keys=20_000,
    in_flight=8,
    streams=20,
    pings=8,
    rounds=1,
    idle_seconds=0.1,
)

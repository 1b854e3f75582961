"""How much work each workload does."""

from dataclasses import dataclass, replace

KIB = 1024
MIB = 1024 * KIB

# DeepSeek-R1 caches a latent and a rope vector for each token, in bfloat16.
MLA_LAYERS = 61
MLA_BLOCK_TOKENS = 128
MLA_LAYER = tuple(MLA_BLOCK_TOKENS * dim * 2 for dim in (512, 64))  # a block's bytes in each tensor

PINGS = {"read 4 KiB": ("pull", 4 * KIB), "write 32 KiB": ("push", 32 * KIB)}
RANKS = 2, 4


@dataclass(frozen=True)
class Geometry:
    """A pool of `blocks` blocks, of which a round moves `moved`."""

    block_nbytes: tuple[int, ...]  # in each tensor
    blocks: int
    moved: int

    @property
    def pool_nbytes(self) -> int:
        return sum(self.block_nbytes) * self.blocks

    @property
    def moved_nbytes(self) -> int:
        return sum(self.block_nbytes) * self.moved


@dataclass(frozen=True)
class Sizes:
    paged: Geometry
    small: Geometry
    sweep: tuple[Geometry, ...]  # by rising block size, which is the same in all of a pool's tensors
    in_flight: int
    pings: int
    rounds: int

    @property
    def concurrent(self) -> Geometry:
        return replace(self.paged, moved=self.in_flight)

    def ping(self, nbytes: int) -> Geometry:
        return Geometry((nbytes,), blocks=self.pings, moved=self.pings)


def size_label(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"


def _sweep(tensors: int, round_nbytes: int) -> tuple[Geometry, ...]:
    """Blocks of 4 KiB to 4 MiB. A round moves a quarter of the pool, so that few of them are neighbours."""
    moved = {nbytes: round_nbytes // tensors // nbytes for nbytes in (4 * KIB * 4**n for n in range(6))}
    return tuple(Geometry((nbytes,) * tensors, 4 * count, count) for nbytes, count in moved.items())


FULL = Sizes(
    paged=Geometry(MLA_LAYER * MLA_LAYERS, blocks=128, moved=32),
    small=Geometry((4 * KIB,) * 64, blocks=4096, moved=256),
    sweep=_sweep(tensors=8, round_nbytes=128 * MIB),
    in_flight=64,
    pings=256,
    rounds=7,
)

SMOKE = Sizes(
    paged=Geometry(MLA_LAYER * 2, blocks=16, moved=4),
    small=Geometry((4 * KIB,) * 4, blocks=64, moved=16),
    sweep=_sweep(tensors=1, round_nbytes=4 * MIB),
    in_flight=8,
    pings=8,
    rounds=1,
)

"""A scheduler's place in its server, and which of another server's it exchanges KV with."""

from typing import NamedTuple


class Rank(NamedTuple):
    """Data parallelism is counted over both of SGLang's kinds, and `tp` is attention's."""

    tp: int = 0
    tp_size: int = 1
    stage: int = 0
    stages: int = 1
    dp: int = 0
    dp_size: int = 1

    @property
    def number(self) -> int:
        return (self.dp * self.stages + self.stage) * self.tp_size + self.tp

    @property
    def total(self) -> int:
        return self.dp_size * self.stages * self.tp_size

    @property
    def leads(self) -> bool:
        """Whether it speaks for the ranks that serve a request together."""
        return self.tp == self.stage == 0

    def partners(self, tp_size: int) -> range:
        """Those of `tp_size` ranks whose share of the heads overlaps this one's. The relation is mutual."""
        return range(self.tp * tp_size // self.tp_size, -(-(self.tp + 1) * tp_size // self.tp_size))

"""What a scheduler and its workers tell each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...memory.layout import Layout
from .groups import Span
from .prompts import Tokens
from .refusals import Refusal


class WorkerInfo(NamedTuple):
    """What each worker tells the scheduler at start-up."""

    endpoint: str
    weights: str
    layouts: list[Layout]
    can_prefill: bool


class Fetch(NamedTuple):
    tickets: list[str]
    spans: list[Span]  # One for each group.

    @property
    def blocks(self) -> list[int]:
        return [block for span in self.spans for block in span.blocks]


class Offer(NamedTuple):
    key: str
    spans: list[Span]


class Prefix(NamedTuple):
    """Whole blocks to get from the store."""

    keys: list[bytes]
    blocks: list[int]


class Save(NamedTuple):
    """A request's leading blocks, to put in the store."""

    tokens: Tokens
    blocks: list[int]
    block_size: int
    lookahead: int

    def keys(self) -> list[bytes]:
        return self.tokens.keys(len(self.blocks), self.block_size, self.lookahead)


class Hold(NamedTuple):
    """Why a finished request keeps its blocks."""

    offer: Offer | None
    save: Save | None


@dataclass
class StepMetadata:
    """What one step asks of the workers, by request. Each worker reports each of them exactly once."""

    loads: dict[str, Fetch | Prefix] = field(default_factory=dict)
    holds: dict[str, Hold] = field(default_factory=dict)


@dataclass
class Report:
    released: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)  # Nothing more is written for them.
    failed: dict[str, list[int]] = field(default_factory=dict)  # The loads that failed, and their blocks.
    causes: dict[str, Refusal] = field(default_factory=dict)  # Of loads that a later report has as failed.
    # For each save that fell short, how many of its leading blocks the store has. It is released no earlier.
    short_saves: dict[str, int] = field(default_factory=dict)

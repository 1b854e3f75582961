"""One line of the report."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvflow._util.log import safe_line


class Finding(NamedTuple):
    """`notes` say why it is not better, and what to change."""

    subject: str
    verdict: Literal["ok", "limited", "no", "n/a"]
    text: str
    notes: Sequence[str] = ()

    @classmethod
    def working(cls, subject: str, text: str, notes: Sequence[str]) -> "Finding":
        return cls(subject, "limited" if notes else "ok", text, notes)

    @property
    def works(self) -> bool:
        return self.verdict in ("ok", "limited")

    def show(self) -> None:
        lines = [
            f"{self.subject:<12}{self.verdict:<9}{self.text}",
            *(f"{'':21}- {note}" for note in self.notes),
        ]
        print(*map(safe_line, lines), sep="\n", flush=True)

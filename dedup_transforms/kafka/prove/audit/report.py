"""What an audit has found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from dedup_transforms.kafka.prove.scanner import NOWHERE, Numbers

FAULTS: Final = ("lost", "doubled", "foreign")
UNCERTAIN: Final = "uncertain"
MOST_LISTED: Final = 1000


class Finding(NamedTuple):
    spot: int
    why: str
    other: int
    """The spot that `why` ends with, or NOWHERE."""


@dataclass
class Report:
    records: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    """By output, and by kind of finding."""
    without_topic: Counter[str] = field(default_factory=Counter)
    """Those of each output's count that are in no topic, and are explained."""
    findings: dict[str, list[Finding]] = field(
        default_factory=lambda: {own: [] for own in (*FAULTS, UNCERTAIN)}
    )
    doubts: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        if any(self.counts[kind] for kind in FAULTS):
            return 1
        return 2 if self.doubts or self.counts[UNCERTAIN] else 0

    def add(self, kind: str, why: str, spots: Numbers, others: Numbers | None = None) -> None:
        """It lists those with the lowest offsets."""
        self.counts[kind] += len(spots)
        listed = spots.argsort()[:MOST_LISTED]
        found = [
            Finding(int(spots[at]), why, NOWHERE if others is None else int(others[at])) for at in listed
        ]
        self.findings[kind] = sorted(self.findings[kind] + found)[:MOST_LISTED]

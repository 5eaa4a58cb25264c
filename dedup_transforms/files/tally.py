"""What judging has found so far, and the summary and the warnings that come of it. It knows of no files."""

from collections.abc import Callable, Mapping
from typing import Any, Final

import msgspec
import numpy as np

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.micros import NEVER, show_time
from dedup_transforms.core.rules.ledger import Times, Verdicts
from dedup_transforms.core.rules.rules import LATE, Verdict
from dedup_transforms.core.settings import Settings
from dedup_transforms.files.advice import Needs, Retries
from dedup_transforms.files.delays import Delays

DELETED: Final = len(Verdict)
"""In place of UNIQUE, for a latest version that --delete-when is true of."""
OUTPUTS: Final = (*(verdict.output for verdict in Verdict), "deleted")
"""By verdict."""
_MANY_LATE: Final = 100

Place = Callable[[int], str]
"""Says where the record at a position is."""


class Finding(msgspec.Struct):
    """Records of one kind: where the first was, what there is to say of it, and how many there were."""

    place: str
    message: str
    count: int = 0


class Leap(msgspec.Struct):
    """A record that moved the watermark by more than the lateness, and how many it made late."""

    place: str = ""
    time: int = NEVER
    victims: int = 0


class Tally(msgspec.Struct):
    counts: list[int]
    """By verdict, for those that can be given."""
    invalid: dict[str, Finding] = {}
    below_floor: int = 0
    evicted: int = 0
    time_range: tuple[int, int] | None = None
    disorder: Delays = msgspec.field(default_factory=Delays)
    retries: Delays = msgspec.field(default_factory=Delays)
    needs: Needs = msgspec.field(default_factory=Needs)
    last_leap: Leap = msgspec.field(default_factory=Leap)
    worst_leap: Leap = msgspec.field(default_factory=Leap)
    notes: list[str] = []

    @property
    def records(self) -> int:
        return sum(self.counts)

    @property
    def has_valid(self) -> bool:
        return self.records > self.counts[Verdict.INVALID]

    def count(self, output: str) -> int:
        return dict(zip(OUTPUTS, self.counts, strict=False)).get(output, 0)

    def add(self, verdicts: Verdicts, problems: Mapping[int, BadRecord], place: Place) -> None:
        """`verdicts` are those of the valid records, and `problems` those of the others, by position."""
        self.counts = [had + int(np.count_nonzero(verdicts == at)) for at, had in enumerate(self.counts)]
        self.counts[Verdict.INVALID] += len(problems)
        for at, problem in problems.items():
            if problem.reason not in self.invalid:
                self.invalid[problem.reason] = Finding(place(at), problem.message)
            self.invalid[problem.reason].count += 1

    def add_times(self, times: Times, watermarks: Times | None = None) -> None:
        """Of valid records. `watermarks` are as each found it, where one can make a record late."""
        if len(times):
            extremes = (int(times.min()), int(times.max()), *(self.time_range or ()))
            self.time_range = min(extremes), max(extremes)
        if watermarks is not None:
            self.disorder.add(np.maximum(watermarks, times) - times)

    def add_retries(self, retries: Retries) -> None:
        self.needs.add_retries(retries)
        self.retries.add(retries.delays)

    def blame(self, times: Times, marks: Times, verdicts: Verdicts, lateness: int, place: Place) -> None:
        """Finds what made valid records late. `marks` are the watermarks before each, and after the last."""
        leaps = np.flatnonzero((times > marks[:-1] + lateness) & (marks[1:] >= times))
        late = np.flatnonzero(verdicts == LATE)
        self.below_floor += int((times[late] + lateness >= marks[late]).sum())

        # Suspect 0 is the last leap of earlier calls.
        suspects = leaps.searchsorted(late)
        leap_times = np.r_[self.last_leap.time, times[leaps]]
        victims = np.bincount(
            suspects[times[late] + lateness < leap_times[suspects]], minlength=len(leap_times)
        )
        victims[0] += self.last_leap.victims

        def leap(suspect: int) -> Leap:
            where = place(leaps[suspect - 1]) if suspect else self.last_leap.place
            return Leap(where, int(leap_times[suspect]), int(victims[suspect]))

        if victims.max() > self.worst_leap.victims:
            self.worst_leap = leap(int(victims.argmax()))
        self.last_leap = leap(len(leaps))

    def summary(self, settings: Settings) -> dict[str, Any]:
        summary: dict[str, Any] = {"version": 1, "records": self.records}
        summary.update(zip(OUTPUTS, self.counts, strict=False))
        summary["invalid_by_reason"] = {reason: found.count for reason, found in sorted(self.invalid.items())}
        summary["keys_evicted"] = self.evicted
        if self.time_range is not None:
            summary["earliest_time"], summary["latest_time"] = map(show_time, self.time_range)
        if self.time_range is not None and self.disorder.bins:
            summary["out_of_order"], summary["retry_delay"] = self.disorder.summary(), self.retries.summary()
            summary |= self.needs.advise(settings, self.disorder, self.retries, self.time_range)
        return {**summary, "warnings": [*self.notes, *self._warnings(summary)]}

    def _warnings(self, summary: Mapping[str, Any]) -> list[str]:
        warnings = [
            f"{_records(found.count)} invalid ({reason}), first at {found.place}: {found.message}"
            for reason, found in sorted(self.invalid.items())
        ]
        leap = self.worst_leap
        if leap.victims >= min(_MANY_LATE, max(self.counts[LATE] / 10, 1)):
            warnings.append(
                f"{leap.place} leaps ahead to {show_time(leap.time)}, so that {_records(leap.victims)} late."
                " If its time is wrong, correct or remove it; if not, sort the input by time or give"
                f" {advised_flags(summary, '100%')}"
            )
        if self.below_floor:
            cause = "of --max-keys: raise it" if self.evicted else "an earlier run let keys go"
            warnings.append(f"{_records(self.below_floor)} late though within the lateness, because {cause}")
        if self.evicted:
            warnings.append(f"--max-keys was reached: {self.evicted:,} keys were forgotten early")
        return warnings


def advised_flags(summary: Mapping[str, Any], share: str) -> str:
    lateness, lifetime = summary["suggested_lateness"][share], summary["suggested_lifetime"]
    return f"--allowed-lateness {lateness}" + (f" --lifetime {lifetime}" if lifetime else "")


def _records(count: int) -> str:
    return "1 record is" if count == 1 else f"{count:,} records are"

"""The lateness and the lifetime that a run's records needed.

Under the advice no record is late, and no retry that the run caught comes out again. If none was late in
the run, the unique records are the very same.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from dedup_transforms.core.micros import LATEST, NEVER, number_micros, show_duration
from dedup_transforms.core.records.times import LOOKALIKES, guess_unit
from dedup_transforms.core.rules.ledger import Times
from dedup_transforms.core.settings import Settings
from dedup_transforms.files.delays import Delays
from dedup_transforms.files.watermark import HOUR


class Retries(NamedTuple):
    delays: Times
    """From the time of each one's original to the watermark at its arrival."""
    shifts: Times
    """From the time of each one's original to its own."""
    forgot_keys: bool


class Needs(msgspec.Struct):
    """What the histograms of delays don't tell."""

    shift: int = 0
    """The most that a retry's time was from its original's."""
    shifted_delay: int = 0
    """The longest delay of a retry that had a new time."""
    same_leaps: tuple[int, int] = (0, LATEST)
    """From which lateness, and below which, the same times are leaps as in this run."""
    highest: int = NEVER
    behind_highest: int = 0
    """The most that a record would have been behind the watermark, if leaps moved it too."""
    forgot_keys: bool = False
    has_repeated_hour: bool = False

    def add_leaps(self, times: Times, earliest: Times, watermarks: Times, lateness: int) -> None:
        """For a `Watermark`'s, since another lateness makes other times its leaps."""
        highest = np.maximum(np.maximum.accumulate(earliest), max(self.highest, int(watermarks[0])))
        self.highest = int(highest[-1])
        self.has_repeated_hour |= bool((times != earliest).any())
        self.behind_highest = max(self.behind_highest, int((highest - times).max()))
        far = (earliest > watermarks + HOUR) & (watermarks != NEVER)
        leads, (least, most) = earliest[far] - watermarks[far] - HOUR, self.same_leaps
        self.same_leaps = (
            int(leads[leads <= lateness].max(initial=least)),
            int(leads[leads > lateness].min(initial=most)),
        )

    def add_retries(self, retries: Retries) -> None:
        self.forgot_keys = retries.forgot_keys
        self.shift = int(np.abs(retries.shifts).max(initial=self.shift))
        self.shifted_delay = int(retries.delays[retries.shifts != 0].max(initial=self.shifted_delay))

    def advise(
        self, settings: Settings, disorder: Delays, retries: Delays, times: tuple[int, int]
    ) -> dict[str, Any]:
        """The summary's members. `times` are the earliest and the latest."""
        most, every = disorder.covering(999), disorder.covering(1000)
        rules, lifetime, span = settings.rules, settings.rules.lifetime, times[1] - times[0]
        if lifetime is None:  # the lateness must hold a key until its retry, for those who take it alone
            if self._can_have_lifetime(settings, *times):
                lifetime = self._lifetime(rules.lateness, every, span)
            elif every > rules.lateness:  # a late record may be a retry of any earlier one
                most = every = max(every, span)
            most = max(most, min(self.shifted_delay, rules.lateness))
            every = max(every, min(retries.covering(1000), rules.lateness))
            if self.forgot_keys:  # a slower watermark would hold a key that came out twice
                every = max(every, self.same_leaps[0])
        most, every = (
            max(one, self.behind_highest + self.shift) if one >= self.same_leaps[1] else one
            for one in (most, every)
        )
        return {
            "suggested_lateness": {"99.9%": show_duration(most), "100%": show_duration(every)},
            "suggested_lifetime": lifetime and show_duration(lifetime),
        }

    def _can_have_lifetime(self, settings: Settings, first: int, last: int) -> bool:
        """One would make some times invalid, and doesn't go with keeping the latest."""
        reader = settings.times.times
        ranges = () if reader.unit or reader.format else LOOKALIKES.values()
        bounds = ([number_micros(bound, guess_unit(bound)) for bound in pair] for pair in ranges)
        may_look_alike = any(least <= last and first < most for least, most in bounds)
        return not (settings.keeps_latest or self.has_repeated_hour or may_look_alike)

    def _lifetime(self, lateness: int, disorder: int, span: int) -> int | None:
        if disorder > lateness:  # a late record may be a retry of any earlier one
            return 2 * span or None
        # A key that was forgotten and came out again did so more than this after its last record.
        lifetime = min(2 * self.shift, lateness - disorder) if self.forgot_keys else 2 * self.shift
        return lifetime if lifetime > self.shift else None

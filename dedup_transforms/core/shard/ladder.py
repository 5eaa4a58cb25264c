"""Learning the runner's watermark from event-time timers. No Beam here: each step returns the timers to set.

A DoFn can't read the watermark, but a timer that fires at `T` proves that the watermark has reached `T`. So
a shard keeps the highest `T` that has fired, and a ladder of timers ahead of it:

- **Rung** `i` sits at the next multiple of `resolution * 2**i`. A steady watermark fires about two rungs a
  tick, and a jump of any size is found in one round of timers for each binary digit of it. Runners fire
  timers out of order, so the value only ever rises.
- **Probes** sit behind the wall clock and behind the first records' timestamps, where the watermark probably
  is. They spare a fresh job most of the climb from 1970, and prove no more than any other timer.
- The **end** timer, at the end of time, stops the ladder; a job would never drain without it.

The end of time may be a lie: Flink can send it just before a savepoint, and the job then carries on. All
timers fire on the way there, so what was learned is thrown away at an end, and the next records start the
ladder again. A tick too far ahead of the wall clock is an end as well, but that watermark may stay where it
is, so it is *doubted* until a timer set there has failed to fire.

A tick therefore never makes a shard forget. It sets a **sweep** timer in the past, which fires a round
later, when an end would have shown itself, and forgets only what that tick had passed.
"""

from dataclasses import dataclass
from typing import Final

import msgspec

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.micros import NEVER, DurationLike, read_duration
from dedup_transforms.core.shard import names

START_OF_TIME: Final = -9_223_372_036_854_775_000
"""Beam's lowest timestamp."""
END_OF_TIME: Final = 9_223_371_950_454_775_000
"""The last timestamp of Beam's global window."""
TIMER_STEP: Final = 1000
"""Runners keep timers in milliseconds."""

_PROBES: Final = 12

Timers = dict[str, int]
"""Timers to set: times by tag. Setting a tag again moves its timer."""


class Progress(msgspec.Struct):
    """What a shard knows of the watermark. It is stored: see docs/internals/formats.md."""

    learned: int = NEVER
    running: bool = False
    resolution: int = 0
    probed: bool = False
    doubted: int = NEVER


@dataclass(frozen=True)
class Ladder:
    resolution: int
    max_future: int | None

    @classmethod
    def from_settings(cls, resolution: DurationLike, max_future: int | None) -> "Ladder":
        micros = read_duration(resolution, "resolution")
        if not micros or micros % TIMER_STEP:
            raise SettingError(
                "$resolution must be a whole number of milliseconds, not $value", value=brief(resolution)
            )
        return cls(micros, max_future)

    @property
    def most_rounds(self) -> int:
        """After this many rounds of timers, the ladder has found a jump of any size."""
        return len(self._rungs(NEVER)) + 2

    def start(self, progress: Progress, now: int) -> Timers:
        progress.running, progress.resolution, progress.probed = True, self.resolution, False
        timers = self._rungs(progress.learned) | self._probes(names.CLOCK_PROBE, now, progress)
        timers[names.END] = END_OF_TIME
        if progress.doubted != NEVER:
            timers[names.DOUBTED] = progress.doubted
        return timers

    def probe(self, progress: Progress, newest_stamp: int) -> Timers:
        """Called for the first records after a start."""
        progress.probed = True
        # Flink lets the watermark up to the lowest timer that the last bundle set, so the rungs go too.
        return self._rungs(progress.learned) | self._probes(names.STAMP_PROBE, newest_stamp, progress)

    def is_too_far(self, time: int, now: int) -> bool:
        return self.max_future is not None and time - now > self.max_future

    def climb(self, progress: Progress, tag: str, time: int) -> Timers:
        """Takes in a timer that has fired."""
        before = self._rungs(progress.learned)
        progress.learned = max(progress.learned, time)
        after = self._rungs(progress.learned)
        return {rung: at for rung, at in after.items() if rung == tag or at != before.get(rung)}

    def release_time(self, horizon_needed: int, lateness: int) -> int:
        """A time that the watermark downstream of a ladder can't reach before its horizon reaches this one.

        The lowest rung holds that watermark back, at most one resolution ahead of what was learned.
        """
        time = max(horizon_needed + lateness, 1) + self.resolution
        return min(-(-time // TIMER_STEP) * TIMER_STEP, END_OF_TIME)

    def _rungs(self, learned: int) -> Timers:
        rungs: Timers = {}
        step = self.resolution
        while (at := (max(learned, 0) // step + 1) * step) < END_OF_TIME:
            rungs[str(len(rungs))] = at
            step *= 2
        if learned < 0:
            rungs[names.LOWEST_RUNG] = 0
        return rungs

    def _probes(self, name: str, guess: int, progress: Progress) -> Timers:
        tick = min(guess, END_OF_TIME - 1) // self.resolution
        times = {f"{name}{i}": (tick + 1 - 2**i) * self.resolution for i in range(_PROBES)}
        return {tag: at for tag, at in times.items() if at > max(progress.learned, 0)}

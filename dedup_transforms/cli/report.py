"""What the files command says on standard error: progress while it runs, and a summary at the end."""

import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Final

from dedup_transforms.cli.errors import say
from dedup_transforms.core.settings import Settings
from dedup_transforms.files.job import Job
from dedup_transforms.files.tally import OUTPUTS, Tally, advised_flags

_BAR_WIDTH: Final = 24
QUIET_SECONDS = 1.0
_REDRAW_SECONDS: Final = 0.1
_CLEAR_LINE: Final = "\r\x1b[K"
_REMEDIES: Final = {
    "key": "Name a field that every record has a value in",
    "time": "Check --time, and say how to read it with --time-format or --time-unit",
    "version": "Give --order-by a field that every record has a number or a time in",
    "payload": "Check what is compared, and any --delete-when",
}


class Bar:
    """A bar on a terminal, once the run has proved long."""

    def __init__(self, is_wanted: bool = True) -> None:
        self._draws, self._drawn = is_wanted and sys.stderr.isatty(), False
        self._next_draw = time.monotonic() + QUIET_SECONDS

    def draw(self, done: str, share: float | None) -> None:
        if self._draws and time.monotonic() >= self._next_draw:
            self._next_draw, self._drawn = time.monotonic() + _REDRAW_SECONDS, True
            bar = "" if share is None else f"[{'#' * int(share * _BAR_WIDTH):-<{_BAR_WIDTH}}] {share:4.0%}  "
            line = (bar + done)[: shutil.get_terminal_size().columns - 1]
            print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._drawn:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


class ProgressBar(Bar):
    """That of files. A live stream's faults are told as they come."""

    def __init__(self, job: Job) -> None:
        records_on_screen = job.output is None and sys.stdout.isatty()
        super().__init__(not records_on_screen)
        self._tells_invalid = job.is_live and (job.output or "invalid" in job.discard)
        self._told: set[str] = set()

    def __call__(self, tally: Tally, share: float | None) -> None:
        for reason in sorted(tally.invalid.keys() - self._told) if self._tells_invalid else ():
            self._told.add(reason)
            self.clear()
            say(f"warning: {tally.invalid[reason].place} is invalid: {tally.invalid[reason].message}")
        self.draw(f"{tally.records:,} records" if tally.records else "reading", share)


def print_summary(tally: Tally, settings: Settings) -> None:
    summary = tally.summary(settings)
    if tally.records and not tally.has_valid:
        reason, found = max(tally.invalid.items(), key=lambda pair: pair[1].count)
        remedy = _REMEDIES.get(reason.rpartition("_")[2], "Check --format and --encoding")
        ending = "" if "--" in found.message else f" {remedy}."  # or it names its own
        say(f"No record is valid. At {found.place}: {found.message}.{ending}")
    for line in _summary_lines(summary, settings):
        say(line)


def _summary_lines(summary: Mapping[str, Any], settings: Settings) -> Iterator[str]:
    possible = (
        name for name in OUTPUTS if name in summary and (name != "conflicts" or settings.rules.compares)
    )
    outputs = sorted(possible, key=["late", "invalid"].count)
    yield f"{summary['records']:,} records: " + ", ".join(f"{summary[name]:,} {name}" for name in outputs)
    if "earliest_time" in summary:
        yield f"Event times run from {summary['earliest_time']} to {summary['latest_time']}."
    if "out_of_order" in summary:
        yield from _histogram("How far out of order records were:", summary["out_of_order"])
        yield from _histogram("How long after the original retries came:", summary["retry_delay"])
        most, every = (advised_flags(summary, share) for share in summary["suggested_lateness"])
        if most == every:
            yield f"{every} would keep all of the records."
        else:
            yield f"{most} would keep 99.9% of the records, and {every} all of them."
        if summary["late"] and summary["suggested_lifetime"] and settings.rules.lifetime is None:
            yield "That lifetime is long, as any late record may be a retry. A run with none late can tell."
    yield from (f"warning: {warning}" for warning in summary["warnings"])


def _histogram(title: str, delays: Mapping[str, Any]) -> Iterator[str]:
    bars = [bar for bar in delays["histogram"] if bar["records"]]
    if bars:
        yield title
    tallest = max((bar["records"] for bar in bars), default=0)
    for bar in bars:
        label = {None: "over 1d", "0s": "0s"}.get(bar["up_to"], f"up to {bar['up_to']}")
        length = -(-bar["records"] * _BAR_WIDTH // tallest)
        yield f"  {label:>11}  {'#' * length:<{_BAR_WIDTH}}  {bar['records']:,}"

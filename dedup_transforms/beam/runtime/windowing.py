"""The steps of `windowed`: they put unique records in windows that fire once, with all of them.

A shard judges by the watermark that it has learned, and its lowest rung keeps the watermark downstream within
one `resolution` of that (core/shard/ladder.py). So a record that it lets through is never more than the
lateness plus the resolution behind. The windows allow that much, and fire only when they close.
"""

from collections.abc import Iterator
from typing import Any, Final, NoReturn

import apache_beam as beam
from apache_beam.transforms.trigger import AccumulationMode
from apache_beam.transforms.window import GlobalWindows, Sessions, TimestampedValue, WindowFn
from apache_beam.utils.timestamp import Duration, Timestamp

from dedup_transforms.beam.runtime.inputs import most_behind, runs_on
from dedup_transforms.beam.runtime.internals import NeverTrigger, QuickDoFn, steps_after
from dedup_transforms.beam.runtime.prism_sessions import hold_for_sessions
from dedup_transforms.beam.runtime.unpacking import Unpack
from dedup_transforms.core.errors import BadRecord, SettingError, SettingTypeError, brief
from dedup_transforms.core.micros import EARLIEST, LATEST, NEVER
from dedup_transforms.core.records.reading import EventTimeReader, parse_record
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder

_FOR_EVER: Final = LATEST - EARLIEST


class Windowed(beam.PTransform):
    """`unpacker` is None where ReadKafka feeds the transform: its elements have their event times already."""

    def __init__(
        self, windows: WindowFn, settings: Settings, ladder: Ladder | None, unpacker: Unpack | None
    ) -> None:
        super().__init__()
        if not isinstance(windows, WindowFn):
            raise SettingTypeError(
                "$windows must be a WindowFn, such as FixedWindows(60), not $value", value=brief(windows)
            )
        if ladder and isinstance(windows, GlobalWindows):
            raise SettingError("the global window of a stream never ends: give $windows that do")
        self._windows, self._settings, self._ladder, self._unpacker = windows, settings, ladder, unpacker

    def after(self, label: str, unique: beam.PCollection) -> beam.PCollection:
        """Applies it to the output of the transform with this label."""
        steps = steps_after([unique], until=lambda _: True)
        calls = 1 + sum(isinstance(step.parent.transform, Windowed) for step in steps)
        return unique | names.WINDOWED.format(label=label) + f" {calls}" * (calls > 1) >> self

    def expand(self, unique: beam.PCollection) -> beam.PCollection:
        settings, ladder = self._settings, self._ladder
        stamp = _Stamp(settings, self._unpacker, -settings.rules.lateness if ladder else NEVER)
        stamped = unique | names.STAMP >> beam.ParDo(stamp).with_output_types(Any)
        stamped.element_type = unique.element_type
        if ladder is None:
            return stamped | names.WINDOW >> beam.WindowInto(self._windows)
        delay = most_behind(ladder, settings.rules.lateness)
        if isinstance(self._windows, Sessions) and runs_on(unique, "PrismRunner", "SwitchingDirectRunner"):
            stamped = hold_for_sessions(stamped, self._windows.gap_size, Duration(micros=delay))
        # This runner doesn't wait for a window's last pane before it closes the window in a second grouping.
        allowed = _FOR_EVER if runs_on(unique, "BundleBasedDirectRunner") else delay
        return stamped | names.WINDOW >> _WindowInto(
            self._windows,
            trigger=_AtClosing(Duration(micros=delay)),
            accumulation_mode=AccumulationMode.DISCARDING,
            allowed_lateness=Duration(micros=allowed),
        )


class _Stamp(QuickDoFn):
    """Only verdicts come back from the shards, so the time is read from the element again."""

    def __init__(self, settings: Settings, unpacker: Unpack | None, first_horizon: int) -> None:
        self._parse = settings.parse
        self._times = EventTimeReader(settings.times.event_time, settings.times.times, None)
        self._unpacker = None if settings.times.event_time is None else unpacker
        self._first_horizon = first_horizon

    def process(self, element: Any, whole: Any = beam.DoFn.WindowedValueParam) -> Iterator[Any]:
        if self._unpacker is None:
            self._check(whole.timestamp_micros)
            yield element
            return
        for own, record in self._unpacker.records(element):
            time = self._read(record)
            self._check(time)
            yield TimestampedValue(own, Timestamp(micros=time))

    def _read(self, record: Any) -> int:
        try:
            return self._times.read_time(parse_record(self._parse, record) if self._parse else record, 0)
        except BadRecord as problem:
            raise ValueError(
                "windowed() reads a unique record's time a second time, and parse or event_time then failed"
                f" ({problem.reason}). They must give the same result each time"
            ) from problem

    def _check(self, time: int) -> None:
        if time < self._first_horizon:
            raise ValueError(
                "windowed() met a record from before 1970, where no watermark is learned, so its window may"
                " have closed. Give event_time a function that raises for such times: they are then invalid"
            )


class _AtClosing(NeverTrigger):
    """Other runners fire `Never` when a window closes. Beam's Python driver closes none, so it needs this."""

    def __init__(self, delay: Duration) -> None:
        self._delay = delay

    def on_element(self, element: Any, window: Any, context: Any) -> None:
        context.set_timer("", beam.TimeDomain.WATERMARK, window.end + self._delay)

    def on_merge(self, to_be_merged: Any, merge_result: Any, context: Any) -> None:
        self.on_element(None, merge_result, context)

    def should_fire(self, time_domain: Any, watermark: Any, window: Any, context: Any) -> bool:
        return bool(watermark >= window.end + self._delay)

    def on_fire(self, watermark: Any, window: Any, context: Any) -> bool:
        return False  # a finished window would drop what came later


class _WindowInto(beam.WindowInto):
    def __reduce__(self) -> NoReturn:
        """Beam runs a direct pipeline as it is if a step can't be pickled, and otherwise from its proto."""
        raise TypeError(
            "the proto would turn this step's trigger into one that the direct runner never fires"
        )

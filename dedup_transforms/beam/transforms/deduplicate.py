"""The deduplicating transform: its settings, and how its steps fit together."""

from collections.abc import Sequence
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, ClassVar, Final, Literal, TypeAlias

import apache_beam as beam
from apache_beam.transforms.window import WindowFn

from dedup_transforms.beam.runtime.explain import run_matches
from dedup_transforms.beam.runtime.feed import feed_of
from dedup_transforms.beam.runtime.graph_checks import Discard
from dedup_transforms.beam.runtime.grouping import ContentRank, count_groups, run_in_order
from dedup_transforms.beam.runtime.internals import application_that_made
from dedup_transforms.beam.runtime.layouts.by_time import ByTime
from dedup_transforms.beam.runtime.layouts.layout import Layout
from dedup_transforms.beam.runtime.layouts.per_key import PerKey
from dedup_transforms.beam.runtime.layouts.sharded import Sharded
from dedup_transforms.beam.runtime.packing import PackElements, PackFn, run_packer
from dedup_transforms.beam.runtime.seeding import PackSeeds, seed_floor
from dedup_transforms.beam.runtime.unpacking import OUTPUTS, Outputs, Unpack, run_unpackers
from dedup_transforms.beam.runtime.windowing import Windowed
from dedup_transforms.beam.transforms.base import JudgingTransform, settings_among
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.micros import NEVER, DurationLike
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.reading import Function, Selector
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, MAX_SHARDS, UNIQUE, Expiry, check_count
from dedup_transforms.core.settings import Settings, cap_warning
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.sorting import judge_in_order
from dedup_transforms.log import LOGGER

_LAYOUTS: Final = (Sharded, ByTime, PerKey)
# Each shard gets an equal part of the cap, and small parts would fill unevenly.
_SMALLEST_SHARD_CAP: Final = 10_000


class DeduplicateOutputs(Outputs):
    """The outputs of `DeduplicateEvents`, by attribute or, as a dict, by name."""

    unique: beam.PCollection
    """The first arrival of each key."""
    duplicates: beam.PCollection
    """Its repeats."""
    conflicts: beam.PCollection
    """Repeats that differ in `compare`."""
    late: beam.PCollection
    """Records that came too late to be judged."""
    invalid: beam.PCollection
    """A row of `element`, `msg`, `stack` and `reason` for each record whose key or time can't be read."""
    matches: beam.PCollection
    """Only with `explain`: a row for each duplicate or conflict."""

    def windowed(self, windows: WindowFn) -> beam.PCollection:
        """The unique records, stamped with their event times, in the windows of those times.

        A grouping after it fires once for each window, with all of its records, when the horizon has passed
        the window's end by `resolution`.

        Args:
            windows: Such as `FixedWindows(60)`, `SlidingWindows(60, 10)` or `Sessions(600)`.
        """
        # Beam copies these outputs when they are given to another transform, so the graph is asked.
        unique = self.unique
        made = isinstance(unique, beam.PCollection) and application_that_made(unique, DeduplicateEvents)
        if not made:
            raise ValueError("windowed() needs the unique output as DeduplicateEvents gave it, in a pipeline")
        transform, source = made.transform, made.inputs[0]
        ladder = None if source.is_bounded else transform._ladder
        unpacker = None if feed_of(unique) else transform._unpacker(source)
        return Windowed(windows, transform._settings, ladder, unpacker).after(made.full_label, unique)


class DeduplicateEvents(JudgingTransform):
    """Lets each idempotency key through once.

    Every element leaves, unchanged, by exactly one output: `unique`, `duplicates`, `late`, `conflicts` (only
    with `compare`), or `invalid` (as a row with `element`, `msg`, `stack` and `reason`). A key is forgotten
    only when all of its retries would be late, so none is emitted twice.

    Args:
        key: A field name or an `Expression`, a list of them, a function of the record, or `CONTENT`.
        event_time: A field name, an `Expression` or a function. Retries must keep it. By default, the
            element's timestamp.
        allowed_lateness: How far behind the watermark a record is still on time: seconds, a `timedelta`, or
            text such as "10m", as for every duration. Needed for unbounded input.
        parse: Turns an element into the record whose fields are read, such as `json.loads`.
        time_unit: "s", "ms", "us", "ns", "days", "excel" or "ticks". By default, a number's size decides.
        time_format: A `strptime` format, for text that is not ISO 8601.
        timezone: The zone of times that name none. By default UTC.
        max_future: A record further ahead of the wall clock than this is invalid. None turns the check off.
        resolution: How finely the watermark is followed.
        shards: The parts that the keys are split into, which bound the parallelism. By default 8, or fewer
            under a small `max_keys`. Saved state fixes it.
        layout: Where keys are held. "sharded" holds their hashes in the workers' memory, and is the fastest.
            "by_time" leaves them in the runner's state, for more than fit in memory: a record then repeats
            only one with the same key and the exact same `event_time`, and `lifetime` and `max_keys` are
            refused. "per_key" holds whole keys, each in state of its own, and is slow. Saved state fixes it.
        key_version: Change it when `key`, `parse` or `compare` is a function whose results change, so that
            saved state is refused rather than misread.
        ignore: Fields to leave out of `CONTENT`.
        lifetime: A key may come out again this far, in event time, from an earlier arrival.
        expiry: "fixed" measures the lifetime from emitted arrivals, "sliding" from every on-time one.
        max_keys: The most keys to hold. The oldest are then forgotten early, and their retries are late.
        compare: Fields, a function or `CONTENT`. A repeat that differs in them is a conflict.
        seen: A bounded PCollection of earlier records, read as the input is. Their keys are remembered before
            any record is judged, and nothing is emitted for them. One that is invalid fails the job. It
            applies only when a job first starts, not at a restore.
        seen_since: The event time from which `seen` is complete, such as "2024-05-01T00:00:00Z". Records
            from before it, plus any lifetime, are late, and those of `seen` from before it are left out.
            Needed with `seen` for unbounded input.
        explain: Adds the output `matches`, with a row for each duplicate or conflict: its `element`, `output`
            and `key`, and the `held_time` of that key when it came.
        deterministic: For bounded input. Judges records in order of event time, and ties by the lowest
            encoding of `CONTENT`, so that the results are the same in whatever order the records come.
        allow_placeholders: Takes a key such as "NA" or "null" for a real one, and not as invalid.
        discard: Outputs whose records are meant to be lost. Otherwise an unread `late`, `invalid` or
            `conflicts` is an error.
    """

    Outputs: TypeAlias = DeduplicateOutputs

    _packer: ClassVar[type[PackFn]] = PackElements
    _unpack: ClassVar[type[Unpack]] = Unpack

    def __init__(
        self,
        key: Selector,
        event_time: Field | Function | None = None,
        allowed_lateness: DurationLike | None = None,
        *,
        parse: Function | None = None,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        max_future: DurationLike | None = "1h",
        resolution: DurationLike = "1s",
        shards: int | None = None,
        layout: Literal["sharded", "by_time", "per_key"] = "sharded",
        key_version: str | int | None = None,
        ignore: Field | Sequence[Field] | None = None,
        lifetime: DurationLike | None = None,
        expiry: Expiry = "fixed",
        max_keys: int | None = None,
        compare: Selector | None = None,
        seen: beam.PCollection | None = None,
        seen_since: float | str | datetime | None = None,
        explain: bool = False,
        deterministic: bool = False,
        allow_placeholders: bool = False,
        discard: Discard = (),
    ) -> None:
        settings = settings_among(locals())
        chosen = self._layout = _choose_layout(layout, settings, shards, explain)
        fields = {"key": key, "event_time": event_time, "compare": compare, "ignore": ignore}
        super().__init__(chosen.settings, chosen.describe(), resolution, chosen.shards, discard, **fields)
        self._seen, self._seed_floor = seen, seed_floor(seen, seen_since, chosen.settings)
        if deterministic and max_keys is not None:
            raise SettingError(
                "$deterministic sorts all the records, so $max_keys caps nothing: leave it out"
            )
        self._is_deterministic = deterministic
        if warning := cap_warning(settings.rules):
            LOGGER.warning("%s", warning)

    def expand(self, source: beam.PCollection) -> Any:
        if self._is_deterministic and not source.is_bounded:
            raise SettingError("$deterministic needs bounded input: a stream is judged as it comes")
        return super().expand(source)

    def _judge(self, source: beam.PCollection, ladder: Ladder | None) -> DeduplicateOutputs:
        layout, settings = self._layout, self._settings
        if ladder is None and settings.rules.max_keys is not None and settings.times.event_time is None:
            raise SettingError("$max_keys forgets the oldest keys, so it needs times: give $event_time")
        feed = feed_of(source)
        if feed and self._packer is PackElements and feed.can_deduplicate(source):
            if self._seen is not None:
                raise SettingError(
                    "$seen is not available where ReadKafka feeds the transform directly: WriteKafkaOnce"
                    " rebuilds the keys from its own topics"
                )
            return self.Outputs(layout.judge_feed(feed, ladder))
        if self._seen is not None and ladder and self._seed_floor == NEVER:
            raise SettingError(
                "the input is unbounded: give $event_time, and $seen_since, the event time from which $seen"
                " is complete. Earlier records could be retries of keys that it lacks"
            )
        shards, sends_keys = layout.shards, layout.sends_keys
        if self._is_deterministic:  # keys are sent so that the rows of a batch travel apart
            shards, sends_keys = count_groups(shards), True
        new_packer = partial(self._packer, settings=settings, shards=shards, sends_keys=sends_keys)
        packs, invalid = run_packer(source, new_packer(source))
        seeds = None if self._seen is None else self._seen | PackSeeds(new_packer, self._seed_floor)
        if self._is_deterministic:
            rank = ContentRank(self._unpacker(source), settings.parse)
            judge = partial(judge_in_order, rules=settings.rules, rank=rank, explains=layout.explains)
            judged = run_in_order(packs, seeds, judge)
        else:
            judged = layout.judge(packs, ladder, seeds)
        outputs = self.Outputs(run_unpackers(judged, source, OUTPUTS, self._unpack), invalid=invalid)
        if layout.explains:
            outputs[names.MATCHES] = run_matches(judged, source, settings, self._unpack)
        return outputs

    def _unpacker(self, source: beam.PCollection) -> Unpack:
        return self._unpack(source, UNIQUE.output, UNIQUE, source.windowing)


def _choose_layout(name: str, settings: Settings, shards: int | None, explains: bool) -> Layout:
    kind = next((kind for kind in _LAYOUTS if kind.name == name), None)
    if kind is None:
        raise SettingError('$layout must be "sharded", "by_time" or "per_key", not $value', value=brief(name))
    max_keys = settings.rules.max_keys
    if kind is not Sharded and max_keys is not None:
        raise SettingError('$max_keys caps the memory of $layout="sharded": leave one of the two out')
    return kind(
        settings.by_time() if kind is ByTime else settings, _choose_shards(shards, max_keys), explains
    )


def _choose_shards(shards: int | None, max_keys: int | None) -> int:
    if shards is None:
        if max_keys is None:
            return DEFAULT_SHARDS
        return min(max(max_keys // _SMALLEST_SHARD_CAP, 1), DEFAULT_SHARDS)
    check_count(shards, "shards", MAX_SHARDS)
    if max_keys is not None and max_keys < shards:
        raise SettingError(f"$max_keys is shared among the shards, so it must be at least $shards ({shards})")
    return shards

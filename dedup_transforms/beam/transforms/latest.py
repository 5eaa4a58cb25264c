"""The transform that keeps each key's latest version: its settings, and how its steps fit together."""

from collections.abc import Sequence
from datetime import tzinfo
from typing import Final, TypeAlias

import apache_beam as beam

from dedup_transforms.beam.runtime.bounded_latest import run_winners
from dedup_transforms.beam.runtime.feed import feed_of
from dedup_transforms.beam.runtime.graph_checks import Discard
from dedup_transforms.beam.runtime.grouping import count_groups
from dedup_transforms.beam.runtime.layouts.sharded import Sharded
from dedup_transforms.beam.runtime.packing import PackElements, run_packer
from dedup_transforms.beam.runtime.unpacking import Outputs, run_unpackers
from dedup_transforms.beam.transforms.base import JudgingTransform, settings_among
from dedup_transforms.core.errors import SettingError
from dedup_transforms.core.micros import DurationLike
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.reading import Function, Selector
from dedup_transforms.core.records.versions import OrderBy
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, Verdict
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder

_OUTPUTS: Final = {
    "latest": Verdict.UNIQUE,
    "superseded": Verdict.SUPERSEDED,
    "duplicates": Verdict.DUPLICATES,
    "conflicts": Verdict.CONFLICTS,
    "late": Verdict.LATE,
}


class LatestOutputs(Outputs):
    """The outputs of `KeepLatest`, by attribute or, as a dict, by name."""

    latest: beam.PCollection
    """On a stream, each record whose version is above its key's. On bounded input, each key's highest."""
    superseded: beam.PCollection
    """Records of a lower version."""
    duplicates: beam.PCollection
    """Further records of the highest version."""
    conflicts: beam.PCollection
    """Those of them that differ in `compare`."""
    late: beam.PCollection
    """Records that came too late to be judged."""
    invalid: beam.PCollection
    """A row of `element`, `msg`, `stack` and `reason` for each record with no usable key, time or version."""


class KeepLatest(JudgingTransform):
    """Keeps the latest version of each key.

    Every element leaves, unchanged, by exactly one output: `latest`, `superseded`, `duplicates`, `conflicts`,
    `late` or `invalid`. On a stream, a record is latest as soon as its version is above its key's. On bounded
    input, `latest` has one record for each key, whatever the order of the input.

    Args:
        key: A field name or an `Expression`, a list of them, or a function of the record.
        event_time: A field name, an `Expression` or a function. Needed for unbounded input, where an older
            version must not have a later time. On bounded input it is by default the element's timestamp.
        allowed_lateness: How far behind the watermark a record is still on time, such as "10m". Needed for
            unbounded input. A key is forgotten once all of its records would be late.
        order_by: The version: a field name or an `Expression`, a list of them, or a function. By default,
            the event time. Decimal text is a number and ISO 8601 text is a time. Any other text is invalid.
        text_versions: Orders such other text letter by letter, above every number and time.
        parse: Turns an element into the record whose fields are read, such as `json.loads`.
        time_unit: "s", "ms", "us", "ns", "days", "excel" or "ticks", for an `event_time` that is a number.
            By default, size decides.
        time_format: A `strptime` format, for an `event_time` that is not ISO 8601. It isn't for `order_by`.
        timezone: The zone of times that name none. By default UTC.
        max_future: A record further ahead of the wall clock than this is invalid. None turns the check off.
        resolution: How finely the watermark is followed.
        shards: The parts that the keys are split into, which bound the parallelism. Saved state fixes it.
        key_version: Change it when `key`, `order_by`, `parse` or `compare` is a function whose results
            change, so that saved state is refused rather than misread.
        compare: Fields, a function or `CONTENT`, the default. A record of the same version that differs in
            them is a conflict.
        ignore: Fields to leave out of `CONTENT`, such as those that a resend changes.
        allow_placeholders: Takes a key such as "NA" or "null" for a real one, and not as invalid.
        discard: Outputs whose records are meant to be lost. Otherwise an unread `late`, `invalid` or
            `conflicts` is an error.
    """

    Outputs: TypeAlias = LatestOutputs

    def __init__(
        self,
        key: Selector,
        event_time: Field | Function | None = None,
        allowed_lateness: DurationLike | None = None,
        *,
        order_by: OrderBy | None = None,
        text_versions: bool = False,
        parse: Function | None = None,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        max_future: DurationLike | None = "1h",
        resolution: DurationLike = "1s",
        shards: int | None = None,
        key_version: str | int | None = None,
        compare: Selector | None = None,
        ignore: Field | Sequence[Field] | None = None,
        allow_placeholders: bool = False,
        discard: Discard = (),
    ) -> None:
        settings = settings_among(locals(), keeps_latest=True)
        self._layout = _Versions(settings, DEFAULT_SHARDS if shards is None else shards)
        named = {"key": key, "event_time": event_time, "order_by": order_by, "compare": compare}
        super().__init__(
            settings, settings.describe(), resolution, self._layout.shards, discard, ignore=ignore, **named
        )

    def _judge(self, source: beam.PCollection, ladder: Ladder | None) -> LatestOutputs:
        settings, layout = self._settings, self._layout
        if ladder and settings.times.event_time is None:
            raise SettingError(
                "the input is unbounded: give $event_time. By its time of arrival, an old version that came"
                " again would follow a newer one"
            )
        feed = feed_of(source)
        if ladder and feed and feed.can_deduplicate(source):
            fed = layout.judge_feed(feed, ladder)
            named = {name: fed[verdict.output] for name, verdict in _OUTPUTS.items()}
            return self.Outputs(named, invalid=fed["invalid"])
        parts = layout.shards if ladder else count_groups(layout.shards)
        packs, invalid = run_packer(source, PackElements(source, settings, parts))
        judged = layout.judge(packs, ladder) if ladder else run_winners(packs, source, settings)
        return self.Outputs(run_unpackers(judged, source, _OUTPUTS), invalid=invalid)


class _Versions(Sharded):
    label = names.JUDGE_VERSIONS

    def describe(self) -> dict[str, str]:
        return self.settings.describe()

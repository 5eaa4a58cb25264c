"""The transform that keeps each key's latest version: its settings, and how its steps fit together."""

from datetime import tzinfo
from functools import partial
from typing import Any, Final, TypeAlias

import apache_beam as beam

from dedup_transforms.beam.runtime.bounded_latest import run_winners
from dedup_transforms.beam.runtime.cache import worker_cache
from dedup_transforms.beam.runtime.feed import feed_of
from dedup_transforms.beam.runtime.grouping import count_groups
from dedup_transforms.beam.runtime.inputs import check_content, check_fields, ladder_for
from dedup_transforms.beam.runtime.packing import PackElements, run_packer
from dedup_transforms.beam.runtime.shard_fn import run_shards
from dedup_transforms.beam.runtime.unpacking import Outputs, run_unpackers
from dedup_transforms.beam.runtime.watching import (
    Discard,
    read_discard,
    warn_if_unread,
    warn_of_later_windows,
)
from dedup_transforms.core.errors import SettingError
from dedup_transforms.core.micros import DurationLike, show_duration
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.records.reading import Function, Selector
from dedup_transforms.core.records.versions import OrderBy
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, MAX_SHARDS, Verdict, check_count
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.machine import ShardMachine
from dedup_transforms.core.shard.messages import Reports
from dedup_transforms.core.shard.stores import LedgerStore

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


class KeepLatest(beam.PTransform):
    """Keeps the latest version of each key.

    Every element leaves, unchanged, by exactly one output: `latest`, `superseded`, `duplicates`, `conflicts`
    (only with `compare`), `late` or `invalid`. On a stream, a record is latest as soon as its version is
    above its key's. On bounded input, `latest` has one record for each key, whatever the order of the input.

    Args:
        key: A field name or an `Expression`, a list of them, or a function of the record.
        event_time: A field name, an `Expression` or a function. Needed for unbounded input, where an older
            version must not have a later time. On bounded input it is by default the element's timestamp.
        allowed_lateness: How far behind the watermark a record is still on time, such as "10m". Needed for
            unbounded input. A key is forgotten once all of its records would be late.
        order_by: The version: a field name or an `Expression`, a list of them, or a function. By default,
            the event time. Decimal text is a number and ISO 8601 text is a time. Any other text, such as
            "31/01/2024", is compared letter by letter and is above every number and time.
        parse: Turns an element into the record whose fields are read, such as `json.loads`.
        time_unit: "s", "ms", "us", "ns", "days" or "ticks", for an `event_time` that is a number. By default,
            size decides.
        time_format: A `strptime` format, for an `event_time` that is not ISO 8601. It isn't for `order_by`.
        timezone: The zone of an `event_time` that names none. By default UTC, as it always is for `order_by`.
        max_future: A record further ahead of the wall clock than this is invalid. None turns the check off.
        resolution: How finely the watermark is followed.
        shards: The parts that the keys are split into, which bound the parallelism. Saved state fixes it.
        key_version: Change it when `key`, `order_by`, `parse` or `compare` is a function whose results
            change, so that saved state is refused rather than misread.
        compare: Fields, a function or `CONTENT`. A record of the same version that differs in them is a
            conflict.
        discard: Outputs that are meant to go unread. Otherwise an unread `late`, `invalid` or `conflicts`
            logs a warning when it gets a record.
    """

    Outputs: TypeAlias = LatestOutputs

    def __init__(
        self,
        key: Selector,
        event_time: Field | Function | None = None,
        allowed_lateness: DurationLike | None = None,
        *,
        order_by: OrderBy | None = None,
        parse: Function | None = None,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        max_future: DurationLike | None = "1h",
        resolution: DurationLike = "1s",
        shards: int | None = None,
        key_version: str | int | None = None,
        compare: Selector | None = None,
        discard: Discard = (),
    ) -> None:
        super().__init__()
        if key is CONTENT:
            raise SettingError(
                "with CONTENT as the $key, a new version would be another key: name its fields"
            )
        criteria = self._criteria = Settings.of(
            key,
            event_time,
            allowed_lateness,
            parse=parse,
            time_unit=time_unit,
            time_format=time_format,
            timezone=timezone,
            max_future=max_future,
            key_version=key_version,
            compare=compare,
            keeps_latest=True,
            order_by=order_by,
        )
        self._ladder = Ladder.from_settings(resolution, criteria.times.max_future)
        self._lateness = None if allowed_lateness is None else criteria.rules.lateness
        self._shards = DEFAULT_SHARDS if shards is None else shards
        check_count(self._shards, "shards", MAX_SHARDS)
        self._reads_content = parse is None and compare is CONTENT
        self._discard = read_discard(discard, self.Outputs)
        self._fields = {"key": key, "event_time": event_time, "order_by": order_by, "compare": compare}
        worker_cache()  # a wrong cache size is better found here than on a worker
        self._stored_settings = criteria.describe()

    def expand(self, source: beam.PCollection) -> Any:  # Beam warns of any type but its own
        criteria, ladder = self._criteria, ladder_for(source, self._ladder, self._lateness)
        if ladder and criteria.times.event_time is None:
            raise SettingError(
                "the input is unbounded: give $event_time. By its time of arrival, an old version that came"
                " again would follow a newer one"
            )
        if self._reads_content:
            check_content(source)
        check_fields(source, criteria.parse, **self._fields)

        outputs = self._keep(source, ladder)
        warn_if_unread(outputs, self._discard)
        warn_of_later_windows(outputs, ladder, criteria.rules.lateness)
        return outputs

    def _keep(self, source: beam.PCollection, ladder: Ladder | None) -> LatestOutputs:
        criteria = self._criteria
        feed = feed_of(source)
        if ladder and feed and feed.can_deduplicate(source):
            fed = feed.deduplicate(criteria, self._shards, False, partial(self._judge, is_fed=True))
            named = {name: fed[verdict.output] for name, verdict in _OUTPUTS.items()}
            return self.Outputs(named, invalid=fed["invalid"])
        parts = self._shards if ladder else count_groups(self._shards)
        packs, invalid = run_packer(source, PackElements(source, criteria, parts))
        judged = self._judge(packs, is_fed=False) if ladder else run_winners(packs, source, criteria)
        return self.Outputs(run_unpackers(judged, source, _OUTPUTS), invalid=invalid)

    def _judge(self, packs: beam.PCollection, is_fed: bool) -> beam.PCollection:
        holder = LedgerStore(self._criteria.rules, Reports(changes=is_fed), names.JUDGE_VERSIONS)
        machine = ShardMachine(holder, self._ladder, self._shards, self._stored_settings)
        return run_shards(packs, machine, is_fed=is_fed)[0]

    def display_data(self) -> dict[str, Any]:
        return {
            **{name: value for name, value in self._stored_settings.items() if value not in ("None", "[]")},
            "allowed_lateness": show_duration(self._criteria.rules.lateness),
            "resolution": show_duration(self._ladder.resolution),
            "shards": self._shards,
        }

"""Splitting a stream by the runner's watermark, with no deduplication."""

import random
from datetime import tzinfo
from typing import Any, TypeAlias

import apache_beam as beam
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.beam.runtime.inputs import check_fields, ladder_for
from dedup_transforms.beam.runtime.packing import PackElements, run_packer
from dedup_transforms.beam.runtime.shard_fn import run_shards
from dedup_transforms.beam.runtime.unpacking import Outputs, run_unpackers
from dedup_transforms.beam.runtime.watching import (
    Discard,
    read_discard,
    warn_if_unread,
    warn_of_later_windows,
)
from dedup_transforms.core.micros import DurationLike, show_duration
from dedup_transforms.core.records.columns import Reading
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.reading import EventTimeReader, Function
from dedup_transforms.core.records.times import TimeReader
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, LATE, MAX_SHARDS, UNIQUE, Rules, check_count
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.machine import ShardMachine
from dedup_transforms.core.shard.stores import NoKeys


class SplitOutputs(Outputs):
    """The outputs of `SplitLate`, by attribute or, as a dict, by name."""

    on_time: beam.PCollection
    late: beam.PCollection
    invalid: beam.PCollection
    """A row of `element`, `msg`, `stack` and `reason` for each record whose time can't be read."""


class SplitLate(beam.PTransform):
    """Sends each element to `on_time`, to `late`, or, if its time can't be read, to `invalid`.

    A record is late when its event time is more than `allowed_lateness` behind the runner's watermark.

    Args:
        allowed_lateness: Seconds, a `timedelta`, or text such as "10m", as for every duration.
        event_time: A field name, an `Expression` or a function. By default, the element's timestamp.
        parse: Turns an element into the record whose fields are read, such as `json.loads`.
        time_unit: "s", "ms", "us", "ns", "days" or "ticks", for epoch numbers. By default, size decides.
        time_format: A `strptime` format, for text that is not ISO 8601.
        timezone: The zone of times that name none. By default UTC.
        max_future: A record further ahead of the wall clock than this is invalid. None turns the check off.
        resolution: How finely the watermark is followed.
        shards: The parts that the records are spread over, which bound the parallelism. Saved state fixes it.
        discard: Outputs that are meant to go unread. Otherwise an unread `late` or `invalid` logs a warning
            when it gets a record.
    """

    Outputs: TypeAlias = SplitOutputs

    def __init__(
        self,
        allowed_lateness: DurationLike = 0,
        *,
        event_time: Field | Function | None = None,
        parse: Function | None = None,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        max_future: DurationLike | None = "1h",
        resolution: DurationLike = "1s",
        shards: int = DEFAULT_SHARDS,
        discard: Discard = (),
    ) -> None:
        super().__init__()
        check_count(shards, "shards", MAX_SHARDS)
        times = EventTimeReader(event_time, TimeReader(time_unit, time_format, timezone), max_future)
        self._criteria = Settings(None, times, parse)
        self._rules = Rules.from_settings(allowed_lateness)
        self._ladder = Ladder.from_settings(resolution, times.max_future)
        self._shards = shards
        self._discard = read_discard(discard, self.Outputs)

    def expand(self, source: beam.PCollection) -> Any:  # Beam warns of any type but its own
        ladder = ladder_for(source, self._ladder, self._rules.lateness)
        check_fields(source, self._criteria.parse, event_time=self._criteria.times.event_time)
        packs, invalid = run_packer(source, _PackForAnyShard(source, self._criteria, self._shards))
        judged, _ = run_shards(packs, ShardMachine(NoKeys(self._rules), ladder, self._shards, {}))
        outputs = self.Outputs(
            run_unpackers(judged, source, {"on_time": UNIQUE, "late": LATE}), invalid=invalid
        )
        warn_if_unread(outputs, self._discard)
        warn_of_later_windows(outputs, ladder, self._rules.lateness)
        return outputs

    def display_data(self) -> dict[str, Any]:
        return {
            "allowed_lateness": show_duration(self._rules.lateness),
            "resolution": show_duration(self._ladder.resolution),
            "shards": self._shards,
        }


class _PackForAnyShard(PackElements):
    label = names.PACK_FOR_ANY_SHARD

    def split(self, reading: Reading) -> list[tuple[int, NDArray[np.intp]]]:
        return [(random.randrange(self.shards), np.arange(len(reading.rows)))] if len(reading.rows) else []

"""Splitting a stream by the runner's watermark, with no deduplication."""

import random
from datetime import tzinfo
from typing import TypeAlias

import apache_beam as beam
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.beam.runtime.graph_checks import Discard
from dedup_transforms.beam.runtime.packing import PackElements, run_packer
from dedup_transforms.beam.runtime.shard_fn import run_shards
from dedup_transforms.beam.runtime.unpacking import Outputs, run_unpackers
from dedup_transforms.beam.transforms.base import JudgingTransform, settings_among
from dedup_transforms.core.extractor import Reading
from dedup_transforms.core.micros import DurationLike
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.reading import Function
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, LATE, UNIQUE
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


class SplitLate(JudgingTransform):
    """Sends each element to `on_time`, to `late`, or, if its time can't be read, to `invalid`.

    A record is late when its event time is more than `allowed_lateness` behind the runner's watermark.

    Args:
        allowed_lateness: Seconds, a `timedelta`, or text such as "10m", as for every duration.
        event_time: A field name, an `Expression` or a function. By default, the element's timestamp.
        parse: Turns an element into the record whose fields are read, such as `json.loads`.
        time_unit: "s", "ms", "us", "ns", "days", "excel" or "ticks". By default, a number's size decides.
        time_format: A `strptime` format, for text that is not ISO 8601.
        timezone: The zone of times that name none. By default UTC.
        max_future: A record further ahead of the wall clock than this is invalid. None turns the check off.
        resolution: How finely the watermark is followed.
        shards: The parts that the records are spread over, which bound the parallelism. Saved state fixes it.
        discard: Outputs whose records are meant to be lost. Otherwise an unread `late` or `invalid` is an
            error.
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
        settings = settings_among(locals())
        super().__init__(
            settings, settings.describe_reading(), resolution, shards, discard, event_time=event_time
        )

    def _judge(self, source: beam.PCollection, ladder: Ladder | None) -> SplitOutputs:
        packs, invalid = run_packer(source, _PackForAnyShard(source, self._settings, self._shards))
        machine = ShardMachine(NoKeys(self._settings.rules), ladder, self._shards, self._stored_settings)
        judged, _ = run_shards(packs, machine)
        return self.Outputs(run_unpackers(judged, source, {"on_time": UNIQUE, "late": LATE}), invalid=invalid)


class _PackForAnyShard(PackElements):
    label = names.PACK_FOR_ANY_SHARD

    def split(self, reading: Reading) -> list[tuple[int, NDArray[np.intp]]]:
        return [(random.randrange(self.shards), np.arange(len(reading.rows)))] if len(reading.rows) else []

"""What all the transforms do alike: check their input, and refuse a pipeline that would lose records."""

import inspect
from collections.abc import Mapping
from typing import Any

import apache_beam as beam

from dedup_transforms.beam.runtime.cache import worker_cache
from dedup_transforms.beam.runtime.feed import feed_of
from dedup_transforms.beam.runtime.graph_checks import (
    Discard,
    read_discard,
    refuse_dropping_groupings,
    require_kept,
)
from dedup_transforms.beam.runtime.inputs import check_content, check_fields, ladder_for, most_behind
from dedup_transforms.beam.runtime.unpacking import Outputs
from dedup_transforms.core.micros import DurationLike, show_duration
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.rules.rules import MAX_SHARDS, check_count
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard.ladder import Ladder


def settings_among(arguments: Mapping[str, Any], **more: Any) -> Settings:
    """Of those of a constructor's `locals()` that `Settings.of` takes."""
    known = inspect.signature(Settings.of).parameters
    return Settings.of(**{name: value for name, value in arguments.items() if name in known}, **more)


class JudgingTransform(beam.PTransform):
    """`stored` is what saved state must be restored with. `fields` are the arguments that name fields."""

    def __init__(
        self,
        settings: Settings,
        stored: Mapping[str, str],
        resolution: DurationLike,
        shards: int,
        discard: Discard,
        **fields: object,
    ) -> None:
        super().__init__()
        check_count(shards, "shards", MAX_SHARDS)
        self._settings, self._stored_settings, self._shards, self._fields = settings, stored, shards, fields
        self._ladder = Ladder.from_settings(resolution, settings.times.max_future)
        self._discard = read_discard(discard, self.Outputs)
        worker_cache()  # a wrong cache size is better found here than on a worker

    def expand(self, source: beam.PCollection) -> Any:  # Beam warns of any type but its own
        settings = self._settings
        ladder = ladder_for(source, self._ladder, settings.lateness)
        if settings.parse is None and any(field is CONTENT for field in self._fields.values()):
            check_content(source)
        check_fields(source, settings.parse, **self._fields)
        outputs = self._judge(source, ladder)
        always_empty = () if settings.rules.compares else ("conflicts",)
        feed = feed_of(outputs["late"])
        require_kept(outputs, self._discard.union(always_empty), feed.keep if feed else None)
        if ladder:
            refuse_dropping_groupings(outputs, self._discard, most_behind(ladder, settings.rules.lateness))
        return outputs

    def _judge(self, source: beam.PCollection, ladder: Ladder | None) -> Outputs:
        """Adds the steps. `ladder` is None for bounded input."""
        raise NotImplementedError

    def display_data(self) -> dict[str, Any]:
        rules = self._settings.rules
        shown = {
            **self._stored_settings,
            "allowed_lateness": show_duration(rules.lateness),
            "resolution": show_duration(self._ladder.resolution),
            "shards": self._shards,
            "max_keys": str(rules.max_keys),
        }
        return {name: value for name, value in shown.items() if value not in ("None", "[]")}

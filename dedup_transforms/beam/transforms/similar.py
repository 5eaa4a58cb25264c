"""The transform for near-duplicates: a `SimilarSet` in each shard, with every group in one shard."""

import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import tzinfo
from typing import Any, TypeAlias

import apache_beam as beam
import numpy as np
from apache_beam.typehints import row_type
from numpy.typing import NDArray

from dedup_transforms.beam.runtime.capture import Capture
from dedup_transforms.beam.runtime.graph_checks import Discard
from dedup_transforms.beam.runtime.packing import PackElements, run_packer
from dedup_transforms.beam.runtime.shard_fn import run_shards
from dedup_transforms.beam.runtime.unpacking import OUTPUTS, Outputs, Unpack, run_unpackers
from dedup_transforms.beam.transforms.base import JudgingTransform, settings_among
from dedup_transforms.core.micros import DurationLike
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.keys import KEY_ENCODING_VERSION, fingerprint
from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.records.reading import Function, Selector
from dedup_transforms.core.rules.ledger import make_rows
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, DUPLICATES, Expiry
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.machine import ShardMachine
from dedup_transforms.core.shard.messages import Item
from dedup_transforms.core.values import load_value
from dedup_transforms.similar.store import TextKeys, TextStore, group_of
from dedup_transforms.similar.texts import DEFAULT_THRESHOLD, SimilarSet, TextReader


class SimilarOutputs(Outputs):
    """The outputs of `DeduplicateSimilar`, by attribute or, as a dict, by name."""

    unique: beam.PCollection
    duplicates: beam.PCollection
    conflicts: beam.PCollection
    """Always empty."""
    late: beam.PCollection
    invalid: beam.PCollection
    """A row of `element`, `msg`, `stack` and `reason` for each record whose text or time can't be read."""
    matches: beam.PCollection
    """For each duplicate: its `element`, the `label` of the record that it matched, and their `distance`."""


class DeduplicateSimilar(JudgingTransform):
    """Lets a text through, and sends those like it to `duplicates`.

    Every element leaves, unchanged, by exactly one of `unique`, `duplicates`, `late` and `invalid`. The
    output `matches` says which record each duplicate is like.

    Args:
        text: A field name or a function. By default the record is the text.
        event_time: A field name, an `Expression` or a function. By default, the element's timestamp.
        allowed_lateness: How far behind the watermark a record is still on time: seconds, a `timedelta`, or
            text such as "10m", as for every duration. Needed for unbounded input.
        lifetime: A text may come out again this far, in event time, from an earlier one like it.
        expiry: "fixed" measures the lifetime from emitted arrivals, "sliding" from every on-time one.
        within: Fields or a function. Only records of one group are compared, and on one worker.
        threshold: The bits, of 128, in which the signatures of similar texts may differ.
        label: A field name or a function, for what `matches` says of a record. By default, its text.
        parse: Turns an element into the record whose fields are read, such as `json.loads`.
        time_unit: "s", "ms", "us", "ns", "days", "excel" or "ticks". By default, a number's size decides.
        time_format: A `strptime` format, for text that is not ISO 8601.
        timezone: The zone of times that name none. By default UTC.
        max_future: A record further ahead of the wall clock than this is invalid. None turns the check off.
        resolution: How finely the watermark is followed.
        shards: The parts that the groups are split into, which bound the parallelism. By default 8 with
            `within`, and otherwise 1. Saved state fixes it.
        discard: Outputs whose records are meant to be lost. Otherwise an unread `late` or `invalid` is an
            error.
    """

    Outputs: TypeAlias = SimilarOutputs

    def __init__(
        self,
        text: Field | Function | None = None,
        event_time: Field | Function | None = None,
        allowed_lateness: DurationLike | None = None,
        *,
        lifetime: DurationLike | None = None,
        expiry: Expiry = "fixed",
        within: Selector | None = None,
        threshold: int = DEFAULT_THRESHOLD,
        label: Field | Function | None = None,
        parse: Function | None = None,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        max_future: DurationLike | None = "1h",
        resolution: DurationLike = "1s",
        shards: int | None = None,
        discard: Discard = (),
    ) -> None:
        texts = TextReader(text, within, label)
        settings = settings_among(locals())
        stored = {
            **texts.describe(),
            **settings.times.describe(),
            **settings.describe_reading(),
            **SimilarSet(settings.rules, threshold).describe(),
            "threshold": str(threshold),  # the log in state is judged again when it is loaded
            "the key encoding": str(KEY_ENCODING_VERSION),
        }
        if shards is None:
            shards = 1 if within is None else DEFAULT_SHARDS
        fields = {"text": text, "event_time": event_time, "within": within, "label": label}
        super().__init__(
            replace(settings, keys=TextKeys(texts)), stored, resolution, shards, discard, **fields
        )
        self._store = TextStore(settings.rules, threshold)

    def _judge(self, source: beam.PCollection, ladder: Ladder | None) -> SimilarOutputs:
        packs, invalid = run_packer(source, _PackTexts(source, self._settings, self._shards, sends_keys=True))
        machine = ShardMachine(self._store, ladder, self._shards, self._stored_settings)
        judged, matched = run_shards(packs, machine)
        matches = run_unpackers(matched, source, {names.MATCHES: DUPLICATES}, _UnpackMatches).matches
        matches.element_type = row_type.RowTypeConstraint.from_fields(
            [("element", Any), ("label", Any), ("distance", int)]
        )
        return self.Outputs(run_unpackers(judged, source, OUTPUTS), invalid=invalid, matches=matches)


class _PackTexts(PackElements):
    """A row's fingerprint is its group's, which chooses the shard. Its key carries the rest."""

    label = names.PACK_TEXTS

    def read(self, capture: Capture, stamps: NDArray[np.int64] | None) -> Reading:
        reading = capture.read(stamps)
        groups = b"".join(fingerprint(group_of(key)) for key in reading.keys)
        return reading._replace(rows=make_rows(groups, reading.rows[:, TIME]))


class _UnpackMatches(Unpack):
    def process(self, judged: Any) -> Iterator[Any]:
        items: list[Item] = [item for item, _, _ in judged]
        elements = super().process((bytes([self.verdict]) * len(items), items, None, b""))
        for whole, (_, label, distance) in zip(elements, judged, strict=True):
            row = beam.Row(element=whole.value, label=load_value(json.loads(label)), distance=distance)
            yield whole.with_value(row)

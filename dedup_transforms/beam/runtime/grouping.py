"""Judging bounded input a whole group of keys at a time, so that the order of the input doesn't matter."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows, TimestampCombiner

from dedup_transforms.beam.runtime.applying import apply
from dedup_transforms.beam.runtime.internals import with_windowing
from dedup_transforms.beam.runtime.unpacking import Unpack
from dedup_transforms.core.errors import is_passing
from dedup_transforms.core.records.keys import encode_content
from dedup_transforms.core.records.reading import Function, parse_record
from dedup_transforms.core.rules.rules import MAX_SHARDS
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.effects import Effect
from dedup_transforms.core.shard.messages import Item

_GROUPS_PER_SHARD: Final = 32

GroupJudge = Callable[[Iterable[bytes]], Iterator[Effect]]


class ContentRank:
    """Breaks ties: by `CONTENT`, with a record that has none last; then by all that could still differ."""

    def __init__(self, unpacker: Unpack, parse: Function | None) -> None:
        self._unpacker = unpacker
        self._parse = parse

    def __call__(self, item: Item) -> tuple[Any, ...]:
        record = self._unpacker.record_of(item[0])
        try:
            return False, encode_content(parse_record(self._parse, record) if self._parse else record), item
        except Exception as error:
            if is_passing(error):
                raise
            return True, b"", item


def count_groups(shards: int) -> int:
    """A worker holds a whole group, so there are more of them than shards."""
    return min(shards * _GROUPS_PER_SHARD, MAX_SHARDS)


def group_packs(packs: beam.PCollection) -> beam.PCollection:
    """A group's timestamp holds the watermark, so that the records' own windows stay open for them."""
    windowing = beam.Windowing(GlobalWindows(), timestamp_combiner=TimestampCombiner.OUTPUT_AT_EARLIEST)
    return with_windowing(packs, windowing) | names.GROUP_KEYS >> beam.GroupByKey()


def run_in_order(
    packs: beam.PCollection, seeds: beam.PCollection | None, judge: GroupJudge
) -> beam.PCollection:
    """Returns the judged packs, in the default windowing."""
    if seeds is not None:
        packs = (packs, seeds) | names.GATHER >> beam.Flatten()
    judged = group_packs(packs) | names.JUDGE >> beam.FlatMap(_judge_group, judge).with_output_types(Any)
    return with_windowing(judged, beam.Windowing(GlobalWindows()))


def _judge_group(group: Any, judge: Any) -> Iterator[Any]:  # Beam 2.60 can't check hints of collections.abc
    return apply(judge(group[1]), {}, None)

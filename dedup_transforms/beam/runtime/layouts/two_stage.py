"""The second stateful step of a layout whose shards are only a gate."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import apache_beam as beam

from dedup_transforms.beam.runtime.grouping import group_packs
from dedup_transforms.beam.runtime.internals import QuickDoFn, pin_transform_id, with_windowing
from dedup_transforms.core.shard import names


class SecondStageFn(QuickDoFn):
    label: ClassVar[str]

    def judge_group(self, key: bytes, messages: Iterable[bytes]) -> Iterator[Any]:
        """As `process` would judge all of a key's messages, if the seeds came first."""
        raise NotImplementedError

    def run(self, late: beam.PCollection, on_time: beam.PCollection, in_groups: bool) -> beam.PCollection:
        """Takes the gate's two outputs, and returns all the judged packs."""
        on_time.element_type = beam.typehints.KV[bytes, bytes]
        if in_groups:
            step = beam.FlatMapTuple(self.judge_group).with_output_types(Any)
            judged = with_windowing(group_packs(on_time) | self.label >> step, late.windowing)  # for Flatten
        else:
            judged = on_time | self.label >> beam.ParDo(self).with_output_types(Any)
            pin_transform_id(judged)
        return (late, judged) | names.GATHER_VERDICTS >> beam.Flatten()


class LocalState(list[bytes]):
    """Stands in for a bag in `judge_group`."""

    add = list.append
    read = list.copy

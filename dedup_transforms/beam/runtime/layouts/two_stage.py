"""The steps of a layout whose shards are only a gate, and whose keys are in a second stateful step."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import apache_beam as beam

from dedup_transforms.beam.runtime.grouping import group_packs
from dedup_transforms.beam.runtime.internals import QuickDoFn, pin_transform_id, with_windowing
from dedup_transforms.beam.runtime.shard_fn import run_shards
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.machine import ShardMachine


class SecondStageFn(QuickDoFn):
    label: ClassVar[str]

    def judge_group(self, key: bytes, messages: Iterable[bytes]) -> Iterator[Any]:
        """As `process` would judge all of a key's messages, if the seeds came first."""
        raise NotImplementedError


class LocalState(list[bytes]):
    """Stands in for a bag in `judge_group`."""

    add = list.append
    read = list.copy


def run_two_stages(
    packs: beam.PCollection,
    gate: ShardMachine,
    second: SecondStageFn,
    seeds: beam.PCollection | None,
    is_fed: bool,
) -> beam.PCollection:
    late, on_time = run_shards(packs, gate, seeds, is_fed)
    on_time.element_type = beam.typehints.KV[bytes, bytes]
    if seeds is not None and gate.ladder is None:
        # A batch shuffle could put records before their seeds.
        groups = group_packs(on_time)
        judged = groups | second.label >> beam.FlatMapTuple(second.judge_group).with_output_types(Any)
        judged = with_windowing(judged, late.windowing)  # or Flatten warns
    else:
        judged = on_time | second.label >> beam.ParDo(second).with_output_types(Any)
        pin_transform_id(judged)
    return (late, judged) | names.GATHER_VERDICTS >> beam.Flatten()

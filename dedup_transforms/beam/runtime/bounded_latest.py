"""The steps that keep each key's latest version of bounded input: shells around `core.shard.winners`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import apache_beam as beam

from dedup_transforms.beam.runtime.applying import apply
from dedup_transforms.beam.runtime.grouping import ContentRank, run_in_order
from dedup_transforms.beam.runtime.unpacking import Unpack
from dedup_transforms.core.rules.rules import UNIQUE, Rules
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.messages import decode_pack, encode
from dedup_transforms.core.shard.winners import judge_group, shed


def run_winners(packs: beam.PCollection, source: beam.PCollection, settings: Settings) -> beam.PCollection:
    """Returns the judged packs."""
    step = beam.FlatMap(_shed, settings.rules).with_output_types(Any)
    early = packs | names.SHED >> step.with_outputs(names.SIDE_TAG, main="judged")
    rest = early[names.SIDE_TAG]
    rest.element_type = beam.typehints.KV[int, bytes]
    rank = ContentRank(Unpack(source, UNIQUE.output, UNIQUE, source.windowing), settings.parse)
    judged = run_in_order(rest, None, partial(judge_group, rules=settings.rules, rank=rank))
    return (early.judged, judged) | names.GATHER_VERDICTS >> beam.Flatten()


def _shed(message: tuple[int, bytes], rules: Rules) -> Iterator[Any]:
    rest, effects = shed(decode_pack(message[1]), rules)
    yield beam.pvalue.TaggedOutput(names.SIDE_TAG, (message[0], encode(rest)) if effects else message)
    yield from apply(effects, {}, None)

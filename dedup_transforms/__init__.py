"""Makes an at-least-once stream effectively once.

The names here, in `dedup_transforms.testing` and in `dedup_transforms.yaml` are the whole public API. Each
is imported when it is first asked for, so that the plain classes don't wait for Beam.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dedup_transforms.beam.transforms.batches import DeduplicateBatches as DeduplicateBatches
    from dedup_transforms.beam.transforms.deduplicate import DeduplicateEvents as DeduplicateEvents
    from dedup_transforms.beam.transforms.latest import KeepLatest as KeepLatest
    from dedup_transforms.beam.transforms.similar import DeduplicateSimilar as DeduplicateSimilar
    from dedup_transforms.beam.transforms.split_late import SplitLate as SplitLate
    from dedup_transforms.core.records.expression import Expression as Expression
    from dedup_transforms.core.records.keys import CONTENT as CONTENT
    from dedup_transforms.kafka.beam.job import KafkaJob as KafkaJob
    from dedup_transforms.kafka.beam.transforms import ReadKafka as ReadKafka
    from dedup_transforms.kafka.beam.transforms import WriteKafkaOnce as WriteKafkaOnce
    from dedup_transforms.plain.bounded import BoundedDedupe as BoundedDedupe
    from dedup_transforms.plain.content.batching import AsyncContentDeduplicator as AsyncContentDeduplicator
    from dedup_transforms.plain.content.deduplicator import ContentDeduplicator as ContentDeduplicator
    from dedup_transforms.plain.content.errors import InProgress as InProgress
    from dedup_transforms.plain.content.errors import StoreError as StoreError
    from dedup_transforms.plain.near_filter import NearDuplicateFilter as NearDuplicateFilter
    from dedup_transforms.plain.stream import StreamDeduplicator as StreamDeduplicator
    from dedup_transforms.similar.texts import Match as Match
    from dedup_transforms.sql.sink import WriteToSql as WriteToSql

_MODULES = {
    "AsyncContentDeduplicator": "plain.content.batching",
    "BoundedDedupe": "plain.bounded",
    "CONTENT": "core.records.keys",
    "ContentDeduplicator": "plain.content.deduplicator",
    "DeduplicateBatches": "beam.transforms.batches",
    "DeduplicateEvents": "beam.transforms.deduplicate",
    "DeduplicateSimilar": "beam.transforms.similar",
    "InProgress": "plain.content.errors",
    "Expression": "core.records.expression",
    "KafkaJob": "kafka.beam.job",
    "KeepLatest": "beam.transforms.latest",
    "Match": "similar.texts",
    "NearDuplicateFilter": "plain.near_filter",
    "ReadKafka": "kafka.beam.transforms",
    "SplitLate": "beam.transforms.split_late",
    "StoreError": "plain.content.errors",
    "StreamDeduplicator": "plain.stream",
    "WriteKafkaOnce": "kafka.beam.transforms",
    "WriteToSql": "sql.sink",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__

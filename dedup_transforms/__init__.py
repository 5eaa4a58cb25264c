"""Makes an at-least-once stream effectively once.

The names here, in `dedup_transforms.testing` and in `dedup_transforms.yaml` are the whole public API. Each
is imported when it is first asked for, so that the plain classes don't wait for Beam.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dedup_transforms.beam.batches import DeduplicateBatches as DeduplicateBatches
    from dedup_transforms.beam.deduplicate import DeduplicateEvents as DeduplicateEvents
    from dedup_transforms.beam.kafka_job import KafkaJob as KafkaJob
    from dedup_transforms.beam.similar import DeduplicateSimilar as DeduplicateSimilar
    from dedup_transforms.beam.split_late import SplitLate as SplitLate
    from dedup_transforms.beam.sql import WriteToSql as WriteToSql
    from dedup_transforms.content.batching import AsyncContentDeduplicator as AsyncContentDeduplicator
    from dedup_transforms.content.deduplicator import ContentDeduplicator as ContentDeduplicator
    from dedup_transforms.content.store import StoreError as StoreError
    from dedup_transforms.core.bounded import BoundedDedupe as BoundedDedupe
    from dedup_transforms.core.keys import CONTENT as CONTENT
    from dedup_transforms.core.near_filter import NearDuplicateFilter as NearDuplicateFilter
    from dedup_transforms.core.similar import Match as Match
    from dedup_transforms.core.stream import StreamDeduplicator as StreamDeduplicator

_MODULES = {
    "AsyncContentDeduplicator": "content.batching",
    "BoundedDedupe": "core.bounded",
    "CONTENT": "core.keys",
    "ContentDeduplicator": "content.deduplicator",
    "DeduplicateBatches": "beam.batches",
    "DeduplicateEvents": "beam.deduplicate",
    "DeduplicateSimilar": "beam.similar",
    "KafkaJob": "beam.kafka_job",
    "Match": "core.similar",
    "NearDuplicateFilter": "core.near_filter",
    "SplitLate": "beam.split_late",
    "StoreError": "content.store",
    "StreamDeduplicator": "core.stream",
    "WriteToSql": "beam.sql",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__

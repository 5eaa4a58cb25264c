"""A source that keeps its records in batches, and sends only their keys through the shards: ReadKafka."""

from collections.abc import Callable
from typing import Any, Protocol

import apache_beam as beam

from dedup_transforms.beam.runtime.internals import LateParDo, transform_that_made
from dedup_transforms.core.settings import Settings


class Feed(Protocol):
    def can_deduplicate(self, records: beam.PCollection) -> bool:
        """Whether these are its records, and it can send them through shards."""

    def deduplicate(
        self,
        settings: Settings,
        shards: int,
        sends_keys: bool,
        judge: Callable[[beam.PCollection], beam.PCollection],
        explains: bool = False,
    ) -> dict[str, beam.PCollection]:
        """The outputs, by their verdicts' names. `judge` adds the steps from packs to their verdicts."""

    def keep(self, output: beam.PCollection) -> bool:
        """For an output that nothing reads or discards, once the pipeline is whole. False if it can't."""

    def wire(self, fn: Any) -> None:
        """Tells one of its DoFns what the whole pipeline asks of it."""


class FeedStep(LateParDo):
    """A step that gives a feed's records, or its outputs."""

    def __init__(self, fn: beam.DoFn, label: str, feed: Feed) -> None:
        super().__init__(fn, feed.wire)
        self.feed, self.label = feed, label


def feed_of(output: beam.PCollection) -> Feed | None:
    step = transform_that_made(output)
    return step.feed if isinstance(step, FeedStep) else None

"""A source that keeps its records in batches, and sends only their keys through the shards: ReadKafka."""

from collections.abc import Callable
from typing import Protocol

import apache_beam as beam

from dedup_transforms.beam.runtime.internals import transform_that_made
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

    def writes(self, output: beam.PCollection) -> bool:
        """Whether it keeps this output's records itself. Ask once the pipeline is whole."""


class FeedStep(beam.ParDo):
    """A step that gives a feed's records, or its outputs."""

    def __init__(self, fn: beam.DoFn, feed: Feed) -> None:
        super().__init__(fn)
        self.feed = feed


def feed_of(output: beam.PCollection) -> Feed | None:
    step = transform_that_made(output)
    return step.feed if isinstance(step, FeedStep) else None

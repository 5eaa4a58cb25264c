"""What every layout is: the steps from packs of records to their verdicts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import apache_beam as beam

from dedup_transforms.beam.runtime.feed import Feed
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.machine import ShardMachine
from dedup_transforms.core.shard.messages import Reports
from dedup_transforms.core.shard.stores import KeyStore


@dataclass(frozen=True)
class Layout(ABC):
    name: ClassVar[str]
    sends_keys: ClassVar[bool] = False
    """Whether packs must hold whole keys, besides their fingerprints."""

    settings: Settings
    shards: int
    explains: bool = False

    @abstractmethod
    def judge(
        self,
        packs: beam.PCollection,
        ladder: Ladder | None,
        seeds: beam.PCollection | None = None,
        is_fed: bool = False,
    ) -> beam.PCollection:
        """Returns the judged packs. A feed greets the shards itself, and is also sent their changes."""

    def judge_feed(self, feed: Feed, ladder: Ladder | None) -> Mapping[str, beam.PCollection]:
        judge = partial(self.judge, ladder=ladder, is_fed=True)
        return feed.deduplicate(self.settings, self.shards, self.sends_keys, judge, self.explains)

    def describe(self) -> dict[str, str]:
        """The settings that state must be restored with, besides `shards`."""
        return {**self.settings.describe(), "layout": self.name}

    def _machine(self, holder: KeyStore, ladder: Ladder | None) -> ShardMachine:
        return ShardMachine(holder, ladder, self.shards, self.describe())

    def _reports(self, is_fed: bool) -> Reports:
        return Reports(held_times=self.explains, changes=is_fed)

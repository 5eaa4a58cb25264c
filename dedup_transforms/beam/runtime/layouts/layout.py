"""What every layout is: the steps from packs of records to their verdicts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import apache_beam as beam

from dedup_transforms.beam.runtime.feed import Feed
from dedup_transforms.beam.runtime.layouts.two_stage import SecondStageFn
from dedup_transforms.beam.runtime.shard_fn import run_shards
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.machine import ShardMachine
from dedup_transforms.core.shard.messages import Reports
from dedup_transforms.core.shard.stores import KeyStore

Stages = tuple[KeyStore, SecondStageFn | None]


@dataclass(frozen=True)
class Layout(ABC):
    name: ClassVar[str]
    sends_keys: ClassVar[bool] = False
    """Whether packs must hold whole keys, besides their fingerprints."""

    settings: Settings
    shards: int
    explains: bool = False

    @abstractmethod
    def stages(self, packs: beam.PCollection, ladder: Ladder | None, reports: Reports) -> Stages:
        """The shards' store, and the step after it if the keys are there."""

    def judge(
        self,
        packs: beam.PCollection,
        ladder: Ladder | None,
        seeds: beam.PCollection | None = None,
        is_fed: bool = False,
    ) -> beam.PCollection:
        """Returns the judged packs. A feed greets the shards itself, and is also sent their changes."""
        store, second = self.stages(packs, ladder, Reports(held_times=self.explains, changes=is_fed))
        machine = ShardMachine(store, ladder, self.shards, self.describe())
        judged, passed_on = run_shards(packs, machine, seeds, is_fed)
        # A batch shuffle could put records before their seeds.
        return second.run(judged, passed_on, seeds is not None and ladder is None) if second else judged

    def judge_feed(self, feed: Feed, ladder: Ladder | None) -> Mapping[str, beam.PCollection]:
        judge = partial(self.judge, ladder=ladder, is_fed=True)
        return feed.deduplicate(self.settings, self.shards, self.sends_keys, judge, self.explains)

    def describe(self) -> dict[str, str]:
        """The settings that state must be restored with, besides `shards`."""
        return {**self.settings.describe(), "layout": self.name}

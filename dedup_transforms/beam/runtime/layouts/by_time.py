"""The layout by time: a gate decides what is late, and then each bucket of event time holds its keys."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

import apache_beam as beam
from apache_beam.coders import BytesCoder
from apache_beam.transforms import userstate

from dedup_transforms.beam.runtime.applying import apply
from dedup_transforms.beam.runtime.layouts.layout import Layout, Stages
from dedup_transforms.beam.runtime.layouts.two_stage import LocalState, SecondStageFn
from dedup_transforms.beam.runtime.shard_fn import with_spare_bags
from dedup_transforms.core.micros import show_duration
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.by_time.bucket import BucketKeeper, BucketState
from dedup_transforms.core.shard.by_time.gate import BucketGate
from dedup_transforms.core.shard.by_time.page_cache import PageCache
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.messages import Reports, decode_bucket_pack

PAGES: Final = PageCache()


class ByTime(Layout):
    name = "by_time"

    def stages(self, packs: beam.PCollection, ladder: Ladder | None, reports: Reports) -> Stages:
        rules = self.settings.rules
        return BucketGate(rules), BucketFn(BucketKeeper(rules, reports))

    def describe(self) -> dict[str, str]:
        return {**super().describe(), "the span of a bucket": show_duration(self.settings.rules.bucket)}


class BucketFn(SecondStageFn):
    label = names.JUDGE_BUCKETS
    DIRECTORY = userstate.BagStateSpec(names.DIRECTORY_STATE, BytesCoder())
    RELEASE = userstate.TimerSpec(names.RELEASE_TIMER, beam.TimeDomain.WATERMARK)

    def __init__(self, keeper: BucketKeeper) -> None:
        self._keeper = keeper

    @with_spare_bags
    def process(
        self,
        message: tuple[bytes, bytes],
        directory: Any = beam.DoFn.StateParam(DIRECTORY),
        timer: Any = beam.DoFn.TimerParam(RELEASE),
        *pages: Any,
    ) -> Iterator[Any]:
        states = dict(zip(names.SPARE_BAGS, pages, strict=True)) | {names.DIRECTORY_STATE: directory}
        effects = self._keeper.receive(_view(message[0], states), decode_bucket_pack(message[1]))
        return apply(effects, states, timer)

    @userstate.on_timer(RELEASE)
    @with_spare_bags
    def on_timer(
        self, key: Any = beam.DoFn.KeyParam, directory: Any = beam.DoFn.StateParam(DIRECTORY), **pages: Any
    ) -> Iterator[Any]:
        states = pages | {names.DIRECTORY_STATE: directory}
        return apply(self._keeper.drop(_view(key, states)), states, None)

    def judge_group(self, key: bytes, messages: Iterable[bytes]) -> Iterator[Any]:
        states: dict[str, LocalState] = defaultdict(LocalState)
        for pack in sorted(map(decode_bucket_pack, messages), key=lambda pack: bool(pack.items)):
            yield from apply(self._keeper.receive(_view(key, states), pack), states, None)


def _view(key: bytes, states: Mapping[str, Any]) -> BucketState:
    directory = b"".join(states[names.DIRECTORY_STATE].read())
    return BucketState(key, directory or None, lambda bag: states[bag].read(), PAGES)

"""The three ways to hold keys, and which stateful steps each one needs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Final, Literal, get_args

import apache_beam as beam

from dedup_transforms.beam.runtime.bucket_fn import BucketFn
from dedup_transforms.beam.runtime.gated import run_gated
from dedup_transforms.beam.runtime.inputs import timers_hold_watermark
from dedup_transforms.beam.runtime.key_fn import KeyFn
from dedup_transforms.beam.runtime.shard_fn import run_shards
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.micros import show_duration
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, MAX_SHARDS, check_count
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard.bucket import BucketKeeper
from dedup_transforms.core.shard.bucket_gate import BucketGate
from dedup_transforms.core.shard.cell import CellKeeper
from dedup_transforms.core.shard.gate import Gate
from dedup_transforms.core.shard.holders import LedgerHolder
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.machine import ShardMachine
from dedup_transforms.core.shard.messages import Reports

LayoutName = Literal["sharded", "by_time", "per_key"]

# Each shard gets an equal part of the cap, and small parts would fill unevenly.
_SMALLEST_SHARD_CAP: Final = 10_000


@dataclass(frozen=True)
class Layout:
    name: LayoutName
    criteria: Settings
    shards: int
    explains: bool

    @classmethod
    def from_settings(
        cls, name: LayoutName, criteria: Settings, shards: int | None, explains: bool
    ) -> "Layout":
        if name not in get_args(LayoutName):
            raise SettingError(
                '$layout must be "sharded", "by_time" or "per_key", not $value', value=brief(name)
            )
        max_keys = criteria.rules.max_keys
        if name != "sharded" and max_keys is not None:
            raise SettingError('$max_keys caps the memory of $layout="sharded": leave one of the two out')
        criteria = criteria.by_time() if name == "by_time" else criteria
        return cls(name, criteria, _choose_shards(shards, max_keys), explains)

    @property
    def sends_keys(self) -> bool:
        """Whether packs must hold whole keys, besides their fingerprints."""
        return self.name == "per_key"

    def describe(self) -> dict[str, str]:
        """The settings that state must be restored with, besides `shards`."""
        settings = {**self.criteria.describe(), "layout": self.name}
        if self.name == "by_time":
            settings["the span of a bucket"] = show_duration(self.criteria.rules.bucket)
        return settings

    def judge(
        self,
        packs: beam.PCollection,
        ladder: Ladder | None,
        greets: bool,
        seeds: beam.PCollection | None = None,
    ) -> beam.PCollection:
        """Returns the judged packs. A source that greets the shards itself also gets their changes."""
        rules, reports = self.criteria.rules, Reports(self.explains, changes=not greets)
        machine = partial(ShardMachine, ladder=ladder, shards=self.shards, settings=self.describe())
        if self.name == "per_key":
            gate = Gate(rules, always_pins=ladder is not None and not timers_hold_watermark(packs))
            return run_gated(packs, machine(gate), KeyFn(CellKeeper(rules, ladder, reports)), greets, seeds)
        if self.name == "by_time":
            buckets = BucketFn(BucketKeeper(rules, reports))
            return run_gated(packs, machine(BucketGate(rules)), buckets, greets, seeds)
        if rules.max_keys is not None:
            rules = replace(rules, max_keys=rules.max_keys // self.shards)
        return run_shards(packs, machine(LedgerHolder(rules, reports)), greets, seeds)[0]


def _choose_shards(shards: int | None, max_keys: int | None) -> int:
    if shards is None:
        if max_keys is None:
            return DEFAULT_SHARDS
        return min(max(max_keys // _SMALLEST_SHARD_CAP, 1), DEFAULT_SHARDS)
    check_count(shards, "shards", MAX_SHARDS)
    if max_keys is not None and max_keys < shards:
        raise SettingError(f"$max_keys is shared among the shards, so it must be at least $shards ({shards})")
    return shards

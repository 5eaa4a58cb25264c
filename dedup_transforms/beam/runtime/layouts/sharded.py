"""The sharded layout: one stateful step, in which each shard holds a ledger of fingerprints."""

from dataclasses import replace
from typing import ClassVar

import apache_beam as beam

from dedup_transforms.beam.runtime.layouts.layout import Layout
from dedup_transforms.beam.runtime.shard_fn import run_shards
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.stores import LedgerStore


class Sharded(Layout):
    name = "sharded"
    label: ClassVar[str] = names.JUDGE_BY_LEDGER

    def judge(
        self,
        packs: beam.PCollection,
        ladder: Ladder | None,
        seeds: beam.PCollection | None = None,
        is_fed: bool = False,
    ) -> beam.PCollection:
        rules = self.settings.rules
        if rules.max_keys is not None:
            rules = replace(rules, max_keys=rules.max_keys // self.shards)
        holder = LedgerStore(rules, self._reports(is_fed), self.label)
        return run_shards(packs, self._machine(holder, ladder), seeds, is_fed)[0]

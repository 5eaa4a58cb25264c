"""The sharded layout: one stateful step, in which each shard holds a ledger of fingerprints."""

from dataclasses import replace
from typing import ClassVar

import apache_beam as beam

from dedup_transforms.beam.runtime.layouts.layout import Layout, Stages
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.messages import Reports
from dedup_transforms.core.shard.stores import LedgerStore


class Sharded(Layout):
    name = "sharded"
    label: ClassVar[str] = names.JUDGE_BY_LEDGER

    def stages(self, packs: beam.PCollection, ladder: Ladder | None, reports: Reports) -> Stages:
        rules = self.settings.rules
        if rules.max_keys is not None:
            rules = replace(rules, max_keys=rules.max_keys // self.shards)
        return LedgerStore(rules, reports, self.label), None

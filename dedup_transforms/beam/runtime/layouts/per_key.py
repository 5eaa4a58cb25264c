"""The per-key layout: a gate decides what is late, and then each key has one cell and one timer."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.coders import BytesCoder
from apache_beam.transforms import userstate

from dedup_transforms.beam.runtime.applying import apply
from dedup_transforms.beam.runtime.inputs import may_be_bundle_based
from dedup_transforms.beam.runtime.layouts.layout import Layout, Stages
from dedup_transforms.beam.runtime.layouts.two_stage import LocalState, SecondStageFn
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.messages import Reports, decode_key_pack
from dedup_transforms.core.shard.per_key.cell import CellKeeper
from dedup_transforms.core.shard.per_key.gate import Gate


class PerKey(Layout):
    name = "per_key"
    sends_keys = True

    def stages(self, packs: beam.PCollection, ladder: Ladder | None, reports: Reports) -> Stages:
        rules = self.settings.rules
        # That runner's timers don't hold back the watermark downstream.
        gate = Gate(rules, always_pins=ladder is not None and may_be_bundle_based(packs))
        return gate, KeyFn(CellKeeper(rules, ladder, reports))


class KeyFn(SecondStageFn):
    label = names.JUDGE_KEYS
    # A bag, because writing a value state costs a request to clear it as well, even for a new key.
    CELL = userstate.BagStateSpec(names.CELL_STATE, BytesCoder())
    RELEASE = userstate.TimerSpec(names.RELEASE_TIMER, beam.TimeDomain.WATERMARK)

    def __init__(self, keeper: CellKeeper) -> None:
        self._keeper = keeper

    def process(
        self,
        message: tuple[bytes, bytes],
        cell: Any = beam.DoFn.StateParam(CELL),
        timer: Any = beam.DoFn.TimerParam(RELEASE),
    ) -> Iterator[Any]:
        effects = self._keeper.receive(list(cell.read()), decode_key_pack(message[1]), message[0])
        return apply(effects, {names.CELL_STATE: cell}, timer)

    @userstate.on_timer(RELEASE)
    def on_timer(
        self,
        timestamp: Any = beam.DoFn.TimestampParam,
        cell: Any = beam.DoFn.StateParam(CELL),
        timer: Any = beam.DoFn.TimerParam(RELEASE),
    ) -> Iterator[Any]:
        effects = self._keeper.release(list(cell.read()), timestamp.micros)
        return apply(effects, {names.CELL_STATE: cell}, timer)

    def judge_group(self, key: bytes, messages: Iterable[bytes]) -> Iterator[Any]:
        cell = LocalState()
        for records in sorted(map(decode_key_pack, messages), key=lambda records: bool(records.items)):
            yield from apply(self._keeper.receive(cell, records, key), {names.CELL_STATE: cell}, None)

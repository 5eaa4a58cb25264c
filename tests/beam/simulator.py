"""Drives the real stateful DoFns through faults that no local runner can be made to produce on cue."""

import copy
import math
from collections import defaultdict
from dataclasses import replace

from apache_beam.pvalue import TaggedOutput
from apache_beam.utils.timestamp import Timestamp

from dedup_transforms.beam.runtime.cache import _cache_of
from dedup_transforms.beam.runtime.layouts.by_time import PAGES, BucketFn
from dedup_transforms.beam.runtime.layouts.per_key import KeyFn
from dedup_transforms.beam.runtime.shard_fn import ShardFn
from dedup_transforms.core.records.keys import encode_key, fingerprint
from dedup_transforms.core.records.versions import encode_part
from dedup_transforms.core.rules.ledger import make_rows, rows_to_bytes
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.core.shard.by_time.bucket import BucketKeeper
from dedup_transforms.core.shard.by_time.gate import BucketGate
from dedup_transforms.core.shard.machine import ShardMachine
from dedup_transforms.core.shard.messages import Pack, encode, split_into_packs
from dedup_transforms.core.shard.names import SPARE_BAGS
from dedup_transforms.core.shard.per_key.cell import CellKeeper
from dedup_transforms.core.shard.per_key.gate import Gate
from dedup_transforms.core.shard.stores import LedgerStore

FAR = 4_000_000_000 * 10**6


class Bag(list):
    add = list.append

    def read(self):
        return list(self)

    def __deepcopy__(self, _):
        return Bag(self)


class Value(list):
    def read(self):
        return self[0] if self else None

    def write(self, value):
        self[:] = [value]


class Timers(dict):
    def set(self, time, dynamic_timer_tag=""):
        assert time.micros % 1000 == 0
        self[dynamic_timer_tag] = time.micros


class Slot:
    """The state and timers of one Beam key."""

    def __init__(self):
        self.header, self.bag, self.waiting, self.timers = Value(), Bag(), Bag(), Timers()
        self.spares = defaultdict(Bag)

    def parts(self):
        return self.header, self.bag, self.waiting, self.timers, *map(self.spares.__getitem__, SPARE_BAGS)

    def bags(self):
        """Those that hold something."""
        return [bag for bag in (self.bag, self.waiting, *self.spares.values()) if bag]


class Job:
    page_rows = 4

    def __init__(self, layout, rules, ladder, shards, rng, greet=True, holds=True, is_seeded=False):
        self.layout, self.ladder, self.rng, self.holds = layout, ladder, rng, holds
        self.shards, self.keys, self.outputs = defaultdict(Slot), defaultdict(Slot), []
        self.is_seeded = is_seeded
        self.restore(rules, shards)
        if greet:
            self.greet()

    def greet(self):
        for shard in range(self.shard_fn.machine.shards):
            self.deliver(shard, Pack())

    def restore(self, rules, shards=None, settings=None):
        """Starts again from the present state. As on Flink, the watermark is lost and no shard is greeted."""
        rules = replace(rules, keeps_latest=self.layout == "latest")
        self.rules, self.watermark, self.downstream = rules, -math.inf, -math.inf
        self.keys_lag = False  # if set, the watermark reaches the gate and not the step after it
        shards = shards or self.shard_fn.machine.shards
        self.shard_fn = ShardFn(
            ShardMachine(self.holder(rules), self.ladder, shards, settings or {}, is_seeded=self.is_seeded)
        )
        self.key_fn = KeyFn(CellKeeper(rules, self.ladder))
        self.bucket_fn = BucketFn(BucketKeeper(rules, small_page_rows=self.page_rows))

    def holder(self, rules):
        if self.layout == "by_time":
            return BucketGate(rules)
        return Gate(rules, always_pins=not self.holds) if self.layout == "per_key" else LedgerStore(rules)

    def checkpoint(self):
        return copy.deepcopy((self.shards, self.keys, self.outputs, self.downstream))

    def roll_back(self, checkpoint):
        """The worker's cache is left as the failed work left it."""
        self.shards, self.keys, self.outputs, self.downstream = copy.deepcopy(checkpoint)

    def lose_cache(self):
        _cache_of.cache_clear()
        PAGES.__init__()

    def send(self, records):
        """Records are (serial, key, microseconds, digest), and in the layout "latest" also a version."""
        for shard, pack in self._packs(records):
            self.deliver(shard, pack)
        self._fire_keys()

    def seed_packs(self, records, floor):
        """What `seen=` sends for these records, each in a pack of its own, to `deliver` in any order."""
        packs = [(n, Pack(p.rows, [], p.keys, floor)) for record in records for n, p in self._packs([record])]
        return packs + [
            (shard, Pack(seed_floor=floor, seed_total=sum(len(p.rows) for n, p in packs if n == shard)))
            for shard in range(self.shard_fn.machine.shards)
        ]

    def _packs(self, records):
        _, keys, times, digests, *_ = zip(*records, strict=True)
        keys = [encode_key(key) for key in keys]
        rows = make_rows(b"".join(map(fingerprint, keys)), times, digests if self.rules.compares else None)
        for shard, chosen in split_into_packs(rows, self.shard_fn.machine.shards, self.rules):
            items = [(b"%d" % records[at][0], records[at][2], b"") for at in chosen]
            versions = [encode_part(version) for at in chosen for version in records[at][4:]]
            yield (
                shard,
                Pack(rows_to_bytes(rows[chosen]), items, [keys[at] for at in chosen], versions=versions),
            )

    def advance(self, watermark, rounds=100):
        """Fires timers, a round at a time and in any order, until none is due or the rounds run out."""
        self.watermark = max(self.watermark, watermark)
        for done in range(rounds):
            due = [
                (n, tag, at)
                for n, slot in self.shards.items()
                for tag, at in slot.timers.items()
                if at <= self.watermark
            ]
            if not due:
                self._fire_keys()
                return done
            self.rng.shuffle(due)
            for number, tag, _ in due:
                del self.shards[number].timers[tag]
            for number, tag, at in due:
                slot, time = self.shards[number], Timestamp(micros=at)
                self._route(self.shard_fn.on_timer(number, tag, time, *slot.parts()[:4], **slot.spares))
            self._fire_keys()
        self._fire_keys()
        assert rounds < 100, "the timers never came to rest"
        return rounds

    def verdicts(self):
        assert len(dict(self.outputs)) == len(self.outputs), "a record left by two outputs"
        return [output for _, output in sorted(self.outputs)]

    def deliver(self, number, pack):
        self._route(self.shard_fn.process((number, encode(pack)), *self.shards[number].parts()))

    def _route(self, outputs):
        for out in outputs:
            if isinstance(out, TaggedOutput):
                slot = self.keys[out.value.value[0]]
                step = self.bucket_fn if self.layout == "by_time" else self.key_fn
                pages = slot.parts()[4:] if self.layout == "by_time" else ()
                self._route(step.process(out.value.value, slot.bag, slot.timers, *pages))
            else:
                self._emit(out)

    def _emit(self, judged):
        self.outputs += [(int(item[0]), Verdict(v).output) for v, item in zip(*judged[:2], strict=True)]

    def _fire_keys(self):
        if self.keys_lag:
            return
        holds = [at for slot in self.shards.values() for at in slot.timers.values() if self.holds]
        self.downstream = max(self.downstream, min([self.watermark, *holds]))
        for key, slot in list(self.keys.items()):
            while "" in slot.timers and slot.timers[""] <= self.downstream:
                fired = Timestamp(micros=slot.timers.pop(""))
                if self.layout == "by_time":
                    self._route(self.bucket_fn.on_timer(key, slot.bag, **slot.spares))
                else:
                    self._route(self.key_fn.on_timer(fired, slot.bag, slot.timers))
            if not slot.bags() and not slot.timers:
                del self.keys[key]

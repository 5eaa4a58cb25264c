"""A model of a runner: the job's real parts and shards, whose messages it delays and reorders."""

from collections import defaultdict, deque
from typing import NamedTuple

from dedup_transforms.beam.runtime.layouts.by_time import BucketFn
from dedup_transforms.beam.runtime.layouts.per_key import KeyFn
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.core.shard.by_time.bucket import BucketKeeper
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.messages import Reports, encode
from dedup_transforms.core.shard.per_key.cell import CellKeeper
from dedup_transforms.core.shard.stores import LedgerStore
from dedup_transforms.kafka.protocol.generation import continuing
from dedup_transforms.kafka.protocol.position import advance
from dedup_transforms.kafka.runner import messages, names
from dedup_transforms.kafka.runner.checkpoint import ReaderCheckpoint
from dedup_transforms.kafka.runner.committer import Committer, CommitterState
from dedup_transforms.kafka.runner.coordinator import Coordinator
from dedup_transforms.kafka.runner.sequencer import Sequencer
from dedup_transforms.kafka.runner.sharing import SharingReader
from tests.beam.simulator import Job

_CHANGES = Reports(changes=True)


class Shards(Job):
    def __init__(self, topology, rng):
        rules = topology.plan.settings.rules
        layout = "per_key" if topology.sends_keys else "by_time" if rules.bucket else "sharded"
        layout = "latest" if rules.keeps_latest else layout
        super().__init__(layout, rules, Ladder(SECOND, None), topology.shards, rng, greet=False)
        self.key_fn = KeyFn(CellKeeper(rules, self.ladder, _CHANGES))
        self.bucket_fn = BucketFn(BucketKeeper(rules, _CHANGES, small_page_rows=self.page_rows))

    def holder(self, rules):
        return LedgerStore(rules, _CHANGES) if self.layout in ("sharded", "latest") else super().holder(rules)

    def _emit(self, judged):
        self.outputs.append(messages.to_committer(judged))


class Checkpoint(NamedTuple):
    reader: bytes = encode(ReaderCheckpoint())
    committers: tuple = ()
    shards: tuple | None = None
    given: tuple = ()
    """What further steps have taken: outputs and records."""


class Attempt:
    """One run of a job, from a checkpoint to its first failure.

    Messages from one sender to one receiver keep their order, except those to a committer.
    """

    def __init__(self, kafka, topology, checkpoint):
        self.kafka, self.rng, self.topology = kafka, kafka.rng, topology
        self.coordinator = Coordinator(kafka, topology, ReaderCheckpoint.decode(checkpoint.reader), self._now)
        self.shards = Shards(topology, self.rng)
        if checkpoint.shards:
            self.shards.roll_back(checkpoint.shards)
        self.given, self.states = list(checkpoint.given), defaultdict(CommitterState, checkpoint.committers)
        self.readers, self.sequencers, self.committers = {}, {}, {}
        self.queues = defaultdict(deque)

    def step(self):
        """Some of its parts may fall behind."""
        self._post("coordinator", self.coordinator.step().sent)
        slow = self.rng.choice([None, *self.topology.lane_keys]) if self.rng.random() < 0.6 else None
        self.deliver(self.rng.choice([0, 5, 20, 100, 100]), but_to=(names.PENDING, slow))
        for committer in self.committers.values():
            if self.rng.random() < 0.7:
                self._commit(committer)
        if self.topology.plan.target:  # or else the watermark could pass records in flight
            self.shards.advance(self.coordinator.checkpoint.watermark, rounds=self.rng.choice([0, 1, 3]))

    def checkpoint(self):
        self.deliver(10**6)
        for committer in self.committers.values():
            self._commit(committer)
        reader, states = encode(self.coordinator.checkpoint), tuple(self.states.items())
        return Checkpoint(reader, states, self.shards.checkpoint(), tuple(self.given))

    def deliver(self, most, but_to=None):
        for _ in range(most):
            if not (ready := [way for way, queue in self.queues.items() if queue and way[1:] != but_to]):
                return
            _, tag, key = way = self.rng.choice(ready)
            if tag == names.PENDING:
                self.rng.shuffle(self.queues[way])
            receive = {names.TICKS: self._tick, names.SHARES: self._sequence, names.PENDING: self._settle}
            receive[tag](key, self.queues[way].popleft())

    def run_lane_alone(self, prepare):
        """One lane starts and is given all the input, while the others stand still."""
        opening = prepare.message.opening
        tick = messages.Tick(self.coordinator.attempt, 1, opening.generation, opening.places)
        self._sequence(prepare.key, encode(prepare.message))
        for key in self.topology.reader_keys * 10:
            self._tick(key, encode(tick))
        for way in [way for way in self.queues if way[2] != prepare.key]:
            del self.queues[way]
        self.checkpoint()

    def _post(self, sender, sent):
        for tag, key, message in sent:
            if tag == names.PACKS:
                self.shards.deliver(key, message)
                while self.shards.outputs:
                    lane_key, verdicts = self.shards.outputs.pop()
                    self.queues["shards", names.PENDING, lane_key].append(verdicts)
                continue
            is_near = sender == "coordinator" and key in self.committers and self.rng.random() < 0.5
            if isinstance(message, messages.PendingBatch) and is_near:
                message = self.committers[key].hand_over(message)
            self.queues[sender, tag, key].append(encode(message))

    def _tick(self, key, message):
        tick, topology = messages.decode_tick(message), self.topology
        if key not in self.readers:
            plan, start = continuing(topology.plan, tick.generation), advance({}, tick.start)
            number = topology.reader_keys.index(key)
            self.readers[key] = SharingReader(
                self.kafka, topology, plan, tick.attempt, number, start, self._now
            )
        for _ in range(self.rng.choice([0, 1, 1, 2])):
            self._post(f"reader {key}", self.readers[key].read(tick.number)[1])

    def _sequence(self, key, message):
        received = messages.decode_for_sequencer(message)
        if key not in self.sequencers:
            self.sequencers[key] = Sequencer(self.kafka, self.topology, key, received)
        self._post(f"lane {key}", self.sequencers[key].receive(received))

    def _settle(self, key, message):
        received = messages.decode_for_committer(message)
        if key not in self.committers:
            self.committers[key] = Committer(self.kafka, self.topology, key, received.attempt, self._now)
        self.committers[key].check(self.states[key])
        self.committers[key].add(received)
        self.states[key] = self.committers[key].state

    def _commit(self, committer):
        for judged in committer.commit():
            outputs = [Verdict(verdict).output for verdict in judged.verdicts]
            self.given += zip(outputs, judged.batch.records.values, strict=True)

    def _now(self):
        return self.kafka.now

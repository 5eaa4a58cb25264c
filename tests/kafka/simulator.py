"""A model of Kafka and of a runner, in which the protocol can be crashed or frozen at any call."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from dedup_transforms.core.shard.latest import LatestHolder
from dedup_transforms.kafka.batch import Columns, Fetch, Run
from dedup_transforms.kafka.broker import FENCED_MESSAGE, Topic
from dedup_transforms.kafka.desk import Desk, DeskState
from dedup_transforms.kafka.messages import decode_desk_message, to_desk
from dedup_transforms.kafka.session import Place, Session

from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.kafka.errors import Interrupted, JobError
from tests.beam.simulator import Job

OPEN = object()
"""In a log: a record of a transaction that is still open. None is a marker, or an aborted record."""


class Stored(NamedTuple):
    key: bytes | None
    value: bytes | None
    timestamp: int
    headers: list | None = None


class Log(list):
    start = 0


class Kafka:
    """Has the methods of `Broker`. `on_call` runs before each, and on both sides of a commit."""

    def __init__(self, rng, topics):
        self.rng, self.on_call, self.now = rng, lambda: None, 1_000_000 * SECOND
        self.logs, self.ids, self.configs, self.epochs = {}, {}, {}, defaultdict(int)
        self.commits, self.groups, self.down, self.records_read = [], defaultdict(dict), set(), 0
        self._ids, self.replicas = itertools.count(), {}
        for name, partitions in topics.items():
            self.create(name, {}, partitions=partitions)

    def create(self, topic, config, replicas=1, *, partitions=1):
        self.replicas[topic] = replicas
        self.logs[topic], self.ids[topic] = [Log() for _ in range(partitions)], str(next(self._ids))
        defaults = {"cleanup.policy": "delete", "message.timestamp.type": "CreateTime", "retention.ms": "-1"}
        self.configs[topic] = defaults | config

    def log(self, partition):
        return self.logs[partition[0]][partition[1]]

    def topics(self, names, timeout=None):
        self.on_call()
        found = [name for name in names if name in self.logs]
        return {name: Topic(self.ids[name], len(self.logs[name]), self.replicas[name]) for name in found}

    def config(self, topic):
        return self.configs[topic]

    def starts(self, partitions):
        self.on_call()
        return {partition: self.log(partition).start for partition in partitions}

    def ends(self, partitions):
        self.on_call()
        return {partition: len(self.log(partition)) for partition in partitions}

    def known_ends(self, partitions, timeout):
        return self.ends(set(partitions) - self.down)

    def committed(self, group, partitions):
        return self.groups[group]

    def cursor(self):
        return Cursor(self)

    def transactor(self, name, topics):
        self.on_call()
        self.epochs[name] += 1
        return Transactor(self, name)


class Cursor:
    def __init__(self, kafka):
        self.kafka, self.offsets = kafka, {}

    def seek(self, offsets):
        self.offsets |= offsets

    def leave(self, partitions):
        for partition in partitions:
            self.offsets.pop(partition, None)

    def read(self, timeout):
        kafka, records, runs, reached, lost = self.kafka, [], [], {}, []
        kafka.on_call()
        for partition in kafka.rng.sample(sorted(self.offsets), len(self.offsets)):
            if partition in kafka.down or partition[1] >= len(kafka.logs[partition[0]]):
                continue
            log, offset, offsets = kafka.log(partition), self.offsets[partition], []
            if not log.start <= offset <= len(log):
                lost.append(partition)
                continue
            for stored in log[offset : offset + kafka.rng.choice([0, 1, 4, 30, 30])]:
                if stored is OPEN:
                    break
                if stored is not None:
                    records.append(stored)
                    offsets.append(offset)
                offset += 1
            self.offsets[partition] = reached[partition] = offset
            runs += [Run(partition, offsets)] if offsets else []
        kafka.records_read += len(records)
        return Fetch(Columns(*map(list, zip(*records, strict=True))), runs, reached, lost, [])

    def close(self):
        self.offsets = {}


class Transactor:
    def __init__(self, kafka, name):
        self.kafka, self.name, self.epoch = kafka, name, kafka.epochs[name]

    def commit(self, writes, progress):
        kafka = self.kafka
        rows = [
            (topic, Stored(*row))
            for topic, own in [*writes, progress]
            for row in zip(own.keys, own.values, own.timestamps, own.headers, strict=True)
        ]
        kafka.on_call()
        if kafka.epochs[self.name] != self.epoch:
            raise JobError(FENCED_MESSAGE)
        is_aborted = kafka.rng.random() < 0.02
        for topic, stored in rows:
            logs = kafka.logs[topic][: 1 if topic == progress[0] else None]
            logs[sum(stored.key or b"") % len(logs)].extend([None if is_aborted else stored, None])
        if is_aborted:
            raise Interrupted("the transaction timed out")
        kafka.commits.append(rows)
        kafka.on_call()

    def close(self):
        self.epoch = None


class Shards(Job):
    def holder(self, rules):
        return (
            LatestHolder(rules, reports_renewals=True) if self.layout == "latest" else super().holder(rules)
        )

    def give(self, number, pack):
        self._route(self.shard_fn.process((number, pack), *self.shards[number].parts()))

    def _emit(self, judged):
        self.outputs.append(to_desk(judged)[1])


class Checkpoint(NamedTuple):
    place: Place = Place()
    desk: DeskState = DeskState()
    shards: tuple | None = None
    given: tuple = ()
    """What further steps have taken: outputs and records."""


class Attempt:
    """One run of a job on a runner, from a checkpoint to its first failure."""

    def __init__(self, kafka, plan, checkpoint):
        self.kafka, self.plan, self.given = kafka, plan, list(checkpoint.given)
        self.session = Session(kafka, plan, checkpoint.place, lambda: kafka.now)
        layout = "per_key" if plan.shards.need_keys else "by_time" if plan.shards.rules.bucket else "sharded"
        layout = "latest" if plan.criteria.keeps_latest else layout
        ladder = Ladder(SECOND, None)
        self.shards = Shards(layout, plan.criteria.rules, ladder, plan.shards.count, kafka.rng, greet=False)
        if checkpoint.shards:
            self.shards.roll_back(checkpoint.shards)
        self.desk, self.desk_state, self.to_desk = None, checkpoint.desk, []

    def step(self):
        """The desk may fall behind, and gets its messages in any order."""
        step = self.session.step()
        for number, pack in step.packs:
            self.shards.give(number, pack)
        self.to_desk += [*map(decode_desk_message, self.shards.outputs), *self._parcels(step.parcel)]
        self.shards.outputs.clear()
        if position := self.session.place.position:
            self.shards.advance(position.watermark, rounds=self.kafka.rng.choice([0, 1, 3]))
        self._deliver(self.kafka.rng.randrange(2 * len(self.to_desk) + 1))

    def checkpoint(self):
        self._deliver(len(self.to_desk))
        return Checkpoint(self.session.place, self.desk_state, self.shards.checkpoint(), tuple(self.given))

    def _parcels(self, parcel):
        is_near = self.desk and self.kafka.rng.random() < 0.5
        return [self.desk.hand_over(parcel) if is_near else parcel] if parcel else []

    def _deliver(self, count):
        self.kafka.rng.shuffle(self.to_desk)
        messages, self.to_desk = self.to_desk[:count], self.to_desk[count:]
        for message in messages:
            self.desk = Desk.resume(
                self.desk, self.desk_state, message.session, self.plan, lambda: self.kafka
            )
            self.desk.add(message)
            for parcel, verdicts in self.desk.settle():
                outputs = [Verdict(verdict).output for verdict in verdicts]
                self.given += zip(outputs, parcel.batch.records.values, strict=True)
            self.desk_state = self.desk.state

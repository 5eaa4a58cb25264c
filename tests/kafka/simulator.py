"""A model of Kafka, in which a job can be crashed or frozen at any call."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from dedup_transforms.core.micros import SECOND
from dedup_transforms.kafka.client.batch import Columns, Fetch, Run
from dedup_transforms.kafka.client.broker import Topic
from dedup_transforms.kafka.errors import Fenced, Interrupted

OPEN = object()
"""In a log: a record of a transaction that is still open. None is a marker, or an aborted record."""
_READS_TO_TIME_OUT = 300


class Stored(NamedTuple):
    key: bytes | None
    value: bytes | None
    timestamp: int
    headers: list | None = None


class Log(list):
    start = 0

    def stable_end(self):
        return self.index(OPEN) if OPEN in self else len(self)


class Kafka:
    """Has the methods of `Broker`. `on_call` runs before each, and on both sides of a commit."""

    def __init__(self, rng, topics):
        self.rng, self.on_call, self.now = rng, lambda: None, 1_000_000 * SECOND
        self.logs, self.ids, self.configs, self.replicas, self.writers = {}, {}, {}, {}, {}
        self.commits, self.groups, self.down, self.records_read = [], defaultdict(dict), set(), 0
        self.chance_of_abort, self._ids = 0, itertools.count()
        for name, partitions in topics.items():
            self.make_anew(name, partitions)

    def make_anew(self, topic, partitions=1, config=None, replicas=1):
        self.replicas[topic] = replicas
        self.logs[topic], self.ids[topic] = [Log() for _ in range(partitions)], str(next(self._ids))
        defaults = {"cleanup.policy": "delete", "message.timestamp.type": "CreateTime", "retention.ms": "-1"}
        self.configs[topic] = defaults | (config or {})

    def log(self, partition):
        return self.logs[partition[0]][partition[1]]

    def create(self, topic, partitions, config, replicas):
        if topic not in self.logs:
            self.make_anew(topic, partitions, config, replicas)

    def grow(self, topic, partitions):
        self.logs[topic] += [Log() for _ in range(partitions - len(self.logs[topic]))]

    def topics(self, names, timeout=None):
        self.on_call()
        found = [name for name in names if name in self.logs]
        return {name: Topic(self.ids[name], len(self.logs[name]), self.replicas[name]) for name in found}

    def config(self, topic):
        return dict(self.configs[topic])

    def configure(self, topic, config):
        self.configs[topic] |= config

    def starts(self, partitions):
        self.on_call()
        return {partition: self.log(partition).start for partition in partitions}

    def ends(self, partitions, stable=False):
        self.on_call()
        return {part: (Log.stable_end if stable else len)(self.log(part)) for part in partitions}

    def ends_with_epochs(self, partitions):
        return {partition: (end, 0) for partition, end in self.ends(partitions).items()}

    def known_ends(self, partitions, timeout):
        return self.ends(set(partitions) - self.down)

    def cuts(self, places):
        return {}

    def committed(self, group, partitions):
        return self.groups[group]

    def commit(self, group, offsets):
        self.groups[group] |= offsets

    def cursor(self, is_brief=False):
        return Cursor(self)

    def transactor(self, name, topics, squeezes=False):
        self.on_call()
        if earlier := self.writers.get(name):
            earlier.fence()
        self.writers[name] = Transactor(self)
        return self.writers[name]


class Cursor:
    def __init__(self, kafka):
        self.kafka, self.offsets, self.held_up = kafka, {}, 0

    def seek(self, offsets, epochs=None):
        self.offsets |= offsets

    def leave(self, partitions):
        for partition in partitions:
            self.offsets.pop(partition, None)

    def read(self, timeout, most=None):
        kafka, records, fetch = self.kafka, [], Fetch()
        kafka.on_call()
        for partition in kafka.rng.sample(sorted(self.offsets), len(self.offsets)):
            if partition in kafka.down or partition[1] >= len(kafka.logs[partition[0]]):
                continue
            log, offset, offsets = kafka.log(partition), self.offsets[partition], []
            if not log.start <= offset <= len(log):
                fetch.lost[partition] = None
                continue
            for stored in log[offset : offset + kafka.rng.choice([0, 1, 4, 30, 30])]:
                if stored is OPEN:
                    self._wait_for(log)
                    break
                if stored is not None:
                    records.append(stored)
                    offsets.append(offset)
                offset += 1
            self.offsets[partition] = fetch.reached[partition] = offset
            fetch.ends[partition] = len(log)
            fetch.runs += [Run(partition, offsets)] if offsets else []
        kafka.records_read += len(records)
        fetch.records = Columns(*map(list, zip(*records, strict=True))) if records else Columns()
        return fetch

    def close(self):
        self.offsets = {}

    def _wait_for(self, log):
        """The broker aborts a transaction that stays open for long."""
        self.held_up += 1
        if self.held_up % _READS_TO_TIME_OUT == 0:
            for writer in self.kafka.writers.values():
                if any(own is log for own, *_ in writer.sent):
                    writer.fence()


class Transactor:
    """What it sends is in the log at once, and holds up committed reads until its transaction ends."""

    def __init__(self, kafka):
        self.kafka, self.sent, self.is_fenced = kafka, [], False

    def send(self, topic, records, partition=-1):
        self.flush()
        logs = self.kafka.logs[topic]
        for row in zip(records.keys, records.values, records.timestamps, records.headers, strict=True):
            log = logs[sum(row[0] or b"") % len(logs) if partition < 0 else partition]
            self.sent.append((log, len(log), topic, Stored(*row)))
            log.append(OPEN)

    def flush(self):
        self.kafka.on_call()
        if self.is_fenced:
            raise Fenced

    def commit(self):
        self.flush()
        if self.kafka.rng.random() < self.kafka.chance_of_abort:
            self.fence()
            raise Interrupted("the transaction timed out")
        self.kafka.commits.append([(topic, stored) for _, _, topic, stored in self.sent])
        self._end(is_committed=True)
        self.kafka.on_call()

    def close(self):
        """As with a process that dies, an open transaction stays open."""

    def fence(self):
        self.is_fenced = True
        self._end(is_committed=False)

    def _end(self, is_committed):
        sent, self.sent = self.sent, []
        for log, offset, _, stored in sent:
            log[offset] = stored if is_committed else None
        for log in {id(log): log for log, *_ in sent}.values():
            log.append(None)

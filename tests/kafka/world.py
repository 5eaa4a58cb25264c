"""Seeded traffic and faults for a simulated job, and a check of the history that it leaves."""

import contextlib
import json
import random
from collections import Counter, defaultdict
from dataclasses import replace

import msgspec

from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.errors import Fenced, Interrupted, JobError
from dedup_transforms.kafka.inline import InlineJob
from dedup_transforms.kafka.protocol.entry import Entry
from dedup_transforms.kafka.protocol.plan import INLINE, Plan, Routing, Source, Target
from dedup_transforms.kafka.protocol.position import kafka_offsets
from dedup_transforms.kafka.records import parse_json
from dedup_transforms.kafka.runner.checkpoint import ReaderCheckpoint
from dedup_transforms.kafka.runner.messages import Topology
from tests.kafka.runner import Attempt, Checkpoint
from tests.kafka.simulator import Kafka, Log, Stored

OUTPUTS = ["unique", "duplicates", "conflicts", "superseded", "late", "invalid"]
PROGRESS = "unique-dedup-progress"


class Crash(Exception):
    pass


class World:
    def __init__(self, seed=0, lateness=5, parse=parse_json, **settings):
        self.rng, self.sent, self.time = random.Random(seed), [], 1000
        self.kafka = Kafka(self.rng, {"in": 2, "unique": 2} | dict.fromkeys(OUTPUTS[1:], 1))
        self.settings = Settings.of("id", "t", lateness, parse=parse, **settings)

    def job(self, layout="sharded", shards=2, readers=0, lanes=1, source=Source(("in",)), **target):  # noqa: B008
        """With no `readers`, the coordinator reads."""
        topics = {verdict.output: verdict.output for verdict in self.settings.verdicts}
        plan = Plan(
            source, self.settings, Target.of(source, topics, None, **target), Routing.of(lanes, shards)
        )
        keys = tuple(range(readers or (lanes > 1))), tuple(range(lanes))
        return Topology(plan, shards, layout == "per_key", frozenset(topics), *keys)

    def send(self, key, time, amount=0, partition=0, **more):
        self.sent.append({"n": len(self.sent), "id": key, "t": time, "amount": amount, **more})
        stored = Stored(b"%d" % len(self.sent), json.dumps(self.sent[-1]).encode(), self.kafka.now // 1000)
        self.kafka.logs["in"][partition].append(stored)

    def send_in_order(self, start, end):
        for time in range(start, end):
            for partition in range(len(self.kafka.logs["in"])):
                self.send(f"{time}/{partition}", time, partition=partition)

    def send_some(self):
        """New keys, exact retries, re-stamped ones and invalid records, on any partition."""
        rng = self.rng
        self.kafka.now += SECOND
        for _ in range(rng.randrange(12)):
            self.time += rng.choice([0, 0, 1])
            key, time, amount = len(self.sent), self.time - rng.choice([0, 0, 2, 4, 30]), 0
            if self.sent and rng.random() < 0.5:
                earlier = rng.choice(self.sent[-rng.choice([3, 20, 200]) :])
                key, time = earlier["id"], rng.choice([earlier["t"], earlier["t"], self.time])
                amount = int(rng.random() < 0.1)
            partition = rng.randrange(len(self.kafka.logs["in"]))
            self.send(None if rng.random() < 0.03 else key, time, amount, partition)

    def run(self, job=None, checkpoint=Checkpoint(), seconds=0):  # noqa: B008
        """Until all is read, and `seconds` have passed. Returns the checkpoint there."""
        attempt, until = Attempt(self.kafka, job or self.job(), checkpoint), self.kafka.now + seconds * SECOND
        for _ in range(2000):
            if self._has_read_all(attempt) and self.kafka.now >= until:
                return attempt.checkpoint()
            self.kafka.now += SECOND // 4
            attempt.step()
        raise TimeoutError("the job never came to the end of its input")

    def inline_job(self):
        plan = replace(self.job().plan, job=INLINE, routing=Routing())
        return InlineJob(self.kafka, plan, lambda: self.kafka.now)

    def run_inline(self, should_stop):
        self.inline_job().run(should_stop)

    def _has_read_all(self, attempt):
        topics, coordinator = attempt.topology.plan.source.topics, attempt.coordinator
        ends = {(name, n): len(log) for name in topics for n, log in enumerate(self.kafka.logs[name])}
        is_reading = coordinator.own or attempt.readers
        return is_reading and kafka_offsets(coordinator.checkpoint.places, topics) == ends

    def history(self):
        """For each commit of records, its lane's floor after it, and each record with its output."""
        for commit in self.kafka.commits:
            if judged := [(json.loads(row.value), topic) for topic, row in commit if topic != PROGRESS]:
                entry = b"".join(row.value for topic, row in commit if topic == PROGRESS)
                yield msgspec.msgpack.decode(entry, type=Entry).floor, judged

    def outputs(self):
        return sorted((record["n"], output) for _, judged in self.history() for record, output in judged)

    def verdicts(self):
        return [output for _, output in self.outputs()]

    def faults(self):
        """What no run without a crash could have written."""
        rules, found, highest_floor = self.settings.rules, Counter(), NEVER
        found["not once"] = [n for n, _ in self.outputs()] != list(range(len(self.sent)))
        marks, emitted = defaultdict(list), defaultdict(list)
        for floor, judged in self.history():
            highest_floor = max(highest_floor, floor)
            for record, output in judged:
                key, time = record["id"], record["t"] * SECOND
                found["wrongly valid or invalid"] += (
                    not self.may_be_invalid(record) if output == "invalid" else key is None
                )
                found["on time but late"] += output == "late" and time >= highest_floor
                if output == "unique" and rules.lifetime:
                    found["emitted twice"] += any(abs(time - e) < rules.lifetime for e in marks[key])
                elif output == "unique" and rules.bucket:
                    found["emitted twice"] += time in marks[key]
                elif output == "unique":
                    found["emitted twice"] += any(e == time or e >= highest_floor for e in marks[key])
                if output == "unique":
                    marks[key].append(time)
                    emitted[key].append(record["amount"])
            for record, output in judged:
                if output in ("duplicates", "conflicts"):
                    amounts = emitted[record["id"]]
                    found["repeat of nothing"] += not amounts
                    found["dropped conflict"] += (
                        rules.compares and output == "duplicates" and record["amount"] not in amounts
                    )
                    marks[record["id"]] += [record["t"] * SECOND] * (rules.sliding or not rules.lifetime)
        return dict(+found)

    def may_be_invalid(self, record):
        return record["id"] is None


class Chaos:
    """Crashes, freezes and restarts a job, at any parallelism, beside earlier attempts that never die."""

    def __init__(self, world, layout="sharded", between_starts=lambda: None):
        self.world, self.rng, self.kafka, self.layout = world, world.rng, world.kafka, layout
        self.between_starts, self.checkpoints, self.has_kept_state = between_starts, [Checkpoint()], True
        self.job = self._any_job(layout, 4)
        self.newest, self.undead, self.depth = None, [], 0

    def faults(self):
        """Those of the outputs, and of what further steps were given."""
        world, rng = self.world, self.rng
        self.kafka.on_call, self.kafka.chance_of_abort = self._strike, 0.01
        for _ in range(8):
            self._attempt(rng.randrange(25))
            self.between_starts()
            changes = ["older savepoint", "no state", "new partition", "inline", "rescale", "rescale"]
            self._change(rng.choice([None, None, *changes]))
        self.kafka.on_call, self.kafka.chance_of_abort = lambda: None, 0
        end = world.run(self.job, self.checkpoints[-1])
        given = sorted((json.loads(value)["n"], output) for output, value in end.given)
        is_right = given == world.outputs() if self.has_kept_state else set(given) <= set(world.outputs())
        return world.faults() | ({} if is_right and len(given) == len(set(given)) else {"further steps": 1})

    def _any_job(self, layout, shards):
        lanes = self.rng.choice([1, 1, 2, 2, 3])
        return self.world.job(layout, shards, self.rng.choice([0, lanes, 3]), lanes)

    def _change(self, change):
        rng = self.rng
        if change == "older savepoint":
            del self.checkpoints[rng.randrange(len(self.checkpoints)) + 1 :]
        elif change == "new partition":
            self.kafka.logs["in"].append(Log())
        elif change == "rescale":
            self.job = self._any_job(self.layout, self.job.shards)
            self.has_kept_state &= self._has_started(self.checkpoints[-1])
        elif change in ("no state", "inline"):
            if change == "inline":
                self._run_inline()
            if self.layout != "by_time" and not self.world.settings.keeps_latest:
                self.layout = rng.choice(["sharded", "per_key"])
            self.job = self._any_job(self.layout, rng.choice([3, 4]))
            self.checkpoints, self.has_kept_state = [Checkpoint()], False

    def _has_started(self, checkpoint):
        return ReaderCheckpoint.decode(checkpoint.reader).places is not None

    def _run_inline(self):
        """It commits on a thread of its own, so it is crashed only between batches."""

        def send_or_crash():
            self.world.send_some()
            if self.rng.random() < 0.1:
                raise Crash

        if self.layout != "by_time":
            self.kafka.on_call = lambda: None
            with surviving():
                self.world.run_inline(send_or_crash)
            self.kafka.on_call = self._strike

    def _attempt(self, steps):
        attempt = self.newest = Attempt(self.kafka, self.job, self.checkpoints[-1])
        with surviving():
            for _ in range(steps):
                self.world.send_some()
                attempt.step()
                # A replaced worker's checkpoint is never completed.
                if self.rng.random() < 0.2 and (taken := attempt.checkpoint()) and attempt is self.newest:
                    self.checkpoints.append(taken)
            self.undead.append(attempt)

    def _strike(self):
        chance = self.rng.random()
        if chance < 0.002:
            raise Crash
        if self.depth < 3:
            self.depth += 1
            if chance < 0.004:
                self._attempt(self.rng.randrange(15))  # its replacement runs, and then it wakes
            elif chance < 0.1 and self.undead:
                attempt = self.undead.pop(self.rng.randrange(len(self.undead)))
                with surviving():
                    attempt.step()
                    self.undead.append(attempt)
            self.depth -= 1


@contextlib.contextmanager
def surviving():
    try:
        yield
    except (Crash, Interrupted, Fenced):
        pass
    except JobError as error:
        if "has replaced this one" not in str(error):
            raise

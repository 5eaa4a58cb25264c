"""The exactly-once protocol under seeded crashes, freezes and restores. A failure names its seed."""

import contextlib
import dataclasses
import json
import random
from collections import Counter, defaultdict
from pathlib import Path

import msgspec
import pytest
from dedup_transforms.kafka.desk import Desk, DeskState
from dedup_transforms.kafka.messages import Shards
from dedup_transforms.kafka.progress import Entry
from dedup_transforms.kafka.reader import Source
from dedup_transforms.kafka.recovery import Recovery
from dedup_transforms.kafka.session import Place, Plan
from dedup_transforms.kafka.writer import Target

from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.rules.rules import KEEP_FIRST_VERDICTS
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka import progress
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.records import parse_json
from tests.kafka.simulator import Attempt, Checkpoint, Kafka, Stored

OUTPUTS = [verdict.output for verdict in KEEP_FIRST_VERDICTS]
PROGRESS = "unique-dedup-progress"
SETTINGS = {
    "plain": {},
    "compare": {"compare": "amount"},
    "fixed": {"lifetime": 7},
    "sliding": {"lifetime": 7, "expiry": "sliding", "compare": "amount"},
}


class Crash(Exception):
    pass


class World:
    def __init__(self, seed=0, lateness=5, **settings):
        self.rng, self.sent, self.time = random.Random(seed), [], 1000
        self.kafka = Kafka(self.rng, {"in": 2, "unique": 2} | dict.fromkeys(OUTPUTS[1:], 1))
        self.criteria = Settings.of("id", "t", lateness, parse=parse_json, **settings)

    def plan(self, layout="sharded", shards=2, seen_since=None, **source):
        target = Target({name: name for name in OUTPUTS}, seen_since)
        own = Shards(shards, layout == "per_key", self.criteria.rules)
        return Plan(Source(("in",), **source), self.criteria, own, target, frozenset(OUTPUTS))

    def send(self, key, time, amount=0, partition=0):
        self.sent.append({"n": len(self.sent), "id": key, "t": time, "amount": amount})
        stored = Stored(b"%d" % len(self.sent), json.dumps(self.sent[-1]).encode(), 1)
        self.kafka.logs["in"][partition].append(stored)

    def send_some(self):
        """New keys, exact retries, re-stamped ones and invalid records, on any partition."""
        rng = self.rng
        for _ in range(rng.randrange(12)):
            self.time += rng.choice([0, 0, 1])
            key, time, amount = len(self.sent), self.time - rng.choice([0, 0, 2, 4, 30]), 0
            if self.sent and rng.random() < 0.5:
                earlier = rng.choice(self.sent[-rng.choice([3, 20, 200]) :])
                key, time = earlier["id"], rng.choice([earlier["t"], earlier["t"], self.time])
                amount = int(rng.random() < 0.1)
            partition = rng.randrange(len(self.kafka.logs["in"]))
            self.send(None if rng.random() < 0.03 else key, time, amount, partition)

    def run(self, plan=None, checkpoint=None):
        """Until all is read, through any transaction that times out."""
        plan, checkpoint = plan or self.plan(), checkpoint or Checkpoint()
        while True:
            attempt = Attempt(self.kafka, plan, checkpoint)
            with contextlib.suppress(Interrupted):
                while not self._has_read_all(attempt.session):
                    self.kafka.now += SECOND // 4
                    attempt.step()
                return attempt.checkpoint()

    def _has_read_all(self, session):
        ends = {("in", number): len(log) for number, log in enumerate(self.kafka.logs["in"])}
        is_live = session.reader and session.place.position == session.reader.position()
        return is_live and session.place.position.offsets() == ends

    def outputs(self):
        rows = [row for commit in self.kafka.commits for row in commit if row[0] != PROGRESS]
        return sorted((json.loads(stored.value)["n"], topic) for topic, stored in rows)

    def verdicts(self):
        return [output for _, output in self.outputs()]

    def faults(self):
        """What no run without a crash could have written."""
        rules, found = self.criteria.rules, Counter()
        found["not once"] = [n for n, _ in self.outputs()] != list(range(len(self.sent)))
        marks, emitted = defaultdict(list), defaultdict(list)
        for *rows, (_, entry) in self.kafka.commits:
            floor = msgspec.msgpack.decode(entry.value, type=Entry).floor
            judged = [(json.loads(stored.value), output) for output, stored in rows]
            for record, output in judged:
                key, time = record["id"], record["t"] * SECOND
                found["wrongly valid or invalid"] += (key is None) != (output == "invalid")
                found["on time but late"] += output == "late" and time >= floor
                if output == "unique" and rules.lifetime:
                    found["emitted twice"] += any(abs(time - e) < rules.lifetime for e in marks[key])
                elif output == "unique":
                    found["emitted twice"] += any(e == time or e >= floor for e in marks[key])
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


def run_with_faults(world, layout):
    """Returns the checkpoint at the end, and whether the job has had its state from the start."""
    rng, kafka = world.rng, world.kafka
    plan, checkpoints, is_whole, depth = world.plan(layout), [Checkpoint()], True, 0

    def attempt(steps):
        nonlocal depth
        depth += 1
        running, own = Attempt(kafka, plan, checkpoints[-1]), depth
        with contextlib.suppress(Crash, Interrupted):
            try:
                for _ in range(steps):
                    world.send_some()
                    kafka.now += SECOND // 2
                    running.step()
                    # A replaced worker's checkpoint is never completed.
                    if (
                        rng.random() < 0.2
                        and own == depth
                        and (taken := running.checkpoint())
                        and own == depth
                    ):
                        checkpoints.append(taken)
            except JobError as error:
                if "fenced" not in str(error):
                    raise

    def crash_or_freeze():
        chance = rng.random()
        if chance < 0.01:
            raise Crash
        if chance < 0.015 and depth < 30:
            attempt(rng.randrange(15))  # its replacement runs, and then it wakes

    kafka.on_call = crash_or_freeze
    for _ in range(8):
        attempt(rng.randrange(25))
        match rng.choice(["checkpoint"] * 4 + ["older savepoint", "no state", "new partition"]):
            case "older savepoint":
                del checkpoints[rng.randrange(len(checkpoints)) + 1 :]
            case "no state":
                other = layout if layout == "by_time" else rng.choice(["sharded", "per_key"])
                plan = world.plan(other, rng.choice([1, 3]))
                checkpoints, is_whole = [Checkpoint()], False
            case "new partition":
                kafka.logs["in"].append(type(kafka.logs["in"][0])())
    kafka.on_call = lambda: None
    return world.run(plan, checkpoints[-1]), is_whole


@pytest.mark.parametrize("layout", ["sharded", "per_key"])
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_no_crash_freeze_or_restore_shows_in_the_output(layout, settings):
    for seed in range(6):
        world = World(seed, **settings)
        end, is_whole = run_with_faults(world, layout)
        assert world.faults() == {}, seed
        given = sorted((json.loads(value)["n"], output) for output, value in end.given)
        assert given == world.outputs() if is_whole else set(given) <= set(world.outputs()), seed
        assert len(given) == len(set(given)), seed


@pytest.mark.parametrize("settings", [{}, {"compare": "amount"}], ids=["plain", "compare"])
def test_by_time_the_writer_too_goes_by_key_and_time(settings):
    for seed in range(6):
        world = World(seed, **settings)
        world.criteria = dataclasses.replace(world.criteria, rules=world.criteria.rules.by_time(4 * SECOND))
        run_with_faults(world, "by_time")
        assert world.faults() == {}, seed
        judged = [
            (record["id"], record["t"], output)
            for record, output in zip(world.sent, world.verdicts(), strict=True)
        ]
        emitted = {(key, time) for key, time, output in judged if output == "unique"}
        assert len(emitted) > len({key for key, _ in emitted}), seed
        assert {(k, t) for k, t, output in judged if output in ("duplicates", "conflicts")} <= emitted, seed


def test_a_job_may_move_to_the_layout_by_time_and_back():
    world = World(lateness=10)
    by_key = world.criteria
    for world.criteria, layout, time in [(by_key, "sharded", 100), (by_key.by_time(), "by_time", 101)] * 2:
        world.send("k", time)
        world.send("k", 100)
        world.run(world.plan(layout))
    assert world.verdicts() == ["unique", "duplicates", "unique", *["duplicates"] * 5]


@pytest.mark.parametrize("broken", ["_emitted", "_renewed"])
def test_the_check_fails_without_the_read_back(monkeypatch, broken):
    renewed = Recovery._renewed
    monkeypatch.setattr(Recovery, broken, lambda self, _: renewed(self, []))
    faults = Counter()
    for seed in range(6):
        world = World(seed)
        run_with_faults(world, "sharded")
        faults += world.faults()
    assert faults["emitted twice"]


def send_in_order(world, start, end):
    for time in range(start, end):
        for partition in range(len(world.kafka.logs["in"])):
            world.send(f"{time}/{partition}", time, partition=partition)


@pytest.mark.parametrize("layout", ["sharded", "per_key"])
def test_a_rebuild_knows_the_times_of_duplicates(layout):
    world = World(lateness=10)
    world.send("k", 100)
    world.send("k", 105)
    send_in_order(world, 100, 124)
    world.run()
    world.send("k", 105)
    world.run(world.plan(layout))
    assert [world.verdicts()[n] for n in (0, 1, -1)] == ["unique", "duplicates", "duplicates"]


def test_a_rebuild_reads_no_more_of_a_longer_history():
    costs = []
    for length in (300, 3000):
        world = World()
        world.kafka.create("in", {})  # one partition, or a rebuild would also read as far as they drift apart
        send_in_order(world, 0, length)
        world.run()
        world.kafka.records_read = 0
        world.run()
        costs.append(world.kafka.records_read)
    assert costs[1] < 1.5 * costs[0] < 900


def test_a_takeover_takes_the_keys_of_a_job_that_left_no_positions():
    world = World()
    for key in "abc":
        world.send(key, 100)
    world.kafka.logs["unique"][1] += world.kafka.logs["in"][0][:2] * 2
    world.run()
    world.send("a", 100)
    world.run()
    assert world.verdicts() == ["duplicates", "duplicates", "unique", "duplicates"]


def test_an_unreadable_record_in_the_unique_topic_stops_a_takeover():
    world = World()
    world.kafka.logs["unique"][0].append(Stored(None, b"?", 50_000))
    with pytest.raises(JobError, match="timestamp 1970-01-01T00:00:50Z, can't be read now"):
        world.run()
    world.send("a", 100)
    world.run(world.plan(seen_since=60 * SECOND))
    assert world.verdicts() == ["unique"]


def cut(world, topic):
    for log in world.kafka.logs[topic]:
        log.start = len(log)


def cut_progress(world):
    """All but the last entry, which a second start has written."""
    log = world.kafka.logs[PROGRESS][0]
    start = len(log)
    world.run()
    log.start = start


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda world: cut(world, "unique"), "removed records of 'unique'"),
        (lambda world: world.kafka.create("unique", {}), "'unique' was made anew"),
        (cut_progress, "removed entries of"),
    ],
)
def test_a_rebuild_that_lacks_keys_stops_until_it_is_told_from_when(damage, cause):
    world = World(lateness=100)
    world.send("old", 100)
    world.run()
    damage(world)
    with pytest.raises(JobError, match=f"{cause}.*--seen-since"):
        world.run()
    world.send("old", 100)
    world.send("new", 101)
    world.run(world.plan(seen_since=101 * SECOND))
    assert world.verdicts() == ["unique", "late", "unique"]


def test_retention_may_take_what_is_forgotten():
    world = World()
    world.kafka.create("in", {})
    send_in_order(world, 0, 300)
    world.run()
    for log in [*world.kafka.logs["unique"], *world.kafka.logs[PROGRESS]]:
        log.start = len(log) // 2
    world.send("299/0", 299)
    world.run()
    assert world.verdicts()[-1] == "duplicates"


def test_an_old_seen_since_excuses_the_same_gap_but_not_a_new_one():
    world = World()
    world.kafka.create("in", {})
    log = world.kafka.logs["unique"][0]
    log += [Stored(None, b'{"id": %d, "t": %d}' % (time, time), 1) for time in (10, 20, 60)]
    for start in (1, 2):
        log.start = start
        world.run(world.plan(seen_since=50 * SECOND))
    send_in_order(world, 200, 300)
    world.run(world.plan(seen_since=50 * SECOND))
    cut(world, "unique")
    with pytest.raises(JobError, match="Give a new --seen-since"):
        world.run(world.plan(seen_since=50 * SECOND))


@pytest.mark.parametrize("start", [2, 3])
def test_an_old_seen_since_does_not_excuse_the_loss_of_what_it_relied_on(start):
    """The first loses a record that the job took over, and the second one of its own too."""
    world = World(lateness=100)
    world.kafka.create("unique", {})
    log = world.kafka.logs["unique"][0]
    log += [Stored(None, b'{"id": %d, "t": %d}' % (time, time), 1) for time in (10, 60)]
    world.send("a", 100)
    world.run(world.plan(seen_since=50 * SECOND))
    log.start = start
    with pytest.raises(JobError, match="Give a new --seen-since"):
        world.run(world.plan(seen_since=50 * SECOND))


def test_an_old_seen_since_does_not_excuse_the_loss_of_more_entries():
    world = World(lateness=100)
    world.send("old", 100)
    world.run()
    cut_progress(world)
    plan = world.plan(seen_since=50 * SECOND)
    world.run(plan)
    log = world.kafka.logs[PROGRESS][0]
    start = len(log)
    world.run(plan)
    log.start = start
    with pytest.raises(JobError, match=r"removed entries.*Give a new --seen-since"):
        world.run(plan)


def test_the_progress_topic_is_as_durable_as_the_unique_one():
    world = World()
    world.kafka.create("unique", {"min.insync.replicas": "2"}, replicas=3)
    world.run()
    assert (world.kafka.replicas[PROGRESS], world.kafka.configs[PROGRESS]["min.insync.replicas"]) == (3, "2")


def test_an_emptied_progress_topic_is_refused():
    world = World()
    world.run()
    cut(world, PROGRESS)
    with pytest.raises(JobError, match="place in the input is lost"):
        world.run(world.plan(seen_since=SECOND))


def test_bookmarks_of_an_earlier_unique_topic_are_not_used():
    world = World(lateness=100)
    send_in_order(world, 100, 110)
    world.send("ahead", 500)
    world.run()
    world.run()
    world.kafka.create("unique", {}, partitions=2)
    for _ in range(2):
        world.send("k", 200)
        world.run(world.plan(seen_since=150 * SECOND))
    assert world.verdicts()[-2:] == ["unique", "duplicates"]


def test_a_topic_that_is_left_out_for_one_run_keeps_its_place():
    world = World()
    world.kafka.create("other", {})
    world.send("a", 100)
    world.run()
    attempt = Attempt(world.kafka, dataclasses.replace(world.plan(), source=Source(("other",))), Checkpoint())
    while attempt.session.place.serial is None:
        attempt.step()
    assert attempt.session.place.position.offsets()["in", 0] == 1


def test_an_entry_in_many_pieces_is_read_whole(monkeypatch):
    monkeypatch.setattr(progress, "_PIECE", 40)
    world = World(lateness=10)
    world.send("k", 100)
    world.send("k", 105)
    send_in_order(world, 100, 124)
    world.run()
    world.send("k", 105)
    world.run()
    assert max(map(len, world.kafka.commits)) > 10
    assert (len(world.verdicts()), world.verdicts()[-1]) == (len(world.sent), "duplicates")


def test_other_settings_are_refused_by_name():
    world = World()
    world.run()
    world.criteria = Settings.of("n", "t", 5, parse=parse_json)
    with pytest.raises(JobError, match=r"key was \['id'\] and is now \['n'\]"):
        world.run()


@pytest.mark.parametrize("had_writer", [True, False])
def test_a_savepoint_of_other_outputs_is_refused(had_writer):
    world = World()
    world.send("a", 100)
    savepoint = world.run(world.plan() if had_writer else dataclasses.replace(world.plan(), target=None))
    world.kafka.create(PROGRESS, {})
    with pytest.raises(JobError, match="don't account for"):
        world.run(checkpoint=savepoint)


def test_a_checkpoint_with_records_in_flight_is_refused():
    with pytest.raises(JobError, match="in flight"):
        Desk.resume(None, DeskState(session="old", held=1), "new", World().plan(), lambda: None)


@pytest.mark.parametrize(
    ("topic", "config", "cause"),
    [
        ("late", {"cleanup.policy": "compact,delete"}, "'late' is compacted"),
        ("unique", {"message.timestamp.type": "LogAppendTime"}, "replaces timestamps"),
    ],
)
def test_outputs_that_could_not_stand_for_the_state_are_refused(topic, config, cause):
    world = World()
    world.criteria = Settings.of("id", allowed_lateness=5, parse=parse_json)
    world.kafka.create(topic, config)
    with pytest.raises(JobError, match=cause):
        world.run()


def test_version_1_opens_whole():
    """Never regenerate the sample: add one. It saw "k" at 100 and 105, and a watermark of 113."""
    sample = json.loads((Path(__file__).parents[1] / "samples" / "kafka-progress-v1.json").read_text())
    world = World(lateness=10)
    world.kafka.create(PROGRESS, {})
    for name, logs in sample["logs"].items():
        for log, values in zip(world.kafka.logs[name], logs, strict=True):
            log += [value and Stored(None, bytes.fromhex(value), 1) for value in values]
    place = msgspec.msgpack.decode(bytes.fromhex(sample["place"]), type=Place)
    desk = msgspec.msgpack.decode(bytes.fromhex(sample["desk"]), type=DeskState)
    assert (place.position.watermark, desk.held) == (113 * SECOND, 0)
    assert Recovery(world.kafka, world.plan().target, world.criteria, place.serial).position.watermark > NEVER
    for key, time in [("k", 105), ("never seen", 102), ("123/1", 123), ("new", 103)]:
        world.send(key, time)
    world.run()
    assert world.verdicts() == ["duplicates", "late", "duplicates", "unique"]

"""Lanes under seeded crashes, freezes, restores and changes of parallelism. A failure names its seed."""

import contextlib
import json
from dataclasses import replace

import pytest

from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol import generation
from dedup_transforms.kafka.protocol.entry import Entry
from dedup_transforms.kafka.protocol.generation import Opening
from dedup_transforms.kafka.protocol.lane import Lane
from dedup_transforms.kafka.protocol.position import advance
from dedup_transforms.kafka.protocol.writer import Fence, Writer
from dedup_transforms.kafka.runner.checkpoint import ReaderCheckpoint
from dedup_transforms.kafka.runner.committer import Committer
from tests.kafka.runner import Attempt, Checkpoint
from tests.kafka.simulator import Transactor
from tests.kafka.world import Chaos, World, surviving

SETTINGS = {
    "plain": {},
    "compare": {"compare": "amount"},
    "fixed": {"lifetime": 7},
    "sliding": {"lifetime": 7, "expiry": "sliding", "compare": "amount"},
}


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 250), marks=pytest.mark.long)], ids=len)
@pytest.mark.parametrize("layout", ["sharded", "per_key"])
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_no_crash_freeze_or_restore_shows_in_the_output(layout, settings, seeds):
    for seed in seeds:
        assert Chaos(World(seed, **settings), layout).faults() == {}, seed


@pytest.mark.parametrize("settings", [{}, {"compare": "amount"}], ids=["plain", "compare"])
def test_by_time_the_lanes_too_go_by_key_and_time(settings):
    for seed in range(4):
        world = World(seed, **settings)
        world.settings = replace(world.settings, rules=world.settings.rules.by_time(4 * SECOND))
        assert Chaos(world, "by_time").faults() == {}, seed
        judged = [(own["id"], own["t"], to) for own, to in zip(world.sent, world.verdicts(), strict=True)]
        emitted = {(key, time) for key, time, output in judged if output == "unique"}
        assert len(emitted) > len({key for key, _ in emitted}), seed
        assert {(k, t) for k, t, output in judged if output in ("duplicates", "conflicts")} <= emitted, seed


class MendedWorld(World):
    """Its `parse` refuses every seventh record, and is mended and broken again between starts."""

    def __init__(self, seed):
        self.is_mended = False
        super().__init__(seed, parse=lambda record: self._parse(json.loads(record.value)))

    def toggle(self):
        self.is_mended = not self.is_mended

    def may_be_invalid(self, record):
        return record["id"] is None or record["n"] % 7 == 0

    def _parse(self, record):
        if record["n"] % 7 == 0 and not self.is_mended:
            raise ValueError("not mended yet")
        return record


def test_a_record_that_a_mended_parse_sends_to_another_lane_still_leaves_once():
    for seed in range(5):
        world = MendedWorld(seed)
        assert Chaos(world, between_starts=world.toggle).faults() == {}, seed


@pytest.mark.parametrize("lanes", [1, 3])
def test_one_lane_keeps_each_partitions_order_and_several_each_keys(lanes):
    world = World(lateness=1000)
    for _ in range(60):
        world.send_some()
    world.run(world.job(shards=3, readers=2, lanes=lanes))
    first = [json.loads(stored.value)["n"] for stored in world.kafka.logs["in"][0]]
    repeats = [own for _, judged in world.history() for own, to in judged if to == "duplicates"]
    groups = {}
    for record in (record for record in repeats if record["n"] in first):
        groups.setdefault(record["id"] if lanes > 1 else None, []).append(record["n"])
    assert max(map(len, groups.values())) > 2
    assert all(numbers == sorted(numbers) for numbers in groups.values())


def test_the_watermark_is_the_slowest_partitions_with_more_readers_than_partitions():
    world = World(lateness=0)
    job = world.job(shards=4, readers=4, lanes=2)
    for time in range(30):
        world.send(f"slow {time}", 100, partition=0)
        world.send(f"fast {time}", 200, partition=1)
    attempt = Attempt(world.kafka, job, Checkpoint())
    seen = set()
    for _ in range(300):
        world.kafka.now += SECOND // 4
        attempt.step()
        seen.add(attempt.coordinator.checkpoint.watermark // SECOND)
    assert sorted(seen)[1:] == [100, 200]  # the fast one's only once both are idle
    assert world.verdicts() == ["unique"] * 60


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("readers", [0, 2])
def test_a_burst_on_idle_partitions_is_not_late_though_one_is_read_later(readers, is_restarted):
    world = World(lateness=0)
    world.send_in_order(0, 20)
    job = world.job(readers=readers)
    attempt = Attempt(world.kafka, job, Checkpoint())
    for step in range(200):
        if step == 150:
            attempt = Attempt(world.kafka, job, attempt.checkpoint()) if is_restarted else attempt
            world.send_in_order(100, 200)
        world.kafka.down = {("in", 1)} if 150 <= step < 165 else set()
        world.kafka.now += SECOND // 4
        attempt.step()
    attempt.checkpoint()
    world.run()
    assert set(world.verdicts()) == {"unique"}


def faults_of_a_lane_that_starts_late():
    """The old job's lane 1 starts to write just after the new job has fenced it."""
    world = World()
    old = Attempt(world.kafka, world.job(readers=2, lanes=2), Checkpoint())
    while not (prepare := old.coordinator.step().sent):
        pass
    world.send_in_order(100, 120)
    plan = replace(old.topology.plan, job="new")
    opening = Opening(world.kafka, plan, None, lambda: world.kafka.now)
    commit = opening._commit

    def write_and_then_open(fence, entries):
        with surviving():
            old.run_lane_alone(prepare[1])
        commit(fence, entries)

    opening._commit = write_and_then_open
    list(opening.steps())
    world.run(replace(old.topology, plan=plan, wanted=frozenset()))
    return world.faults()


def skip_closing(fence, entry, commit=Fence.commit):
    if not entry.is_closed:
        commit(fence, entry)


def start_after_any_entry(writer, broker, plan, lane, opening, clock, start=Writer.__init__):
    start(writer, broker, plan, lane, Fence(broker, plan, lane).last, clock)


@pytest.mark.parametrize(
    "broken", [(Fence, "commit", skip_closing), (Writer, "__init__", start_after_any_entry)]
)
def test_a_lane_that_is_about_to_start_writes_nothing_once_it_is_closed(monkeypatch, broken):
    assert faults_of_a_lane_that_starts_late() == {}
    monkeypatch.setattr(*broken)
    assert "not once" in faults_of_a_lane_that_starts_late()


def highest(positions):
    return advance({}, (place for position in positions for place in position.values()))


def commit_in_any_order(committer, commit=Committer.commit):
    if len(committer._whole) < 2 or not committer._writer:
        return commit(committer)
    whole, committer._whole = committer._whole, []
    for judged in reversed(whole):
        committer._writer.write([judged])
    return whole


def forget_verdicts(lane, spans, admit=Lane.admit):
    verdicts = admit(lane, spans)
    verdicts[verdicts == Verdict.DUPLICATES] = Verdict.UNIQUE
    return verdicts


WITHOUT = {
    "the fencing": (Transactor, "flush", lambda own: own.kafka.on_call(), "not once"),
    "the lanes' own positions": (generation, "lowest", highest, "not once"),
    "the settled offsets": (
        Entry,
        "highest",
        lambda e: {p.partition: p.offset for p in e.places},
        "not once",
    ),
    "the restore": (Lane, "restore", lambda *_: iter(()), "emitted twice"),
    "the sharing out of keys": (Opening, "_marks_of", lambda *_: iter(()), "emitted twice"),
    "the order of commits": (Committer, "commit", commit_in_any_order, "repeat of nothing"),
    "the stored verdicts": (Lane, "admit", forget_verdicts, "further steps"),
    "the ticks": (ReaderCheckpoint, "given", lambda own, *_: advance({}, own.places), "further steps"),
}


@pytest.mark.parametrize(("owner", "name", "broken", "fault"), WITHOUT.values(), ids=WITHOUT)
def test_the_check_fails_without(monkeypatch, owner, name, broken, fault):
    monkeypatch.setattr(owner, name, broken)
    for seed in range(40):
        with contextlib.suppress(JobError, Interrupted):  # another safeguard has stopped the job
            if fault in Chaos(World(seed)).faults():
                return
    pytest.fail("no history showed it")

"""`recover` and the audit among a simulated job's crashes, lanes and changes of parallelism."""

import contextlib
import json
from collections import Counter
from dataclasses import replace

import pytest

from dedup_transforms.core.micros import LATEST, NEVER, SECOND
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.prove import recover
from dedup_transforms.kafka.prove.audit.audit import audit
from dedup_transforms.kafka.prove.audit.topics import Topics
from dedup_transforms.kafka.prove.scanner import Scanner
from tests.kafka.world import Chaos, World, surviving

SETTINGS = {
    "plain": {},
    "compare": {"compare": "amount"},
    "fixed": {"lifetime": 45},
    "sliding": {"lifetime": 7, "expiry": "sliding", "compare": "amount"},
    "latest": {"keeps_latest": True, "compare": "amount"},
}


class ExactRetries(World):
    """With no lifetime, a retry with a new time may rightly come out again, and an audit says that it did."""

    def send(self, key, time, amount=0, partition=0):
        if self.settings.rules.lifetime is None and not self.settings.keeps_latest:
            time = next((sent["t"] for sent in self.sent if sent["id"] == key), time)
        super().send(key, time, amount, partition)

    def scanner(self, *dropped):
        plan = self.job().plan
        topics = {output: topic for output, topic in plan.outputs.topics.items() if output not in dropped}
        return Scanner(self.kafka, replace(plan, target=replace(plan.target, topics=topics)), lambda *_: None)

    def audit(self, *dropped):
        return audit(Topics(self.scanner(*dropped), self.kafka.now), NEVER, LATEST)

    def recover(self):
        recover.Recovery(self.scanner(), lambda: self.kafka.now).run(writes=True)

    def records(self, topic):
        rows = (row for commit in self.kafka.commits for name, row in commit if name == topic)
        return [(json.loads(row.value), dict(row.headers or ())) for row in rows]

    def history(self):
        """None for `Chaos` to check: it knows only of the job's own commits."""
        return ()


def with_chaos(world, step):
    """The job goes on, and crashes strike, during each step too."""

    def between_starts():
        with contextlib.suppress(JobError), surviving():  # it may have no progress yet
            step()

    Chaos(world, between_starts=between_starts).faults()


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_an_audit_at_any_moment_finds_nothing_in_a_right_history(settings):
    for seed in range(2):
        world, reports = ExactRetries(seed, **settings), []
        with_chaos(world, lambda: reports.append(world.audit(*world.rng.choice([[], ["duplicates"]]))))  # noqa: B023
        reports += [world.audit("duplicates", "superseded"), world.audit()]
        assert [report.findings for report in reports if report.status] == [], seed
        counts = {topic: len(world.records(topic)) for topic in world.job().plan.outputs.topics}
        assert {topic: reports[-1].counts[topic] for topic in counts} == counts, seed


def faults_of_recovering(seed, **settings):
    world = ExactRetries(seed, **settings)
    with_chaos(world, world.recover)
    late = len(world.records("late"))
    world.send_in_order(world.time + 60, world.time + 120)  # so that the floor passes them all
    world.run(world.job(lanes=2), seconds=30)
    world.recover()
    done = Counter(
        headers["dedup-recovered"]
        for topic in ("unique", "duplicates", "conflicts")
        for _, headers in world.records(topic)
        if "dedup-recovered" in headers
    )
    emitted, span = [record for record, _ in world.records("unique")], world.settings.rules.span / SECOND

    def copies(record):
        return sum(own["id"] == record["id"] and abs(own["t"] - record["t"]) < span for own in emitted)

    found = {
        "not done once": list(done.values()) != [1] * len(world.records("late")) or not late,
        "emitted twice": any(copies(record) > 1 for record in emitted),
        "never emitted": not all(copies(record) for record in world.sent if record["id"] is not None),
        "audit": world.audit().status,
    }
    return {kind for kind, holds in found.items() if holds}


@pytest.mark.parametrize("name", ["plain", "compare", "fixed"])
def test_every_key_comes_out_once_whenever_recover_runs_and_crashes(name):
    for seed in range(3):
        assert faults_of_recovering(seed, **SETTINGS[name]) == set(), seed


def test_that_fails_if_recover_does_not_wait_for_the_floor(monkeypatch):
    run = recover.Recovery.run

    def at_once(self, writes):
        self.floor = LATEST
        run(self, writes)

    monkeypatch.setattr(recover.Recovery, "run", at_once)
    assert any(
        {"emitted twice", "audit"} <= faults_of_recovering(seed, **SETTINGS["fixed"]) for seed in range(8)
    )

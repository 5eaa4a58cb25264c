"""Keeping the latest version exactly once: in the simulator under faults, and on a real broker."""

import contextlib
import dataclasses
import json
import sqlite3
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from dedup_transforms.kafka.progress import Entry
from dedup_transforms.kafka.recovery import Recovery

from cluster.traffic import Message, now_ms
from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.inline import InlineJob
from tests.kafka.inline import Inline
from tests.kafka.simulator import Stored
from tests.kafka.test_protocol import PROGRESS, Crash, World, run_with_faults, send_in_order


class LatestWorld(World):
    """A record's version is its member `v`, which is in no step with its time."""

    def __init__(self, seed=0, lateness=5, order_by="v", **settings):
        super().__init__(seed, lateness, keeps_latest=True, order_by=order_by, **settings)
        self.kafka.create("superseded", {})

    def plan(self, layout="sharded", *others, **settings):
        plan = super().plan("sharded", *others, **settings)
        target = dataclasses.replace(plan.target, topics={**plan.target.topics, "superseded": "superseded"})
        return dataclasses.replace(plan, target=target, wanted=plan.wanted | {"superseded"})

    def send(self, key, time, amount=0, partition=0, version=None):
        version = self.rng.randrange(6) if version is None else version
        self.sent.append({"n": len(self.sent), "id": key, "t": time, "amount": amount, "v": version})
        stored = Stored(b"%d" % len(self.sent), json.dumps(self.sent[-1]).encode(), 1)
        self.kafka.logs["in"][partition].append(stored)

    def faults(self):
        """A commit lists its records by output, so each is checked against the states around the commit."""
        found, emitted, times = Counter(), {}, {}
        found["not once"] = [n for n, _ in self.outputs()] != list(range(len(self.sent)))
        field = "v" if self.criteria.order_by else "t"
        for *rows, (_, entry) in self.kafka.commits:
            floor = msgspec.msgpack.decode(entry.value, type=Entry).floor
            judged = [(json.loads(stored.value), output) for output, stored in rows]
            judged = [(record, output) for record, output in judged if output not in ("late", "invalid")]
            tops = {record["id"]: emitted.get(record["id"], [])[-1:] for record, _ in judged}
            held = {key for key in tops if times.get(key, NEVER) >= max(floor, NEVER + 1)}
            for record, output in judged:
                key, version = record["id"], record[field]
                if output == "unique":
                    found["did not rise"] += key in held and version <= tops[key][-1][field]
                    tops[key].append(record)
                    emitted[key] = tops[key]
                    held.add(key)
                elif output == "superseded":
                    found["superseded by nothing"] += all(version >= top[field] for top in tops[key])
                else:
                    same = [top["amount"] == record["amount"] for top in tops[key] if top[field] == version]
                    wanted = output == "duplicates" if self.criteria.rules.compares else None
                    found["wrong repeat"] += not same if wanted is None else wanted not in same
                times[key] = max(times.get(key, NEVER), record["t"] * SECOND)
        return dict(+found)


SETTINGS = {"a field": {}, "compare": {"compare": "amount"}, "by time": {"order_by": None}}
SEEDS = range(12)  # one in three shows a lost renewal


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_versions_only_rise_through_crashes_freezes_and_rebuilds(settings):
    for seed in SEEDS:
        world = LatestWorld(seed, **settings)
        end, is_whole = run_with_faults(world, "sharded")
        assert world.faults() == {}, seed
        assert "superseded" in world.verdicts()
        given = sorted((json.loads(value)["n"], output) for output, value in end.given)
        assert given == world.outputs() if is_whole else set(given) <= set(world.outputs()), seed


def run_inline(world, should_stop):
    plan = world.plan()
    job = InlineJob(world.kafka, plan.source, plan.target, plan.criteria, lambda: world.kafka.now)
    with contextlib.suppress(Crash, Interrupted):
        job.run(should_stop)


@pytest.mark.parametrize("seed", range(3))
def test_versions_only_rise_through_crashes_of_the_inline_job(seed):
    world = LatestWorld(seed, compare="amount")

    def send_or_crash():
        world.send_some()
        world.kafka.now += SECOND // 2
        if world.rng.random() < 0.1:
            raise Crash

    while len(world.sent) < 1000:
        run_inline(world, send_or_crash)
    world.run()
    assert world.faults() == {}


@pytest.mark.parametrize("broken", ["_emitted", "_renewed_versions"])
def test_the_check_fails_without_the_read_back(monkeypatch, broken):
    monkeypatch.setattr(Recovery, broken, lambda self, _: self._renewed([]))
    faults = Counter()
    for seed in SEEDS:
        world = LatestWorld(seed)
        run_with_faults(world, "sharded")
        faults += world.faults()
    assert faults["did not rise"]


def test_version_1_opens_whole():
    """Never regenerate the sample: add one.

    It saw "k" with version 9 at 100 and version 2 at 105, and a watermark of 113. So only a renewal holds 9.
    """
    sample = json.loads((Path(__file__).parents[1] / "samples" / "kafka-latest-v1.json").read_text())
    world = LatestWorld(lateness=10)
    world.kafka.create(PROGRESS, {})
    for name, logs in sample.items():
        for log, values in zip(world.kafka.logs[name], logs, strict=True):
            log += [value and Stored(None, bytes.fromhex(value), 1) for value in values]
    for version in (5, 9, 10):
        world.send("k", 104, version=version)
    world.run()
    assert world.verdicts() == ["superseded", "duplicates", "unique"]


def test_topics_that_kept_the_first_record_are_refused():
    world = World()
    send_in_order(world, 100, 101)
    world.run()
    world.criteria = LatestWorld().criteria
    with pytest.raises(JobError, match="keep was None and is now latest"):
        world.run()


@pytest.mark.parametrize("order_by", [["--order-by=at", "--order-by=source.lsn"], []], ids=["fields", "time"])
def test_the_command_mirrors_a_table_across_a_rebuild(tmp_path, traffic, order_by):
    start = now_ms()

    def change(key, lsn, op="u"):
        value = {"id": key, "at": start + lsn, "source": {"lsn": str(lsn)}, "op": op}
        return [Message(b"%d" % key, json.dumps(value).encode(), start)]

    rules = ["--key=id", "--time=at", "--allowed-lateness=1h", "--keep=latest", *order_by]
    flags = [f"--superseded-topic={traffic.topic_of('superseded')}", "--delete-when=op == 'd'"]
    flags += [f"--output-db=sqlite:///{tmp_path}/m.db", "--output-table=m", "--key-column=id"]
    flags += ["--column=id:int", "--column=lsn:int=source.lsn"]
    with Inline(tmp_path, traffic, *flags, rules=rules) as job:
        assert job.outputs(change(1, 9) + change(1, 10) + change(2, 1) + change(2, 5, "d")) == {"unique"}
    with Inline(tmp_path, traffic, *flags, rules=rules) as job:
        assert job.outputs(change(1, 9) + change(2, 3)) == {"superseded"}
        assert job.outputs(change(1, 10)) == {"duplicates"}
        assert job.outputs(change(1, 11)) == {"unique"}
    with contextlib.closing(sqlite3.connect(tmp_path / "m.db")) as database:
        assert database.execute("SELECT * FROM m").fetchall() == [(1, 11)]

"""Keeping the latest version exactly once: in the simulator under faults, and on a real broker."""

import contextlib
import json
import sqlite3
from collections import Counter

import pytest

from cluster.traffic import Message, now_ms
from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol.lane import Lane
from tests.kafka.inline import Inline
from tests.kafka.test_starts import load_sample
from tests.kafka.world import Chaos, World


class LatestWorld(World):
    """A record's version is its member `v`, which is in no step with its time."""

    def __init__(self, seed=0, lateness=5, order_by="v", **settings):
        super().__init__(
            seed, lateness, keeps_latest=True, order_by=order_by, **{"ignore": ["n", "t"]} | settings
        )

    def send(self, key, time, amount=0, partition=0, version=None):
        super().send(key, time, amount, partition, v=self.rng.randrange(6) if version is None else version)

    def faults(self):
        """A commit lists its records by output, so each is checked against the states around the commit."""
        found, emitted, times = Counter(), {}, {}
        found["not once"] = [n for n, _ in self.outputs()] != list(range(len(self.sent)))
        field, floor = "v" if self.settings.order_by else "t", NEVER
        for own_floor, judged in self.history():
            floor = max(floor, own_floor)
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
                    found["wrong repeat"] += (output == "duplicates") not in same
                times[key] = max(times.get(key, NEVER), record["t"] * SECOND)
        return dict(+found)


SETTINGS = {
    "a field": {},
    "compare": {"compare": "amount", "ignore": ()},
    "by time": {"order_by": None, "ignore": ["n", "v"]},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_versions_only_rise_through_crashes_freezes_and_restores(settings):
    for seed in range(6):
        world = LatestWorld(seed, **settings)
        assert Chaos(world).faults() == {}, seed
        assert "superseded" in world.verdicts()


def test_the_check_fails_without_the_restore(monkeypatch):
    monkeypatch.setattr(Lane, "restore", lambda *_: iter(()))
    assert any("did not rise" in Chaos(LatestWorld(seed)).faults() for seed in range(6))


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_opens_whole(version):
    """It saw "k" with version 9 at 100 and version 2 at 105, and a watermark of 113."""
    world = LatestWorld(lateness=10, ignore=["n", "t"] if version > 1 else ())
    load_sample(world, f"kafka-latest-v{version}")
    for own in (5, 9, 10):
        world.send("k", 104, version=own)
    world.run()
    assert world.verdicts() == ["superseded", "duplicates", "unique"]


def test_topics_that_kept_the_first_record_are_refused():
    world = World()
    world.send_in_order(100, 101)
    world.run()
    world.settings = LatestWorld().settings
    with pytest.raises(JobError, match="keep was None and is now latest"):
        world.run()


@pytest.mark.parametrize("order_by", [["--order-by=at", "--order-by=source.lsn"], []], ids=["fields", "time"])
def test_the_command_mirrors_a_table_across_a_restart(tmp_path, traffic, order_by):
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

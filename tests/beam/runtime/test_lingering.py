"""The end of time that `flink stop` can send ahead of its savepoint, on shards that linger."""

import dataclasses
import math
import random
from types import SimpleNamespace

import pytest

from dedup_transforms.beam.runtime import shard_fn
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.shard.ladder import Ladder
from tests.beam.simulator import Job
from tests.model import check_safety

LATENESS, LINGER = 20 * SECOND, 10 * SECOND
layouts = pytest.mark.parametrize("layout", ["sharded", "per_key", "by_time"])


class InOrderOfTime:
    def shuffle(self, timers):
        timers.sort(key=lambda timer: timer[2])


class OnFlink(Job):
    def __init__(self, layout):
        rules = Rules(LATENESS).by_time(bucket=5 * SECOND) if layout == "by_time" else Rules(LATENESS)
        super().__init__(layout, rules, Ladder(SECOND, 3600 * SECOND), 2, InOrderOfTime())

    def restore(self, *arguments):
        super().restore(*arguments)
        self.shard_fn.machine = dataclasses.replace(self.shard_fn.machine, linger=LINGER)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=shard_fn.wall_clock())
    monkeypatch.setattr(shard_fn, "wall_clock", lambda: clock.now)
    return clock


@layouts
def test_a_stop_closes_no_window_and_opens_none_again(layout, clock):
    for seed in range(20):
        rng, job = random.Random(seed), OnFlink(layout)
        now, closed, sent = 100 * SECOND, -math.inf, []
        for _ in range(30):
            time = now - rng.choice([0, 10, 19, 30, 90]) * SECOND
            retries = [old[1:3] for old in rng.choices(sent, k=bool(sent))]
            for key, at in rng.choice([[], [(len(sent), time), *retries]]):
                sent.append((len(sent), key, at, 0))
                job.send(sent[-1:])
                verdict = job.verdicts()[-1]
                assert verdict != "unique" or at >= closed, seed
                assert verdict != "late" or at < now - LATENESS or layout == "per_key", seed
            now += rng.choice([0, 1, 15]) * SECOND
            job.advance(now, rounds=rng.choice([0, 1, 100]))
            stops = rng.random() < 0.3
            if stops:
                job.advance(math.inf, rounds=rng.choice([1, 2, 5]))
            assert job.downstream <= now + SECOND, seed
            closed = max(closed, job.downstream - SECOND - LATENESS)
            if stops:
                job.restore(job.rules)
                clock.now += rng.choice([0, 3 * LINGER])
        check_safety(sent, job.verdicts(), job.rules.lifetime, seed)


@layouts
def test_a_restored_shard_lets_the_watermark_go_on_with_no_record(layout):
    job = OnFlink(layout)
    job.advance(100 * SECOND)
    job.advance(math.inf, rounds=3)
    job.restore(job.rules)
    job.advance(500 * SECOND)
    assert job.downstream == 500 * SECOND


@layouts
def test_a_true_end_passes_when_the_shard_has_lingered(layout, clock):
    job = OnFlink(layout)
    job.advance(100 * SECOND)
    job.advance(math.inf, rounds=10)
    assert job.downstream == 100 * SECOND
    clock.now += LINGER + SECOND
    job.advance(math.inf)
    assert job.downstream == math.inf

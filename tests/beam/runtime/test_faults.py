"""Seeded histories of faults, checked against the model. A failure names the seed that replays it."""

import dataclasses
import json
import math
import random

import pytest

from dedup_transforms.beam.runtime import shard_fn
from dedup_transforms.beam.runtime.cache import SIZE_VARIABLE
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.shard.ladder import Ladder
from tests.beam.simulator import FAR, Job
from tests.model import Model, check_safety, disordered_records

LADDER = Ladder(SECOND, 3600 * SECOND)
SETTINGS = {
    "plain": {},
    "compare": {"compares": True},
    "fixed": {"lifetime": 7 * SECOND, "compares": True},
    "sliding": {"lifetime": 7 * SECOND, "sliding": True},
}
layouts = pytest.mark.parametrize("layout", ["sharded", "per_key"])
all_settings = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def bundles(rng, compares):
    drawn = enumerate(disordered_records(rng, 80))
    records = [(serial, key, time * SECOND, payload * compares) for serial, (key, time, payload) in drawn]
    while records:
        size = rng.choice([1, 3, 10])
        yield records[:size]
        records = records[size:]


@layouts
@all_settings
def test_retried_bundles_and_a_cold_cache_change_nothing(layout, settings):
    for seed in range(12):
        rng = random.Random(seed)
        rules = Rules(rng.choice([0, 5, 20]) * SECOND, **settings)
        job, model = Job(layout, rules, LADDER, 2, rng), Model(rules.lifetime, rules.sliding)
        expected, watermark = [], -math.inf
        for bundle in bundles(rng, rules.compares):
            horizon = (watermark if watermark >= 0 else -math.inf) - rules.lateness
            expected += [model.judge(key, time, horizon, payload) for _, key, time, payload in bundle]
            watermark = max(watermark, bundle[-1][2])
            if rng.random() < 0.3:
                checkpoint, before = job.checkpoint(), job.watermark
                job.send(bundle)
                job.advance(watermark, rounds=rng.randrange(6))
                job.roll_back(checkpoint)
                job.watermark = before
            if rng.random() < 0.2:
                job.lose_cache()
            job.send(bundle)
            job.advance(watermark)
        assert job.verdicts() == expected, seed


def run_with_faults(rng, job, faults):
    """Returns each record, with whether it was on time by the true watermark, before any excuse."""
    history, watermark, highest_horizon = [], -math.inf, -math.inf
    newest_by_lateness = {}
    for bundle in bundles(rng, job.rules.compares):
        job.send(bundle)
        history += [(record, record[2] >= highest_horizon) for record in bundle]
        newest_by_lateness[job.rules.lateness] = max(record[2] for record, _ in history)
        watermark = max(watermark, bundle[-1][2])
        job.advance(watermark, rounds=rng.choice([0, 1, 2, 20]))
        highest_horizon = max(highest_horizon, watermark - job.rules.lateness)
        fault = rng.choice(faults) if rng.random() < 0.2 else None
        if fault == "false end":
            job.advance(math.inf, rounds=rng.choice([1, 2, 5]))
            job.restore(job.rules)
        elif fault == "far watermark":
            job.advance(FAR, rounds=rng.choice([1, 20]))
        elif fault == "lateness":
            if job.layout == "per_key":  # a run in between may have fired the timers of a lower lateness
                for lateness, newest in newest_by_lateness.items():
                    highest_horizon = max(highest_horizon, min(watermark - lateness, newest + 1))
            job.restore(dataclasses.replace(job.rules, lateness=rng.choice([0, 5, 60]) * SECOND))
            highest_horizon = max(highest_horizon, watermark - job.rules.lateness)
        elif fault == "cache":
            job.lose_cache()
    return history


@layouts
@all_settings
def test_no_fault_lets_a_redelivery_through(layout, settings):
    for seed in range(25):
        rng = random.Random(seed)
        job = Job(layout, Rules(5 * SECOND, **settings), LADDER, 2, rng)
        history = run_with_faults(rng, job, ["false end", "far watermark", "lateness", "cache"])
        check_safety([record for record, _ in history], job.verdicts(), job.rules.lifetime, seed)


def test_no_fault_lets_a_redelivery_past_a_cap():
    for seed in range(25):
        rng = random.Random(seed)
        job = Job("sharded", Rules(20 * SECOND, max_keys=3), LADDER, 2, rng)
        history = run_with_faults(rng, job, ["false end", "lateness", "cache"])
        check_safety([record for record, _ in history], job.verdicts(), None, seed)


@pytest.mark.parametrize(
    ("layout", "faults"), [("sharded", ["false end", "lateness"]), ("per_key", ["lateness"])]
)
def test_a_record_on_time_is_not_called_late(layout, faults):
    for seed in range(25):
        rng = random.Random(seed)
        job = Job(layout, Rules(20 * SECOND), LADDER, 2, rng)
        history = run_with_faults(rng, job, faults)
        wrongly_late = [
            r for (r, on_time), v in zip(history, job.verdicts(), strict=True) if on_time and v == "late"
        ]
        assert wrongly_late == [], seed


def job_holding(layout, keys, lateness=10, shards=2):
    job = Job(layout, Rules(lateness * SECOND), LADDER, shards, random.Random(0))
    job.send([(key, key, 100 * SECOND, 0) for key in range(keys)])
    job.advance(100 * SECOND)
    return job


@pytest.mark.parametrize(
    ("layout", "old_retry", "new_at_same_time"),
    [("sharded", "duplicates", "unique"), ("per_key", "late", "late")],
)
def test_a_job_carries_on_after_a_false_end(layout, old_retry, new_at_same_time):
    job = job_holding(layout, 1, shards=1)
    job.advance(math.inf)
    job.restore(job.rules)
    job.send([(1, 0, 100 * SECOND, 0), (2, "new", 100 * SECOND, 0), (3, "newer", 105 * SECOND, 0)])
    job.advance(104 * SECOND)
    job.send([(4, "out of order", 102 * SECOND, 0)])
    job.advance(200 * SECOND)
    job.send([(5, "never seen", 189 * SECOND, 0)])
    assert job.verdicts() == ["unique", old_retry, new_at_same_time, "unique", "unique", "late"]


@pytest.mark.parametrize("layout", ["sharded", "by_time"])
def test_a_sweep_that_fires_amid_a_false_end_forgets_only_what_its_own_tick_passed(layout):
    rules = Rules(10 * SECOND).by_time(SECOND) if layout == "by_time" else Rules(10 * SECOND)
    job = Job(layout, rules, Ladder(SECOND, None), 1, random.Random(0))
    job.send([(0, "old", 90 * SECOND, 0), (1, "held", 100 * SECOND, 0)])
    job.advance(100 * SECOND)
    job.advance(101 * SECOND, rounds=1)
    assert job.shards[0].timers["sweep"] == 101 * SECOND
    job.rng.shuffle = lambda due: due.sort(key=lambda timer: (timer[1] == "end", timer[1] == "sweep"))
    job.advance(math.inf, rounds=3)
    job.restore(rules)
    job.send([(2, "old", 90 * SECOND, 0), (3, "held", 100 * SECOND, 0), (4, "new", 99 * SECOND, 0)])
    assert job.verdicts()[2:] == ["late", "duplicates", "unique"]


def after_an_end(job):
    job.advance(math.inf)
    job.restore(job.rules)
    job.advance(500 * SECOND)
    return 200 * SECOND


def after_a_lowered_resolution(job):
    job.ladder = Ladder(60 * SECOND, None)
    job.restore(job.rules)
    job.send([(1, 0, 100 * SECOND, 0)])
    job.advance(179 * SECOND)
    job.ladder = LADDER
    job.restore(job.rules)
    job.advance(179 * SECOND)
    return 150 * SECOND


@pytest.mark.parametrize("get_ahead", [after_an_end, after_a_lowered_resolution])
def test_a_key_outlasts_a_watermark_that_is_ahead_of_its_gate_and_is_then_released(get_ahead):
    job = job_holding("per_key", 1, shards=1)
    time = get_ahead(job)
    for serial in (2, 3):
        job.send([(serial, "b", time, 0)])
    job.lose_cache()
    job.advance(job.watermark)
    assert not job.keys
    assert not job.shards[0].bag
    job.send([(4, "b", time, 0), (5, "c", 600 * SECOND, 0)])
    assert job.verdicts()[-4:] == ["unique", "duplicates", "late", "unique"]
    assert not job.shards[0].bag, "the gate has caught up, so it pins no more"


@layouts
def test_a_quiet_stream_releases_all_its_keys(layout):
    job = job_holding(layout, 50)
    assert job.keys or all(slot.bag for slot in job.shards.values())
    job.advance(112 * SECOND)
    assert not job.keys
    assert not any(slot.bag or slot.waiting for slot in job.shards.values())


@layouts
def test_raising_the_lateness_keeps_keys_for_longer(layout):
    job = job_holding(layout, 1)
    job.restore(Rules(1000 * SECOND))
    job.advance(500 * SECOND)
    job.send([(1, 0, 100 * SECOND, 0)])
    assert job.verdicts() == ["unique", "duplicates"]


def raise_the_lateness_while_key_timers_lag(job):
    job.restore(Rules(1000 * SECOND))
    job.keys_lag = True
    job.advance(500 * SECOND)
    return 500 * SECOND


def raise_the_resolution(job):
    job.ladder = Ladder(60 * SECOND, None)
    job.restore(job.rules)
    job.send([(1, 0, 100 * SECOND, 0)])
    return 119 * SECOND


@pytest.mark.parametrize("change", [raise_the_lateness_while_key_timers_lag, raise_the_resolution])
@pytest.mark.parametrize("released", [False, True], ids=["today's state", "the release's state"])
def test_a_key_that_goes_in_a_run_that_its_gate_sleeps_through_is_not_new_again(change, released):
    job = job_holding("per_key", 1, shards=1)
    if released:
        header = json.loads(job.shards[0].header.read())
        header = {name: value for name, value in header.items() if name not in ("run", "newest_by_margin")}
        job.shards[0].header.write(json.dumps(header).encode())
    first = job.ladder, job.rules
    watermark = change(job)
    changed, header = (job.ladder, job.rules), job.shards[0].header.read()

    job.ladder, rules = first
    job.restore(rules)
    job.advance(watermark)
    assert not job.keys
    assert job.shards[0].header.read() == header

    job.ladder, rules = changed
    job.restore(rules)
    job.send([(2, 0, 100 * SECOND, 0), (3, "newer", 101 * SECOND, 0)])
    assert job.verdicts()[-2:] == ["late", "unique"]


def test_a_jump_of_a_year_takes_few_rounds():
    assert job_holding("sharded", 1).advance(365 * 86_400 * SECOND) <= 26


def test_the_bag_stays_under_64_bytes_a_key():
    job = Job("sharded", Rules(50 * SECOND), LADDER, 1, random.Random(0))
    sizes = []
    for second in range(300):
        job.send([(second * 9 + i, second * 5 + i, second * SECOND, 0) for i in range(9)])
        job.advance(second * SECOND)
        sizes.append(sum(map(len, job.shards[0].bag)) / (5 * min(second + 1, 51) + 4))
    assert 55 < max(sizes) <= 64
    assert min(sizes[100:]) == 24


def test_a_cache_that_is_too_small_says_so_and_stays_right(monkeypatch, caplog):
    monkeypatch.setenv(SIZE_VARIABLE, "0")
    job = job_holding("sharded", 20)
    job.send([(20 + key, key, 100 * SECOND, 0) for key in range(21)])
    assert job.verdicts() == ["unique"] * 20 + ["duplicates"] * 20 + ["unique"]
    assert caplog.text.count(SIZE_VARIABLE) == 1


@layouts
def test_records_that_come_before_the_greeting_wait_for_it(layout):
    job = Job(layout, Rules(), LADDER, 2, random.Random(0), greet=False)
    job.send([(0, "a", 0, 0), (1, "b", 0, 0)])
    job.send([(2, "a", 0, 0)])
    assert job.verdicts() == []
    job.greet()
    assert job.verdicts() == ["unique", "unique", "duplicates"]


@layouts
def test_added_shards_emit_nothing_and_refuse_the_restore(layout):
    job = job_holding(layout, 20, shards=1)
    job.restore(job.rules, shards=4)
    refused = 0
    for key in range(20):
        try:
            job.send([(20 + key, key, 100 * SECOND, 0)])
        except ValueError as error:
            refused += "shards was 1 and is now 4" in str(error)
    assert refused
    assert len(job.verdicts()) == 20
    with pytest.raises(ValueError, match="shards was lower than 4"):
        job.advance(100 * SECOND)


def test_a_later_state_format_is_refused():
    job = job_holding("sharded", 1, shards=1)
    job.shards[0].header.write(json.dumps({"format": 4, "settings": "unknown"}).encode())
    with pytest.raises(ValueError, match="state format was 4 and is now 3"):
        job.advance(200 * SECOND)


def test_a_stalled_watermark_is_warned_of(monkeypatch, caplog):
    job = job_holding("sharded", 1, shards=1)
    start = shard_fn.wall_clock()
    for serial, seconds in enumerate([0, 20, 40], start=1):
        assert "Kafka partition" not in caplog.text
        monkeypatch.setattr(shard_fn, "wall_clock", lambda seconds=seconds: start + seconds * SECOND)
        job.send([(serial, serial, 100 * SECOND, 0)])
    assert "Kafka partition" in caplog.text

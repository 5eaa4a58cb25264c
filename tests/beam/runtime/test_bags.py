"""No bag outgrows its limit, which these tests scale down from 16 MB."""

import json
import random
from functools import partial

import apache_beam as beam
import pytest

from dedup_transforms import DeduplicateEvents
from dedup_transforms.beam.transforms import batches
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules import table
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.shard import bags, stores
from dedup_transforms.core.shard.ladder import Ladder
from tests.beam.simulator import Job
from tests.beam.transforms.test_similar import TextJob

LIMIT = 1600
SCALE = bags.MOST_BYTES // LIMIT
LARGEST_PACK = batches._MOST_ROWS // SCALE


@pytest.fixture(autouse=True)
def _small_bags(monkeypatch):
    monkeypatch.setattr(bags, "MOST_BYTES", LIMIT)
    monkeypatch.setattr(table, "_CHUNK", table._CHUNK // SCALE)
    for name in ("_MANY_KEYS", "_LARGE_LOG_BYTES"):
        monkeypatch.setattr(stores, name, getattr(stores, name) // SCALE)


def new_job(layout="sharded", rules=None, **more):
    return Job(layout, rules or Rules(10 * SECOND), Ladder(SECOND, None), 1, random.Random(0), **more)


def send(job, keys, seconds=100, at_once=10_000):
    """Returns the outputs that there were."""
    done = len(job.outputs)
    for start in range(0, len(keys), at_once):
        job.send([(key, key, seconds * SECOND, 0) for key in keys[start : start + at_once]])
    return {output for _, output in job.outputs[done:]}


def largest(job):
    return max(sum(len(part) + 4 for part in bag) for bag in job.shards[0].bags())


def forget_all_but_state(job):
    job.lose_cache()
    for bag in job.shards[0].bags():
        job.rng.shuffle(bag)


def test_twenty_million_keys_turn_over_within_the_limit_after_a_warning(caplog):
    job = new_job(rules=Rules(19 * SECOND, compares=True))
    for second in range(60):
        job.advance(second * SECOND)
        assert ("can be sure to restore" in caplog.text) == (second > 16)
        assert send(job, range(100 * second, 100 * second + 100), second, LARGEST_PACK) == {"unique"}
        assert largest(job) <= LIMIT
    forget_all_but_state(job)
    assert send(job, range(4000, 6000), 40) == {"duplicates"}
    job.advance(1000 * SECOND)
    assert not job.shards[0].bags()


def test_past_the_limit_the_bags_grow_and_nothing_is_lost():
    job = new_job()
    assert send(job, range(6000), at_once=LARGEST_PACK) == {"unique"}
    assert LIMIT < largest(job) < 2 * LIMIT
    forget_all_but_state(job)
    assert send(job, range(6000)) == {"duplicates"}


def test_records_that_wait_are_judged_a_bag_at_a_time(layout):
    job = new_job(layout, is_seeded=True)
    for start, stop in [(0, 10), (10, 200), *((n, n + 20) for n in range(200, 400, 20))]:
        assert send(job, range(start, stop)) == set()
    assert largest(job) <= LIMIT
    *seeds, total = job.seed_packs([(key, key, 100 * SECOND, 0) for key in range(0, 400, 2)], 0)
    for each in seeds:
        job.deliver(*each)
    sent, emit = [], job._emit
    job._emit = lambda judged: sent.append(len(job.shards[0].bags())) or emit(judged)
    job.deliver(*total)
    assert job.verdicts() == ["duplicates", "unique"] * 200
    assert sent[0] > sent[-1], "the first records left while the others were still in their bags"
    job.advance(1000 * SECOND)
    assert not job.shards[0].bags()


def test_pins_pile_up_under_a_stalled_watermark_and_are_all_released(caplog):
    job = new_job("per_key", holds=False)
    for start in range(0, 100_000, 100):
        send(job, [10**9 + key for key in range(start, start + 100)])
        if "can be sure to restore" in caplog.text:
            break
    assert largest(job) <= LIMIT
    forget_all_but_state(job)
    job.advance(1000 * SECOND)
    assert not job.keys
    assert not job.shards[0].bags()


def test_versions_turn_over_within_the_limit():
    job = new_job("latest")

    def send_versions(keys, seconds, version):
        done = len(job.outputs)
        job.send([(key, key, seconds * SECOND, 0, f"v{version:040}") for key in keys])
        return {output for _, output in job.outputs[done:]}

    for second in range(60):
        job.advance(second * SECOND)
        assert send_versions(range(10 * second, 10 * second + 30), second, second) == {"unique"}
        assert largest(job) <= LIMIT
    forget_all_but_state(job)
    assert send_versions(range(500, 620), 50, 49) == {"superseded"}
    assert send_versions(range(590, 620), 59, 59) == {"duplicates"}
    job.advance(1000 * SECOND)
    assert not job.shards[0].bags()


def test_a_snapshot_of_texts_is_cut_up():
    job = TextJob(Rules(10 * SECOND), random.Random(0))
    records = [(b"", job.rng.getrandbits(128), 0) for _ in range(500)]
    for start in range(0, 500, 20):
        assert job.judge(records[start : start + 20]) == [("unique", None)] * 20
        assert largest(job) <= LIMIT
    assert any(is_piece for _, _, is_piece, _ in json.loads(job.shards[0].header.read())["bags"]["marks"])
    forget_all_but_state(job)
    assert job.judge(records) == [("duplicates", 0)] * 500


def test_a_real_runner_keeps_the_spare_bags(runner, monkeypatch):
    monkeypatch.setenv("DEDUP_TRANSFORMS_CACHE_MB", "0")
    records = [{"id": n, "n": n} for n in range(300)]
    transform = partial(DeduplicateEvents, "id", shards=1)
    result = runner.run(
        lambda p: p | beam.Create(records) | transform(seen=p | "Seen" >> beam.Create(records[:200]))
    )
    assert result.ids() == {"duplicates": list(range(200)), "unique": list(range(200, 300))}

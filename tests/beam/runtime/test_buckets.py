"""The layout by time, in the simulator: its pages, its reads, and what it keeps through a stop."""

import json
import math
import random

import pytest

from dedup_transforms import DeduplicateEvents
from dedup_transforms.beam.runtime.layouts.by_time import PAGES
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.shard.by_time import bucket, page_cache
from dedup_transforms.core.shard.ladder import Ladder
from tests.beam.runtime.test_stored_state import SAMPLES, restored_job
from tests.beam.simulator import Bag, Job
from tests.model import Model

DAY = 86_400 * SECOND
ROW_BYTES = 20
SPREADS = {
    "in order": lambda n, rng: n * 1000,
    "a little out of order": lambda n, rng: n * 1000 + rng.randrange(3000),
    "backwards": lambda n, rng: 10**9 - n * 1000,
    "shuffled": lambda n, rng: rng.randrange(10**9),
    "one timestamp": lambda n, rng: 7,
    "before 1970": lambda n, rng: rng.randrange(-2 * 10**9, 10**9),
}


def start(lateness=30 * DAY, page_rows=100, compares=False):
    job = Job(
        "by_time", Rules(lateness, compares=compares).by_time(), Ladder(SECOND, None), 1, random.Random(0)
    )
    job.page_rows = page_rows
    job.restore(job.rules)
    return job


def send(job, records):
    """Returns the verdicts of (key, time[, digest]) records."""
    first = len(job.outputs)
    job.send([(first + n, *record, 0)[:4] for n, record in enumerate(records)])
    return job.verdicts()[first:]


def pages(job):
    return [b"".join(bag) for slot in job.keys.values() for bag in slot.spares.values() if bag]


@pytest.fixture
def reads(monkeypatch):
    """The bytes of each read of a bag."""
    sizes = []
    monkeypatch.setattr(Bag, "read", lambda bag: sizes.append(sum(map(len, bag))) or list(bag))
    return sizes


@pytest.mark.parametrize("spread", SPREADS)
def test_pages_stay_small_and_hold_each_key_once(spread):
    job, rng, model, records = start(compares=True), random.Random(1), Model(lifetime=1), []
    while len(records) < 900:
        new = [
            (n, SPREADS[spread](n, rng), 1) for n in range(len(records), len(records) + rng.choice([1, 40]))
        ]
        records += new
        pack = new + [(key, time, rng.choice([1, 2])) for key, time, _ in rng.choices(records, k=5)]
        assert send(job, pack) == [model.judge(key, time, -math.inf, digest) for key, time, digest in pack]
        if rng.random() < 0.3:
            job.lose_cache()
    assert max(map(len, pages(job))) <= 100 * 28
    assert sum(map(len, pages(job))) == len(records) * 28
    assert set(send(job, records)) == {"duplicates"}


def test_traffic_in_order_writes_no_row_twice(monkeypatch):
    job, written = start(), []
    monkeypatch.setattr(Bag, "add", lambda bag, part: written.append((bag, part)) or bag.append(part))
    for first in range(0, 1000, 5):
        send(job, [(n, n) for n in range(first, first + 5)])
    [slot] = job.keys.values()
    assert sum(len(part) for bag, part in written if any(bag is page for page in slot.spares.values())) == (
        1000 * ROW_BYTES
    )


def test_a_bucket_with_no_bag_left_warns_and_stays_exact(monkeypatch, caplog):
    monkeypatch.setattr(bucket, "_LARGE_PAGE_ROWS", 8)
    job, records = start(page_rows=4), [(n, 7) for n in range(1000)]
    assert set(send(job, records)) == {"unique"}
    assert len(pages(job)) == 64
    assert "more shards" in caplog.text
    job.lose_cache()
    assert set(send(job, records)) == {"duplicates"}


def test_an_old_retry_reads_one_page_and_evicts_none_in_use(monkeypatch, reads):
    job, old = start(), [(n, n * DAY // 100) for n in range(200)]
    send(job, old)
    monkeypatch.setattr(page_cache, "_READ_BYTES", 2000)
    job.lose_cache()
    send(job, [(n, 29 * DAY) for n in range(50)])
    reads.clear()
    assert set(send(job, old)) == {"duplicates"}
    assert max(reads) < 1000
    assert PAGES._read.currsize <= 2000
    reads.clear()
    assert send(job, [(0, 29 * DAY), (50, 29 * DAY)]) == ["duplicates", "unique"]
    assert 50 * ROW_BYTES not in reads
    monkeypatch.undo()
    job.lose_cache()


def test_a_month_of_keys_survives_a_false_end_and_another_lateness():
    job, records = start(), [(day, day * DAY) for day in range(40)]
    send(job, records)
    job.advance(40 * DAY)
    assert len(job.keys) == 30
    job.advance(math.inf, rounds=3)
    job.restore(Rules(60 * DAY).by_time())
    assert send(job, [*records, ("new", 10 * DAY)]) == ["late"] * 10 + ["duplicates"] * 30 + ["unique"]
    job.advance(100 * DAY)
    assert not job.keys
    assert not any(slot.bags() for slot in job.shards.values())
    assert set(send(job, records)) == {"late"}


def test_format_1_opens_whole():
    """The sample saw "old" at 0 s, "a" to "j" at 3,700 s and "a" at 5,500 s; the watermark was 3,705 s."""
    job = restored_job("by_time", json.loads((SAMPLES / "by_time-state-v1.json").read_text()), event_time="t")
    records = [("old", 0, 1), *((key, 3700, 1) for key in "abcdefghij"), ("a", 5500, 2), ("k", 3700, 1)]
    verdicts = send(job, [(key, time * SECOND, digest) for key, time, digest in records])
    assert verdicts == ["late", *["duplicates"] * 10, "conflicts", "unique"]
    job.advance(DAY)
    assert not job.keys


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"event_time": None}, "give event_time"),
        ({"lifetime": 5}, "lifetime has no meaning"),
        ({"lifetime": 5, "expiry": "sliding"}, "lifetime has no meaning"),
        ({"max_keys": 5}, "max_keys caps the memory"),
    ],
)
def test_settings_that_make_no_sense_for_it_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        DeduplicateEvents("id", **{"event_time": "t", "layout": "by_time", **settings})


def test_buckets_go_while_a_sources_own_watermark_stays_ahead_of_the_runners():
    job = start(lateness=DAY)
    for day in range(1, 6):
        for shard, pack in job._packs([(day, day, day * DAY, 0)]):
            pack.watermark = day * DAY
            job.deliver(shard, pack)
        job.advance(day * DAY - SECOND)
    assert len(pages(job)) == 3  # today's, yesterday's, and one whose timer is yet to fire

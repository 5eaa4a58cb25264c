"""State that a release wrote must open in every later one. Never regenerate a sample: add one."""

import json
import random
from functools import partial
from pathlib import Path

import pytest

from dedup_transforms import DeduplicateEvents, KeepLatest
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard import bags
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.readings import make_pack, split_reading
from tests.beam.simulator import FAR, Job

SAMPLES = Path(__file__).parents[2] / "samples"
RULES = Rules(10 * SECOND, compares=True)


def restored_job(layout, sample, is_seeded=False, **changes):
    kind = partial(DeduplicateEvents, layout=layout)
    if layout == "latest":
        kind = partial(KeepLatest, event_time="t", order_by="v")
    settings = kind(**{"key": "id", "compare": "amount", **changes})._stored_settings
    rules = RULES.by_time() if layout == "by_time" else RULES
    job = Job(layout, rules, Ladder(SECOND, None), 2, random.Random(0), greet=False, is_seeded=is_seeded)
    job.restore(rules, settings=settings)
    slots = [(job.shards[int(n)], s) for n, s in sample["shards"].items()]
    slots += [(job.keys[bytes.fromhex(key)], s) for key, s in sample["keys"].items()]
    for slot, stored in slots:
        slot.header += [text.encode() for text in stored["header"]]
        slot.bag += map(bytes.fromhex, stored["bag"])
        slot.waiting += map(bytes.fromhex, stored.get("waiting", ()))
        for name, parts in stored.get("spares", {}).items():
            slot.spares[name] += map(bytes.fromhex, parts)
        slot.timers.update(stored["timers"])
    return job


def load(layout):
    return json.loads((SAMPLES / f"{layout}-state-v1.json").read_text())


def test_version_1_opens_whole(layout):
    """The sample saw "old" at 80 s, "a" at 95 s and 99 s, and "b" at 100 s; the watermark was 100 s."""
    job = restored_job(layout, load(layout))
    records = [("old", 80, 1), ("a", 95, 1), ("b", 100, 1), ("b", 100, 2), ("new", 90, 1)]
    job.send([(n, key, time * SECOND, digest) for n, (key, time, digest) in enumerate(records)])
    job.advance(108 * SECOND)
    job.send([(5, "a", 99 * SECOND, 1)])
    assert job.verdicts() == ["late", "duplicates", "duplicates", "conflicts", "unique", "duplicates"]
    job.advance(200 * SECOND)
    assert not job.keys
    assert not any(slot.bag for slot in job.shards.values())


@pytest.mark.parametrize("sample", ["seeding-state-v2.json", "spread-state-v2.json"], ids=["one bag", "many"])
def test_a_shard_that_was_being_seeded_carries_on(sample):
    """The seeds were "a" to "h". Shard 1 lacked the last one and its total, and five records waited."""
    job = restored_job("sharded", json.loads((SAMPLES / sample).read_text()), is_seeded=True)
    *_, last, _, total = job.seed_packs([(0, key, 100 * SECOND, 1) for key in "abcdefgh"], 90 * SECOND)
    job.deliver(*total)
    assert job.verdicts() == []
    job.deliver(*last)
    assert job.verdicts() == ["duplicates"] * 4 + ["unique"]


def test_a_large_bag_of_version_1_is_split_after_one_more_read(monkeypatch):
    monkeypatch.setattr(bags, "MOST_BYTES", 30)
    job = restored_job("sharded", load("sharded"))
    assert max(sum(map(len, slot.bag)) for slot in job.shards.values()) > 30
    retries = [("a", 99, 1), ("b", 100, 1)]
    for start in (0, 2):
        job.lose_cache()
        job.send([(start + n, key, time * SECOND, digest) for n, (key, time, digest) in enumerate(retries)])
        assert max(sum(map(len, bag)) for slot in job.shards.values() for bag in slot.bags()) <= 30
    assert job.verdicts() == ["duplicates"] * 4


def test_pinned_keys_open_and_are_released():
    """After an end and a restore, the sample saw "b" at 200 s, with the watermark at 500 s."""
    job = restored_job("per_key", load("per_key-pinned"))
    job.send([(0, "b", 200 * SECOND, 1)])
    job.advance(500 * SECOND)
    job.send([(1, "b", 200 * SECOND, 1)])
    assert job.verdicts() == ["duplicates", "late"]
    assert not job.keys


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": ["id", "shop"]}, r"key was \['id'\] and is now \['id', 'shop'\]"),
        ({"key": len}, "is now a function"),
        ({"key_version": 2}, "key_version was None and is now 2"),
        ({"event_time": "at"}, "event_time was None and is now 'at'"),
        ({"compare": None}, "compare was"),
        ({"lifetime": "1m"}, "lifetime was None and is now 1m"),
    ],
)
def test_settings_that_would_misread_it_are_refused_by_name(layout, changes, message):
    job = restored_job(layout, load(layout), **changes)
    with pytest.raises(ValueError, match=message):
        job.send([(0, "a", 95 * SECOND, 1)])
    assert job.verdicts() == []


def test_latest_versions_open_whole():
    """The sample saw "old" at 80 s; "a" with versions 1, 5 and 2 at 95, 96 and 99 s; and "b" at 100 s.

    Version 5 had the digest 1, b's version was long text, and the watermark was 100 s.
    """
    job = restored_job("latest", load("latest"))
    records = [
        ("old", 80, 1, 0),
        ("a", 95, 1, 4),
        ("a", 95, 2, 5),
        ("b", 100, 1, "v" * 40),
        ("b", 100, 1, "w"),
    ]
    job.send([(n, key, time * SECOND, *rest) for n, (key, time, *rest) in enumerate(records)])
    job.advance(108 * SECOND)
    job.send([(5, "a", 99 * SECOND, 1, 5)])
    assert job.verdicts() == ["late", "superseded", "conflicts", "duplicates", "unique", "duplicates"]
    job.advance(200 * SECOND)
    assert not any(slot.bags() for slot in job.shards.values())


@pytest.mark.parametrize(
    ("layout", "sample", "changes", "message"),
    [
        ("latest", "latest", {"order_by": "lsn"}, r"order_by was \['v'\] and is now \['lsn'\]"),
        ("latest", "latest", {"order_by": None}, "is now the event time"),
        ("latest", "sharded", {}, "keep was None and is now latest"),
        ("sharded", "latest", {}, "keep was latest and is now None"),
    ],
)
def test_another_order_or_choice_of_record_is_refused(layout, sample, changes, message):
    with pytest.raises(ValueError, match=message):
        restored_job(layout, load(sample), **changes).advance(200 * SECOND)


def judge_json(job, value, **settings):
    """Reads the record as a pipeline's first step does, which can't know who wrote the state."""
    settings = Settings.of("id", "t", 10, compare="amount", **settings)
    reading = Extractor(settings, for_any_edition=True).read(JsonReader().read([value]), FAR)
    ((shard, chosen),) = split_reading(reading, 2, job.rules)
    job.deliver(shard, make_pack(reading, chosen, [(b"%d" % len(job.outputs), 0, b"")], True))
    return job.verdicts()[-1]


def test_version_3_opens_whole():
    """The sample saw the ids "a" at 95 s and 1.000000000000000001 at 100 s, with the watermark at 100 s."""
    job = restored_job("sharded", json.loads((SAMPLES / "sharded-state-v3.json").read_text()))
    assert judge_json(job, b'{"id":"a","t":95,"amount":1}') == "duplicates"
    assert judge_json(job, b'{"id":"a","t":95,"amount":2}') == "conflicts"
    assert judge_json(job, b'{"id":1.000000000000000001,"t":100,"amount":1}') == "duplicates"
    assert judge_json(job, b'{"id":1.000000000000000002,"t":100,"amount":1}') == "unique"
    assert judge_json(job, b'{"id":"old","t":80,"amount":1}') == "late"


def test_state_that_rounded_numbers_judges_no_record_that_it_would_take_for_another():
    job = restored_job("sharded", load("sharded"))
    assert judge_json(job, b'{"id":1.0,"t":100,"amount":1}') == "unique"
    assert judge_json(job, b'{"id":1.000000000000000001,"t":100,"amount":1}') == "late"
    assert judge_json(job, b'{"id":1,"t":100,"amount":1,"other":1.000000000000000001}') == "duplicates"


def test_the_other_layout_is_refused():
    with pytest.raises(ValueError, match="layout was sharded and is now per_key"):
        restored_job("per_key", load("sharded")).advance(200 * SECOND)

import json
import math
import random
from pathlib import Path

import apache_beam as beam
import pytest
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.window import FixedWindows, TimestampedValue

from dedup_transforms import CONTENT, DeduplicateSimilar
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.rules.ledger import make_rows, rows_to_bytes
from dedup_transforms.core.rules.rules import Rules, Verdict
from dedup_transforms.core.shard.ladder import END_OF_TIME, Ladder
from dedup_transforms.core.shard.messages import Pack, encode
from dedup_transforms.similar import store
from dedup_transforms.testing import run_stream, watermark
from tests.beam.simulator import Job
from tests.plain.texts import POST, REPOST, Model, flipped

SAMPLE = Path(__file__).parents[2] / "samples" / "DeduplicateSimilar-v1.json"


def line(n, text, time=0, service="api"):
    return {"n": n, "text": text, "time": time, "service": service}


def test_a_stream(stream_runner):
    transform = DeduplicateSimilar("text", "time", "10s", lifetime="1m", within="service", label="n")
    steps = [line(1, "user 17 timed out", 0), line(2, POST, 1), watermark(5)]
    steps += [line(3, "user 99 timed out", 6), line(4, "user 5 timed out", 6, "db"), line(5, REPOST, 7)]
    steps += [line(6, None, 7), line(7, "no time", None), line(8, "no group", 7, None), watermark(100)]
    steps += [line(9, "user 17 timed out", 0), line(10, "never seen", 89), line(11, "user 3 timed out", 90)]
    out = stream_runner.stream(transform, steps)
    assert sorted((row.element["n"], row.label) for row in out.pop("matches")) == [(3, 1), (5, 2)]
    assert out.ids() == {"unique": [1, 2, 4, 11], "duplicates": [3, 5], "late": [9, 10], "invalid": [6, 7, 8]}


def test_bounded_input_with_the_element_as_the_text(runner):
    texts = [f"{what} {number}" for what in ("disk full on", "timeout after") for number in range(30)]
    out = runner.batch(DeduplicateSimilar(), [*texts, "", 5])
    assert len(out["unique"]) == 2
    assert [out.counter(name) for name in ("unique", "duplicates", "invalid", "keys_held")] == [2, 58, 2, 2]
    assert sorted(out["unique"] + out["duplicates"]) == sorted(texts)
    assert {(row.label, row.distance) for row in out["matches"]} == {(text, 0) for text in out["unique"]}
    assert {(row.element, row.reason) for row in out["invalid"]} == {("", "missing_key"), (5, "bad_key")}


def test_parsed_elements_come_out_unchanged_and_bad_ones_are_set_aside():
    def label(record):
        return object() if record["n"] == 3 else ("line", record["n"])

    first, second, third = (json.dumps(line(n, f"retry {n}")).encode() for n in (1, 2, 3))
    transform = DeduplicateSimilar("text", "time", 10, parse=json.loads, label=label)
    out = run_stream(transform, [b"{", first, second, third])
    assert (out.unique, out.duplicates, out.conflicts) == ([first], [second], [])
    assert [tuple(row) for row in out.matches] == [(second, ("line", 1), 0)]
    assert [(row.element, row.reason) for row in out.invalid] == [
        (b"{", "unparseable"),
        (third, "bad_payload"),
    ]


def test_windows_and_timestamps_come_back():
    def place(_, stamp=beam.DoFn.TimestampParam, window=beam.DoFn.WindowParam):
        return float(stamp), float(window.start)

    @beam.ptransform_fn
    def places(texts):
        out = (
            texts
            | beam.WindowInto(FixedWindows(10), allowed_lateness=60)
            | DeduplicateSimilar(None, None, 30)
        )
        return {name: out[name] | name >> beam.Map(place) for name in ("unique", "duplicates", "matches")}

    out = run_stream(places(), [TimestampedValue("tick 1", 3), TimestampedValue("tick 2", 14)])
    assert out == {"unique": [(3, 0)], "duplicates": [(14, 10)], "matches": [(14, 10)]}


@pytest.mark.parametrize(
    "settings",
    [{"text": ["a"]}, {"label": 1.5}, {"within": CONTENT}, {"within": []}, {"threshold": 0.9}, {"shards": 0}],
)
def test_wrong_settings_are_refused_by_name(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        DeduplicateSimilar(**settings)


def test_a_stream_needs_a_lateness():
    with pytest.raises(ValueError, match="allowed_lateness"):
        run_stream(DeduplicateSimilar(), ["a"])


class TextJob(Job):
    """The transform's one shard, under the simulator's faults."""

    def __init__(self, rules, rng):
        super().__init__("sharded", rules, Ladder(SECOND, 3600 * SECOND), 1, rng)

    def holder(self, rules):
        return store.TextStore(rules, 6)

    def judge(self, records):
        """Records are (group, signature, microseconds). Returns each one's output and distance."""
        keys = [encode((group, signature.to_bytes(16, "big"), '"label"')) for group, signature, _ in records]
        rows = rows_to_bytes(make_rows(bytes(16 * len(records)), [time for _, _, time in records]))
        pack = Pack(rows, [(b"%d" % at, record[2], b"") for at, record in enumerate(records)], keys)
        slot = self.shards[0]
        judged, *side = self.shard_fn.process((0, encode(pack)), *slot.parts())
        assert all(isinstance(each, TaggedOutput) for each in side)
        distances = {int(item[0]): distance for each in side for item, _, distance in each.value}
        return [(Verdict(verdict).output, distances.get(at)) for at, verdict in enumerate(judged[0])]


@pytest.mark.parametrize(("lifetime", "sliding"), [(None, False), (7 * SECOND, False), (7 * SECOND, True)])
@pytest.mark.parametrize("seed", range(6))
def test_retried_bundles_and_a_cold_cache_change_nothing(monkeypatch, seed, lifetime, sliding):
    monkeypatch.setattr(store, "_LOG_SLACK_BYTES", 500)
    rng = random.Random(seed)
    rules = Rules(rng.choice([0, 5, 20]) * SECOND, lifetime, sliding)
    job, model = TextJob(rules, rng), Model(6, lifetime, sliding)
    signatures = [flipped(rng, 0, rng.randrange(8)) for _ in range(15)]
    for now in range(0, 80 * SECOND, SECOND):
        job.advance(now)
        bundle = [
            (rng.choice([b"a", b"b"]), rng.choice(signatures), now - rng.choice([0, 0, 3, 9]) * SECOND)
            for _ in range(rng.choice([1, 5]))
        ]
        if rng.random() < 0.2:
            checkpoint = job.checkpoint()
            job.judge(bundle[::-1])
            job.roll_back(checkpoint)
        if rng.random() < 0.3:
            job.lose_cache()
            rng.shuffle(job.shards[0].bag)
        assert job.judge(bundle) == [model.judge(*record, now - rules.lateness) for record in bundle]
    job.advance(1000 * SECOND)
    assert job.shards[0].bag == []


@pytest.mark.parametrize("seed", range(5))
def test_a_false_end_of_time_and_a_longer_lateness_emit_nothing_twice(seed):
    rng = random.Random(seed)
    job = TextJob(Rules(5 * SECOND, 7 * SECOND), rng)
    records = [(b"", rng.getrandbits(128), time * SECOND) for time in range(40)]
    for record in records:
        job.advance(record[2])
        assert job.judge([record]) == [("unique", None)]
    job.advance(END_OF_TIME)
    job.restore(Rules(1000 * SECOND, 7 * SECOND))
    assert job.watermark == -math.inf
    assert {output for output, _ in job.judge(records)} == {"late", "duplicates"}
    assert job.judge([(b"", 0, 41 * SECOND)]) == [("unique", None)]


def test_the_floor_outlives_an_emptied_bag_and_a_cold_cache():
    job, record = TextJob(Rules(5 * SECOND, 7 * SECOND), random.Random(0)), (b"", 0, 0)
    assert job.judge([record]) == [("unique", None)]
    job.advance(100 * SECOND)
    assert job.shards[0].bag == []
    job.lose_cache()
    job.restore(Rules(1000 * SECOND, 7 * SECOND))
    assert job.judge([record]) == [("late", None)]


def test_stored_state_is_read():
    stored = json.loads(SAMPLE.read_text())
    job = TextJob(Rules(5 * SECOND, 60 * SECOND), random.Random(0))
    job.shards[0].header[:] = [json.dumps(stored["header"]).encode()]
    job.shards[0].bag[:] = map(bytes.fromhex, stored["bag"])
    assert job.judge([(b"a", 1, 0), (b"b", 3, 0), (b"c", 0, 0)]) == [
        ("duplicates", 1),
        ("duplicates", 2),
        ("unique", None),
    ]

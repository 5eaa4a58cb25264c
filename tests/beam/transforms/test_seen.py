import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms.window import FixedWindows, TimestampedValue

from dedup_transforms import DeduplicateBatches, DeduplicateEvents, ReadKafka
from dedup_transforms.testing import _test_stream, watermark
from tests.beam.runners import Runner

LOCAL = Runner("FnApiRunner")
SEEDS = [{"id": key, "t": 100, "cents": 1} for key in "abcdef"]
every_layout = pytest.mark.parametrize("layout", ["sharded", "per_key", "by_time"])


def numbered(*records):
    return [{"n": n, "id": key, "t": t, "cents": cents} for n, (key, t, cents) in enumerate(records)]


def seeded(source, seeds, kind=DeduplicateEvents, **settings):
    return lambda p: p | source | kind("id", seen=p | "Seen" >> beam.Create(seeds), **settings)


@every_layout
def test_bounded_input(runner, layout):
    live = numbered(("a", 100, 1), ("b", 100, 2), ("new", 90, 1), ("old", 89, 1))
    settings = {"event_time": "t", "seen_since": 90, "compare": "cents", "layout": layout, "shards": 2}
    result = runner.run(seeded(beam.Create(live), SEEDS, **settings))
    assert result.ids() == {"duplicates": [0], "conflicts": [1], "unique": [2], "late": [3]}


@every_layout
def test_the_windows_of_bounded_input_stay_open_for_its_records(runner, layout):
    def build(pipeline):
        live = (
            pipeline
            | beam.Create(numbered(("a", 100, 1), ("x", 100, 1), ("y", 101, 1), ("z", 130, 1)))
            | beam.Map(lambda record: TimestampedValue(record, record["t"]))
            | beam.WindowInto(FixedWindows(60))
        )
        seen = pipeline | "Seen" >> beam.Create(SEEDS)
        out = live | DeduplicateEvents("id", "t", seen=seen, layout=layout, shards=2)
        groups = out.unique | beam.Map(lambda record: (0, record["id"])) | beam.GroupByKey()
        return {"windows": groups | beam.MapTuple(lambda _, keys: sorted(keys))}

    assert sorted(runner.run(build)["windows"]) == [["x", "y"], ["z"]]


@every_layout
def test_a_stream(stream_runner, layout):
    a, new, old, b, c = numbered(("a", 100, 1), ("new", 90, 1), ("old", 89, 1), ("b", 100, 1), ("c", 100, 1))
    source = _test_stream([a, new, old, watermark(105), b, watermark(200), c])
    settings = {"event_time": "t", "allowed_lateness": 20, "seen_since": 90, "layout": layout, "shards": 2}
    result = stream_runner.run(seeded(source, SEEDS, **settings), "--streaming")
    assert result.ids() == {"duplicates": [0, 3], "unique": [1], "late": [2, 4]}


def test_records_within_a_lifetime_of_seen_since_are_late(layout):
    live = numbered(("x", 104, 1), ("y", 105, 1), ("a", 109, 1), ("b", 110, 1))
    settings = {"event_time": "t", "seen_since": 95, "lifetime": 10, "layout": layout}
    result = LOCAL.run(seeded(beam.Create(live), SEEDS, **settings))
    assert result.ids() == {"late": [0], "unique": [1, 3], "duplicates": [2]}


@pytest.mark.parametrize(("seeds", "unique"), [([], ["a", "x"]), ([pa.Table.from_pylist(SEEDS)], ["x"])])
def test_batches_with_no_times(seeds, unique):
    result = LOCAL.run(seeded(beam.Create([pa.table({"id": ["a", "x"]})]), seeds, DeduplicateBatches))
    assert sorted(key for table in result["unique"] for key in table["id"].to_pylist()) == unique


@pytest.mark.parametrize(
    ("reading", "since", "meant"),
    [
        ({"timezone": "America/New_York"}, "2024-05-01T00:00:00", "2024-05-01T04:00:00Z"),
        ({"time_unit": "days"}, 19_844, "2024-05-01T00:00:00Z"),
        ({"time_format": "%Y%m%d"}, "20240501", "2024-05-01T00:00:00Z"),
    ],
)
def test_a_seen_since_that_would_be_another_time_in_a_record_is_refused(reading, since, meant):
    seen = beam.Pipeline("FnApiRunner", argv=[]) | beam.Create(SEEDS)
    with pytest.raises(ValueError, match=f"seen_since could be .* are read, {meant}"):
        DeduplicateEvents("id", "t", seen=seen, seen_since=since, **reading)
    DeduplicateEvents("id", "t", seen=seen, seen_since=meant, **reading)


def test_an_invalid_seed_fails_the_job():
    with pytest.raises(Exception, match=r"a record of seen= is invalid \(missing_key\)"):
        LOCAL.run(seeded(beam.Create(SEEDS), [*SEEDS, {"t": 100}]))


def test_what_cannot_work_is_refused_by_name():
    pipeline = beam.Pipeline("PrismRunner", argv=[])
    seen, stream = pipeline | beam.Create(SEEDS), pipeline | TestStream()
    kafka = pipeline | ReadKafka("127.0.0.1:9092", "payments")
    whole = {"event_time": "t", "seen": seen, "seen_since": 90}
    cases = [
        (stream, {"seen": SEEDS}, "seen must be a PCollection, not a list"),
        (stream, {"seen": stream}, "seen must be bounded"),
        (stream, {"seen": None}, "give both of those"),
        (stream, {"event_time": None}, "give both of those"),
        (stream, {"seen_since": None}, "unbounded: give event_time, and seen_since"),
        (stream, {"seen_since": "yesterday"}, "seen_since must be a time"),
        (stream, {"seen_since": "2200-01-01T00:00:00Z"}, "seen_since is more than max_future ahead"),
        (kafka, {"parse": dict}, "seen is not available where ReadKafka feeds"),
    ]
    for at, (source, changes, message) in enumerate(cases):
        with pytest.raises((ValueError, TypeError), match=message):
            source | str(at) >> DeduplicateEvents("id", allowed_lateness=1, **whole | changes)

"""How the transform fits into a pipeline: formats, windows, types, workers, settings and metrics."""

import inspect
import io
import json
import random
import re
import subprocess
import sys
import time
from typing import NamedTuple

import apache_beam as beam
import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.testing.test_stream import TestStream
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.display import DisplayData
from apache_beam.transforms.periodicsequence import PeriodicImpulse
from apache_beam.transforms.window import (
    FixedWindows,
    GlobalWindow,
    Sessions,
    SlidingWindows,
    TimestampedValue,
)
from google.protobuf import type_pb2

import dedup_transforms
from dedup_transforms import CONTENT, DeduplicateBatches, DeduplicateEvents, SplitLate
from dedup_transforms.core.shard import machine
from dedup_transforms.testing import run_stream, watermark
from tests.beam.runners import Runner

FN_API = Runner("FnApiRunner")
AVRO = fastavro.parse_schema({"type": "record", "name": "E", "fields": [{"name": "id", "type": "string"}]})
parsed = []


def to_avro(key):
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, AVRO, {"id": key})
    return buffer.getvalue()


def parse_protobuf(data):
    return type_pb2.Field.FromString(data)


def parse_pair(pair):
    parsed.append(pair)
    return json.loads(pair[1])


@pytest.mark.parametrize(
    ("write", "parse", "key", "broken"),
    [
        (lambda k: (b"partition key", json.dumps({"id": k}).encode()), parse_pair, "id", (b"k", b"{")),
        (lambda k: type_pb2.Field(name=k).SerializeToString(), parse_protobuf, "name", b"\xff"),
        (to_avro, lambda data: fastavro.schemaless_reader(io.BytesIO(data), AVRO), "id", b"\x7e"),
    ],
    ids=["kafka", "protobuf", "avro"],
)
def test_the_parsed_record_is_read_and_the_element_comes_out(layout, write, parse, key, broken):
    parsed.clear()
    elements = [write("a"), write("b"), write("a"), broken]
    result = FN_API.batch(DeduplicateEvents(key, parse=parse, layout=layout), elements)
    assert (sorted(result["unique"]), result["duplicates"]) == ([write("a"), write("b")], [write("a")])
    [row] = result["invalid"]
    assert (row.element, row.reason) == (broken, "unparseable")
    assert "Traceback" in row.stack
    assert len(parsed) == (4 if parse is parse_pair else 0)


def test_protobuf_messages_as_elements(runner):
    messages = [type_pb2.Field(name="a"), type_pb2.Field(name="a"), type_pb2.Field(number=1)]
    result = runner.batch(DeduplicateEvents("name"), messages)
    assert result["unique"] == result["duplicates"] == messages[:1]
    assert [row.element for row in result["invalid"]] == messages[2:]


def test_a_function_that_raises_makes_one_record_invalid(caplog):
    transform = DeduplicateEvents(lambda r: 1 // r["k"], lambda r: 1 // r["t"], compare=lambda r: 1 // r["p"])
    records = [{"k": 1, "t": 1, "p": 1, "secret": "hunter2", name: 0} for name in "ktpx"] * 2
    result = FN_API.batch(transform, records)
    assert sorted({row.reason for row in result["invalid"]}) == ["bad_key", "bad_payload", "bad_time"]
    assert all("ZeroDivisionError" in row.msg and "<lambda>" in row.stack for row in result["invalid"])
    assert [len(result[name]) for name in ("unique", "duplicates", "invalid")] == [1, 1, 6]
    assert caplog.text.count("Invalid records") == 3
    assert "hunter2" not in caplog.text


def test_an_element_that_beam_can_t_encode_is_invalid():
    random.seed(0)  # Beam encodes a random few of a long run of elements itself, to estimate their size
    records = beam.FlatMap(lambda _: [*({"id": n} for n in range(20_000)), {"id": "\ud800"}])
    result = FN_API.batch(records | DeduplicateEvents("id"), [None])
    [row] = result["invalid"]
    assert (len(result["unique"]), row.reason) == (20_000, "unencodable")
    assert r"{'id': '\ud800'}" in row.msg


@pytest.mark.parametrize("runner", ["FnApiRunner", "PrismRunner"], indirect=True)
def test_an_unbounded_source_that_is_no_test_stream(runner, layout):
    def build(pipeline):
        ticks = pipeline | PeriodicImpulse(1_600_000_000, 1_600_000_020, 1)
        records = ticks | beam.FlatMap(lambda at: [{"id": at}] * 2)
        return records | DeduplicateEvents("id", allowed_lateness=60, layout=layout, shards=2)

    assert {name: len(rows) for name, rows in runner.run(build).items()} == {"unique": 20, "duplicates": 20}


def test_the_element_s_timestamp_is_the_default_time(stream_runner, layout):
    ahead = time.time() + 7200
    steps = [watermark(100), *(TimestampedValue({"n": n, "id": n}, t) for n, t in enumerate([89, ahead, 90]))]
    result = stream_runner.stream(DeduplicateEvents("id", allowed_lateness=10, layout=layout), steps)
    assert result.ids() == {"late": [0], "invalid": [1], "unique": [2]}


def test_bounded_results_of_a_grouping_are_not_from_the_future():
    result = FN_API.batch(beam.CombinePerKey(sum) | DeduplicateEvents(key=1), [("a", 1), ("b", 1)])
    assert [len(result[name]) for name in ("unique", "duplicates", "invalid")] == [1, 1, 0]


def where(element, timestamp=beam.DoFn.TimestampParam, window=beam.DoFn.WindowParam):
    return float(timestamp), "global" if window == GlobalWindow() else float(window.start)


@beam.ptransform_fn
def windowed_sum(records, layout):
    windowed = records | beam.WindowInto(FixedWindows(60), allowed_lateness=200)
    out = windowed | DeduplicateEvents("id", allowed_lateness=100, layout=layout, shards=2)
    places = {name: out[name] | name >> beam.Map(where) for name in out}
    return places | {"sums": out.unique | beam.Map(lambda r: ("all", r["amount"])) | beam.CombinePerKey(sum)}


def test_windows_and_timestamps_come_back(stream_runner, layout):
    def payment(key, at, amount=0):
        return TimestampedValue({"id": key, "amount": amount}, at)

    steps = [
        payment("a", 10, 1),
        payment("b", 20, 2),
        payment("a", 70, 4),
        payment("c", 80.5, 8),
        watermark(300),
    ]
    result = stream_runner.stream(windowed_sum(layout), [*steps, payment("d", 150), payment(None, 290)])
    assert sorted(result["unique"]) == [(10, 0), (20, 0), (80.5, 60)]
    assert result["duplicates"] == [(70, 60)]
    assert (result["late"], result["invalid"]) == ([(150, "global")], [(290, "global")])
    assert sorted(total for _, total in result["sums"] if total) == [3, 8]


def test_sessions_still_merge(layout):
    with beam.Pipeline("FnApiRunner") as pipeline:
        stamped = pipeline | beam.Create([1, 1, 3, 50]) | beam.Map(lambda t: TimestampedValue(("user", t), t))
        out = stamped | beam.WindowInto(Sessions(5)) | DeduplicateEvents(key=1, layout=layout)
        assert_that(out.unique | beam.CombinePerKey(sum), equal_to([("user", 4), ("user", 50)]))


class Payment(NamedTuple):
    id: str
    shop: str
    amount: int


@pytest.mark.parametrize("as_rows", [True, False])
def test_schemas_survive(layout, as_rows, tmp_path):
    payments = [Payment("a", "x", 1), Payment("a", "x", 1), Payment("b", "x", 2), Payment("", "y", 4)]
    with beam.Pipeline("FnApiRunner") as pipeline:
        source = pipeline | beam.Create(payments).with_output_types(Payment)
        if as_rows:
            source |= beam.Select(
                id=lambda p: str(p.id), shop=lambda p: str(p.shop), amount=lambda p: int(p.amount)
            )
        out = source | DeduplicateEvents("id", layout=layout)
        assert out.unique.element_type == out.late.element_type == source.element_type
        totals = out.unique | beam.GroupBy("shop").aggregate_field("amount", sum, "total")
        assert_that(totals | beam.Map(tuple), equal_to([("x", 3)]), label="totals")
        assert_that(
            out.duplicates | "Id" >> beam.Select("id") | beam.Map(lambda r: r.id),
            equal_to(["a"]),
            label="ids",
        )
        reasons = out.invalid | beam.Reshuffle() | beam.Map(lambda row: (row.element.amount, row.reason))
        assert_that(reasons, equal_to([(4, "missing_key")]), label="reasons")
        out.unique | beam.io.WriteToParquet(str(tmp_path / "out"), shard_name_template="")
    assert sorted(pq.read_table(tmp_path / "out")["amount"].to_pylist()) == [1, 2]


def test_typed_records_that_break_their_hints_are_invalid():
    payments = [Payment("a", "x", 1), Payment(None, "x", 1), Payment("b", "x", "oops")]
    result = FN_API.batch(DeduplicateEvents("id", "amount"), payments)
    assert (result["unique"], {row.element for row in result["invalid"]}) == (payments[:1], set(payments[1:]))


def test_a_misspelt_compare_field_is_warned_of(caplog):
    FN_API.batch(DeduplicateEvents("id", compare="cents"), [{"id": 1, "cents": 1}])
    assert "fields of compare" not in caplog.text
    FN_API.batch(DeduplicateEvents("id", compare="cnets"), [{"id": 1, "cents": 1}])
    assert "fields of compare" in caplog.text


def test_a_misspelt_compare_column_is_refused():
    with pytest.raises(Exception, match="compare reads the column 'cnets', which the table lacks"):
        FN_API.batch(DeduplicateBatches("id", compare=["id", "cnets"]), [pa.table({"id": [1], "cents": [1]})])


def test_batches_of_a_type_that_arrow_can_t_take_from(layout):
    batch = pa.record_batch({"id": pa.array(["a", "b", "a", None], pa.string_view())})
    result = FN_API.batch(DeduplicateBatches("id", layout=layout), [batch])
    assert sorted(pa.Table.from_batches(result["unique"])["id"].to_pylist()) == ["a", "b"]
    assert len(result["duplicates"]) == len(result["invalid"]) == 1


def test_batches_go_from_parquet_to_parquet(tmp_path):
    table = pa.table(
        {
            "id": [str(n % 700) if n else None for n in range(1000)],
            "kind": pa.array(["x"] * 1000).dictionary_encode(),
        }
    )
    pq.write_table(table, tmp_path / "in", row_group_size=300)
    with beam.Pipeline("FnApiRunner") as pipeline:
        out = pipeline | beam.io.ReadFromParquetBatched(str(tmp_path / "in")) | DeduplicateBatches("id")
        out.unique | beam.io.WriteToParquetBatched(
            str(tmp_path / "out"), table.schema, shard_name_template=""
        )
        assert_that(
            out.invalid | beam.Map(lambda row: row.element.to_pylist()),
            equal_to([[{"id": None, "kind": "x"}]]),
        )
    written = pq.read_table(tmp_path / "out")
    assert written.schema == table.schema
    assert sorted(map(int, written["id"].to_pylist())) == list(range(700))


def test_twice_in_one_pipeline(runner, layout):
    def build(pipeline):
        records = pipeline | beam.Create([(n % 6, n % 3) for n in range(12)])
        first = records | "First" >> DeduplicateEvents(0, layout=layout)
        again = records | "Again" >> DeduplicateEvents(0, layout=layout)
        second = first.unique | "Second" >> DeduplicateEvents(1, layout=layout)
        return {"first": first.unique, "again": again.unique, "second": second.unique}

    assert {name: len(rows) for name, rows in runner.run(build).items()} == {
        "first": 6,
        "again": 6,
        "second": 3,
    }


def test_one_after_another_on_a_stream(stream_runner, layout):
    @beam.ptransform_fn
    def both(records):
        first = records | "First" >> DeduplicateEvents("id", "t", 10, layout=layout, shards=1)
        return first.unique | "Second" >> DeduplicateEvents("user", "t", 20, layout=layout, shards=1)

    records = [
        {"n": n, "id": key, "user": "u", "t": t}
        for n, (key, t) in enumerate([("a", 1), ("a", 1), ("b", 9), ("c", 99)])
    ]
    result = stream_runner.stream(
        both(), [*records[:2], watermark(12), records[2], watermark(100), records[3]]
    )
    assert result.ids() == {"unique": [0, 3], "duplicates": [2]}


@pytest.mark.parametrize("mode", ["multi_threading", "multi_processing"])
def test_several_workers(layout, mode):
    flags = ["--direct_num_workers=2", f"--direct_running_mode={mode}"]
    with beam.Pipeline("FnApiRunner", argv=flags) as pipeline:
        keys = pipeline | beam.Create([f"k{n % 100}" for n in range(300)])
        out = keys | DeduplicateEvents(CONTENT, layout=layout)
        assert_that(out.unique, equal_to([f"k{n}" for n in range(100)]), label="unique")
        assert_that(out.duplicates, equal_to([f"k{n}" for n in range(100)] * 2), label="duplicates")


@pytest.mark.parametrize("runner", ["PrismRunner"], indirect=True)
def test_a_slow_bundle_is_not_split_between_two_readers_of_one_state(runner, monkeypatch):
    def slowly(pack, decode=machine.decode_pack):
        time.sleep(0.3)
        return decode(pack)

    monkeypatch.setattr(machine, "decode_pack", slowly)
    steps = [{"n": 0, "id": "a"}, watermark(100), *({"n": n, "id": "b"} for n in range(1, 8))]
    result = runner.stream(DeduplicateEvents("id", allowed_lateness=10, shards=1), steps)
    assert [len(result[name]) for name in ("unique", "duplicates", "late")] == [2, 6, 0]


def test_a_bundle_larger_than_a_pack():
    many = beam.FlatMap(lambda _: (("k", n % 40_000) for n in range(70_000)))
    result = FN_API.batch(many | DeduplicateEvents(1), [None])
    assert sorted(n for _, n in result["unique"]) == list(range(40_000))
    assert len(result["duplicates"]) == 30_000


def test_split_late(stream_runner):
    steps = [
        {"n": 0, "t": 1},
        {"n": 1, "t": 1},
        watermark(700),
        {"n": 2, "t": 690},
        {"n": 3, "t": 689},
        {"n": 4},
    ]
    result = stream_runner.stream(SplitLate(10, event_time="t"), steps)
    assert result.ids() == {"on_time": [0, 1, 2], "late": [3], "invalid": [4]}


def test_split_late_on_bounded_input(runner):
    assert dict(runner.batch(SplitLate(), [1, 1])) == {"on_time": [1, 1]}


def test_metrics_of_time(layout, prism):
    steps = [
        watermark(700),
        {"n": 0, "id": "a", "t": 688.5},
        {"n": 1, "id": "b", "t": 680},
        {"n": 2, "id": "c", "t": 700},
    ]
    transform = DeduplicateEvents("id", "t", 10, layout=layout, shards=1)
    result = Runner("PrismRunner", (f"--prism_location={prism}",)).stream(transform, steps)
    late_by = result.distribution("late_by_ms")
    assert (late_by.count, late_by.min, late_by.max) == (2, 1500, 10_000)
    assert result.gauge("watermark_ms") >= 700_000


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"key": []}, "key must be a field name"),
        ({"key": None}, "key must be a field name"),
        ({"event_time": ["a"]}, "event_time must be a field name or a function"),
        ({"allowed_lateness": "10 parsecs"}, "allowed_lateness must be seconds"),
        ({"allowed_lateness": -1}, "allowed_lateness must be from zero"),
        ({"parse": "json"}, "parse must be a function"),
        ({"event_time": "t", "time_unit": "weeks"}, "time_unit must be"),
        ({"event_time": "t", "time_format": "yyyy-MM-dd"}, "strptime format"),
        ({"event_time": "t", "timezone": "Mars/Olympus"}, "timezone must be"),
        ({"time_unit": "s"}, "give it too"),
        ({"resolution": 0}, "whole number of milliseconds"),
        ({"shards": 0}, "shards must be a whole number"),
        ({"layout": "keyed"}, 'layout must be "sharded", "by_time" or "per_key"'),
        ({"lifetime": 0}, "lifetime must be above zero"),
        ({"expiry": "sliding"}, "give a lifetime"),
        ({"ignore": ["a"]}, "use CONTENT"),
        ({"max_keys": 5, "layout": "per_key"}, "leave one of the two out"),
        ({"max_keys": 5, "shards": 6}, "at least shards"),
        ({"max_keys": 5}, "give event_time"),
    ],
)
def test_wrong_settings_fail_when_the_pipeline_is_built(settings, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        beam.Pipeline() | beam.Create([1]) | DeduplicateEvents(**{"key": "id", **settings})


def test_wrong_inputs_fail_when_the_pipeline_is_built():
    with pytest.raises(ValueError, match="give allowed_lateness"):
        beam.Pipeline() | TestStream() | DeduplicateEvents("id")
    with pytest.raises(ValueError, match="deduplicate first, then window"):
        beam.Pipeline() | beam.Create([1]) | beam.WindowInto(SlidingWindows(10, 5)) | DeduplicateEvents("id")


def test_what_would_go_wrong_in_silence_is_refused():
    with pytest.raises(ValueError, match="turn runtime_type_check off"):
        beam.Pipeline(argv=["--runtime_type_check"]) | beam.Create([1]) | DeduplicateEvents("id")
    with pytest.raises(AttributeError, match=r"pick one of the outputs \(unique"):
        beam.Pipeline() | beam.Create([1]) | DeduplicateEvents("id") | beam.Map(print)


def test_display_data_shows_the_settings():
    items = DisplayData.create_from(DeduplicateEvents("id", allowed_lateness=600)).items
    assert {"key": "['id']", "allowed_lateness": "10m"}.items() <= {i.key: i.value for i in items}.items()


def test_importing_the_package_does_not_import_beam():
    program = (
        "import sys; from dedup_transforms import StreamDeduplicator; print('apache_beam' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_run_stream_takes_any_transform():
    stamps = beam.Map(lambda x, t=beam.DoFn.TimestampParam: (x, float(t)))
    steps = ["a", watermark("1970-01-01T00:01:00Z"), watermark(60.0004), "b", TimestampedValue("c", 5)]
    assert run_stream(stamps, steps) == [("a", 0), ("b", 60), ("c", 5)]
    tagged = beam.Map(lambda n: beam.pvalue.TaggedOutput("odd", n) if n % 2 else n).with_outputs(
        "odd", main="even"
    )
    assert run_stream(tagged, [1, 2]) == {"even": [2], "odd": [1]}
    with pytest.raises(ValueError, match="can't go back"):
        run_stream(stamps, [watermark(2), watermark(1)])
    with pytest.raises(TypeError, match="steps must be a list of records and watermarks, not a dict"):
        run_stream(stamps, {"id": 1})
    with pytest.raises(ValueError, match=r"a watermark is seconds since 1970, .* not 'noon'"):
        watermark("noon")


@pytest.mark.parametrize(
    "name", ["DeduplicateEvents", "DeduplicateBatches", "DeduplicateSimilar", "KeepLatest", "SplitLate"]
)
def test_a_docstring_covers_every_argument(name):
    kind = getattr(dedup_transforms, name)
    assert re.findall(r"^    (\w+): ", inspect.getdoc(kind), re.MULTILINE) == list(
        inspect.signature(kind).parameters
    )

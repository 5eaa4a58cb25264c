"""`windowed`: each window fires once, with all its unique records, when the horizon has passed its end."""

import json
import random
from collections import defaultdict

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing import test_pipeline
from apache_beam.testing.test_stream import TestStream
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.window import (
    FixedWindows,
    GlobalWindows,
    Sessions,
    SlidingWindows,
    TimestampedValue,
)

from dedup_transforms import DeduplicateBatches, DeduplicateEvents, ReadKafka
from dedup_transforms.beam.runtime import shard_fn
from dedup_transforms.core.micros import SECOND
from dedup_transforms.testing import _test_stream, run_stream, watermark
from tests.beam.runners import Runner


def record(n, t):
    return {"id": n, "t": t}


def as_pane(group, window=beam.DoFn.WindowParam):
    return int(window.start), int(window.end), sorted(group[1])


@beam.ptransform_fn
def Panes(records, transform, windows):
    out = records | transform
    groups = out.windowed(windows) | beam.Map(lambda each: (0, each["id"])) | beam.GroupByKey()
    return {**out, "panes": groups | beam.Map(as_pane)}


def panes_of(records, windows):
    """The model."""
    if isinstance(windows, Sessions):
        sessions = []
        for each in sorted(records, key=lambda each: each["t"]):
            start, _, ids = sessions.pop() if sessions and each["t"] < sessions[-1][1] else (each["t"], 0, [])
            sessions.append((start, each["t"] + int(float(windows.gap_size)), sorted([*ids, each["id"]])))
        return sessions
    found = defaultdict(list)
    for each in records:
        for window in windows.assign(beam.window.WindowFn.AssignContext(each["t"])):
            found[int(window.start), int(window.end)].append(each["id"])
    return sorted((*window, sorted(ids)) for window, ids in found.items())


def disorder(seed):
    """Records on both sides of the horizon, some of them twice, and a watermark that creeps and leaps."""
    chance, now, steps, sent = random.Random(seed), 100, [watermark(100)], []
    for n in range(20):
        sent.append(record(n, now - chance.choice([0, 3, 17, 29, 30, 31])))
        steps += [sent[-1], chance.choice(sent)][: chance.randint(1, 2)]
        if chance.random() < 0.3:
            steps.append(watermark(now := now + chance.choice([1, 7, 20, 200])))
    return steps


WINDOWS = {"fixed": FixedWindows(20), "sliding": SlidingWindows(20, 10), "sessions": Sessions(15)}


@pytest.mark.parametrize(
    ("kind", "layout"), [*((kind, "sharded") for kind in WINDOWS), ("fixed", "per_key"), ("fixed", "by_time")]
)
def test_each_window_fires_once_with_every_unique_record(stream_runner, kind, layout, caplog):
    transform = DeduplicateEvents("id", "t", 30, shards=1, layout=layout, resolution=5)
    out = stream_runner.stream(Panes(transform, WINDOWS[kind]), disorder(seed=1))
    assert len(out["unique"]) > 12
    assert sorted(out["panes"]) == panes_of(out["unique"], WINDOWS[kind])
    assert "would drop" not in caplog.text


@pytest.mark.parametrize("windows", [FixedWindows(60), Sessions(50)])
def test_a_window_fires_as_soon_as_the_horizon_has_passed_it(stream_runner, windows):
    @beam.ptransform_fn
    def InOrder(records):
        out = records | Panes(DeduplicateEvents("id", "t", 30, shards=1), windows)
        marks = out["invalid"] | beam.Map(lambda row: row.element)
        ids = out["panes"] | beam.Map(lambda pane: pane[2]) | beam.WindowInto(GlobalWindows())
        return {"all": (marks, ids) | beam.Flatten()}

    steps = [record(1, 10), watermark(89), "before", watermark(91.001), "after"]
    order = stream_runner.stream(InOrder(), steps)["all"]
    assert order == ["before", [1], "after"]


def test_a_second_grouping_loses_nothing(stream_runner):
    @beam.ptransform_fn
    def Keys(records):
        unique = (records | DeduplicateEvents("id", "t", 30, shards=1)).windowed(FixedWindows(60))
        keys = unique | beam.Map(lambda each: each["id"]) | beam.Distinct()
        return {"sums": keys | beam.CombineGlobally(sum).without_defaults()}

    steps = [watermark(80), record(1, 55), record(2, 56), record(4, 57), watermark(500)]
    assert stream_runner.stream(Keys(), steps)["sums"] == [7]


@pytest.mark.parametrize("runner_name", ["BundleBasedDirectRunner", "DirectRunner"])
@pytest.mark.parametrize("windows", [FixedWindows(60), Sessions(50)])
def test_a_test_pipeline_that_falls_back_from_prism(runner_name, windows, tmp_path):
    options = PipelineOptions(["--streaming", f"--prism_location={tmp_path / 'absent'}"])
    with test_pipeline.TestPipeline(runner_name, options) as pipeline:
        records = pipeline | _test_stream([record(1, 10), watermark(80), record(2, 55)])
        out = records | Panes(DeduplicateEvents("id", "t", 30, shards=1), windows)
        assert_that(out["panes"], equal_to(panes_of([record(1, 10), record(2, 55)], windows)))


def test_bounded_input(runner):
    records = [record(n % 7, n % 7 * 9) for n in range(12)]
    out = runner.batch(Panes(DeduplicateEvents("id", "t"), Sessions(10)), [*records, record(7, 100)])
    assert sorted(out["panes"]) == [(0, 64, list(range(7))), (100, 110, [7])]


def test_timestamps_are_the_event_times_and_unique_keeps_its_own():
    @beam.ptransform_fn
    def Stamps(records):
        out = records | DeduplicateEvents("id", "t", 30, parse=json.loads, time_unit="ms", shards=1)
        outputs = {"first": out.windowed(FixedWindows(60)), "second": out.windowed(FixedWindows(5))}
        stamp = lambda _, at=beam.DoFn.TimestampParam: float(at)  # noqa: E731
        return {name: each | name >> beam.Map(stamp) for name, each in {**outputs, "own": out.unique}.items()}

    out = run_stream(Stamps(), [TimestampedValue(json.dumps(record(1, 1500)), 70)])
    assert out == {"first": [1.5], "second": [1.5], "own": [70]}


def test_without_event_time_the_timestamps_count():
    steps = [watermark(80), TimestampedValue({"id": 1}, 55), TimestampedValue({"id": 2}, 60)]
    out = run_stream(Panes(DeduplicateEvents("id", None, 30, shards=1), FixedWindows(60)), steps)
    assert sorted(out["panes"]) == [(0, 60, [1]), (60, 120, [2])]


def test_the_rows_of_a_batch_go_to_their_own_windows():
    def build(pipeline):
        table = pa.table({"id": [1, 2, 1], "t": pa.array([10, 70, 10], pa.timestamp("s"))})
        rows = (pipeline | beam.Create([table]) | DeduplicateBatches("id", "t")).windowed(FixedWindows(60))
        groups = rows | beam.Map(lambda row: (0, row["id"][0].as_py())) | beam.GroupByKey()
        return {"panes": groups | beam.Map(as_pane)}

    assert sorted(Runner("FnApiRunner").run(build)["panes"]) == [(0, 60, [1]), (60, 120, [2])]


def test_a_time_before_1970_is_refused_until_the_watermark_makes_it_late():
    transform, old = DeduplicateEvents("id", "t", 30, shards=1), record(1, "1969-01-01")
    with pytest.raises(ValueError, match="from before 1970"):
        run_stream(Panes(transform, FixedWindows(60)), [old])
    assert run_stream(Panes(transform, FixedWindows(60)), [watermark(0), old])["late"] == [old]


@pytest.mark.parametrize(("windows", "cause"), [(60, "must be a WindowFn"), (GlobalWindows(), "never ends")])
def test_wrong_windows_are_refused(windows, cause):
    out = beam.Pipeline(argv=[]) | TestStream() | DeduplicateEvents("id", "t", 30)
    with pytest.raises((TypeError, ValueError), match=cause):
        out.windowed(windows)


@pytest.mark.parametrize("from_kafka", [False, True])
def test_calling_it_keeps_the_stateful_steps_of_a_savepoint(from_kafka, layout):
    def stateful_steps(calls_it):
        pipeline = beam.Pipeline("FlinkRunner", PipelineOptions(["--streaming"]))
        source = ReadKafka("127.0.0.1:9", "in") if from_kafka else TestStream()
        out = pipeline | source | DeduplicateEvents("id", "t", 30, parse=ReadKafka.parse_json, layout=layout)
        if calls_it:
            out.windowed(FixedWindows(60))
        steps = pipeline.to_runner_api().components.transforms
        return {
            name: dict(step.inputs) for name, step in steps.items() if name.startswith("dedup_transforms_")
        }

    assert stateful_steps(True) == stateful_steps(False) != {}


def test_a_reshuffle_on_the_direct_runner_is_refused():
    @beam.ptransform_fn
    def Reshuffled(records):
        return (records | DeduplicateEvents("id", "t", 30)).windowed(FixedWindows(60)) | beam.Reshuffle()

    with pytest.raises(ValueError, match="would drop records that are behind"):
        run_stream(Reshuffled(), [])


def test_shards_that_linger_fire_the_windows_at_a_true_end(stream_runner, monkeypatch):
    """Any portable runner is taken for Flink."""
    monkeypatch.setattr(shard_fn, "runs_on_flink", lambda _: True)
    monkeypatch.setattr(shard_fn, "_LINGER_ON_FLINK", SECOND)
    transform = DeduplicateEvents("id", "t", 30, shards=1)
    out = stream_runner.stream(Panes(transform, FixedWindows(60)), [watermark(20), record(1, 10)])
    assert out["panes"] == [(0, 60, [1])]

"""A pipeline that would lose records around a transform is refused, and only such a one."""

from typing import NamedTuple, Optional

import apache_beam as beam
import pytest
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms import trigger
from apache_beam.transforms.window import FixedWindows, GlobalWindows, TimestampedValue

from dedup_transforms import (
    DeduplicateEvents,
    DeduplicateSimilar,
    Expression,
    KeepLatest,
    ReadKafka,
    SplitLate,
    WriteKafkaOnce,
    WriteToSql,
)
from dedup_transforms.beam.runtime.internals import is_read
from dedup_transforms.testing import run_stream, watermark

FIRST = {"id": "a b", "t": 1, "v": 1}
STEPS = {
    "late": [watermark(100), FIRST],
    "invalid": [{"t": 1}],
    "conflicts": [FIRST, {**FIRST, "v": 2}],
}


def then(transform, use):
    return "Mine" >> beam.ptransform_fn(lambda records: use(records | "Judge" >> transform))()


def stream(runner="FlinkRunner"):
    return beam.Pipeline(runner, argv=["--streaming"]) | TestStream()


def check(output):
    """What running its pipeline does first. These pipelines are never submitted."""
    for handler in output.pipeline._error_handlers:
        handler.verify_closed()


def keep(out, *names):
    for name in names:
        out[name] | f"Keep {name}" >> beam.Map(str)


@pytest.mark.parametrize("name", STEPS)
def test_the_first_record_that_nothing_keeps_raises_unless_it_is_discarded(name):
    def run(use, **discard):
        transform = DeduplicateEvents("id", "t", 10, compare="v", shards=1, **discard)
        return run_stream(then(transform, use), STEPS[name])

    with pytest.raises(Exception, match=rf"the {name} output of Mine/Judge.*discard=\['{name}'\]"):
        run(lambda out: out.unique)
    assert run(lambda out: out.unique, discard=name) == [FIRST] * (name == "conflicts")
    assert len(run(lambda out: out[name])) == 1


def test_a_small_test_may_read_only_unique():
    assert run_stream(then(DeduplicateEvents("id", "t", 10), lambda out: out.unique), [FIRST] * 2) == [FIRST]


@pytest.mark.parametrize(
    "transform",
    [
        DeduplicateEvents("id", "t"),
        KeepLatest("id", "t"),
        DeduplicateSimilar("id", "t"),
        SplitLate(event_time="t"),
    ],
)
def test_bounded_input_raises_with_the_cause(transform):
    pipeline = beam.Pipeline("FnApiRunner", argv=[])
    pipeline | beam.Create([{"id": "a b"}]) | transform
    with pytest.raises(Exception, match=r"invalid output of \w+ \(missing_time: .*'t'"):
        pipeline.run()


def test_the_error_does_not_quote_a_record_that_can_t_be_parsed():
    pipeline = beam.Pipeline("FnApiRunner", argv=[])
    pipeline | beam.Create(["hunter2"]) | DeduplicateEvents("id", parse=int)
    with pytest.raises(Exception, match=r"\(unparseable\)") as raised:
        pipeline.run()
    assert "hunter2" not in str(raised.value)


def test_a_composite_that_only_picks_an_output_keeps_no_other():
    pick = beam.ptransform_fn(lambda out: out["unique"])
    with pytest.raises(Exception, match="the late output"):
        run_stream(then(DeduplicateEvents("id", "t", 10, shards=1), lambda out: out | pick()), STEPS["late"])


@pytest.mark.parametrize("runner", ["FlinkRunner", "PortableRunner"])
@pytest.mark.parametrize(
    ("transform", "read", "unread"),
    [
        (DeduplicateEvents("id", "t", 10), [], "late or invalid"),
        (DeduplicateEvents("id", "t", 10, compare="v", discard="late"), ["invalid"], "conflicts"),
        (DeduplicateEvents("id", "t", 10, discard="late"), ["invalid"], None),
        (KeepLatest("id", "t", 10), ["late", "invalid"], "conflicts"),
        (DeduplicateSimilar("id", "t", 10), ["late"], "invalid"),
        (SplitLate(10), ["invalid"], "late"),
        (WriteToSql("sqlite:///t.db", "t", "id"), [], "failed"),
    ],
)
def test_a_stream_elsewhere_is_refused_before_it_starts(runner, transform, read, unread):
    records = stream(runner)
    keep(records | transform, *read)
    if unread is None:
        check(records)
        return
    with pytest.raises(ValueError, match=rf"nothing keeps the {unread} records of .*discard=\["):
        check(records)


def test_bounded_input_elsewhere_waits_for_a_record():
    out = beam.Pipeline("FlinkRunner", argv=[]) | beam.Create([FIRST]) | DeduplicateEvents("id")
    check(out.unique)
    assert is_read(out.invalid)


@pytest.mark.parametrize("runner", ["FlinkRunner", "PrismRunner"])
@pytest.mark.parametrize("remedy", [None, "topic", "discard", "read"])
def test_an_output_that_kafka_s_reader_feeds(runner, remedy):
    records = beam.Pipeline(runner, argv=["--streaming"]) | ReadKafka("127.0.0.1:9", "in")
    out = records | DeduplicateEvents("id", "t", 10, parse=dict, discard=["late"] * (remedy == "discard"))
    out | WriteKafkaOnce("127.0.0.1:9", "out", invalid="bad", late="late" if remedy == "topic" else None)
    keep(out, *["late"] * (remedy == "read"))
    if remedy is None:
        with pytest.raises(ValueError, match="nothing keeps the late records"):
            check(records)
    else:
        check(records)
    assert is_read(out.late) == (remedy == "read")


@pytest.mark.parametrize("discard", [["lates"], None, ["failed"]])
def test_discard_names_outputs(discard):
    with pytest.raises(ValueError, match=r"discard names outputs \(unique, "):
        DeduplicateEvents("id", discard=discard)


def windows(lateness=0, fn=None, **options):
    return beam.WindowInto(fn or FixedWindows(60), allowed_lateness=lateness, **options)


def by_count(mode=trigger.AccumulationMode.DISCARDING):
    return windows(
        0, GlobalWindows(), trigger=trigger.Repeatedly(trigger.AfterCount(9)), accumulation_mode=mode
    )


def total(records, label="Total"):
    counts = records | label >> beam.combiners.Count.Globally().without_defaults()
    return counts | f"{label} row" >> beam.Map(lambda n: {"id": 1, "n": n})


def keyed(records):
    return records | beam.WithKeys(0)


def again(records):
    return records | "Again" >> DeduplicateEvents("id", "t", 1, discard=["late", "invalid"])


@pytest.mark.parametrize(
    ("use", "is_refused"),
    [
        (lambda out: total(out.unique | windows()), True),
        (lambda out: total(out.unique | beam.Map(dict) | beam.Reshuffle() | windows(10)), True),
        (lambda out: total((out.duplicates | beam.Partition(lambda *_: 0, 2))[1] | windows()), True),
        (lambda out: total(total(out.windowed(FixedWindows(1))) | windows(), "Hours"), True),
        (lambda out: keyed(out.unique | windows()) | beam.GroupIntoBatches(9), True),
        (lambda out: out.unique | windows(), False),
        (lambda out: out.unique | windows() | beam.Reshuffle(), False),
        (lambda out: total(out.unique | windows() | "Wider" >> windows(11)), False),
        (lambda out: total(out.unique | windows(11)), False),
        (lambda out: total(out.unique | by_count()), False),
        (lambda out: total(out.windowed(FixedWindows(60))), False),
        (lambda out: total(again(out.unique).windowed(FixedWindows(60))), False),
        (lambda out: total(out.invalid | windows()), False),
    ],
)
def test_a_grouping_that_can_drop_records(use, is_refused):
    out = stream() | DeduplicateEvents("id", "t", 10)
    keep(out, "late", "invalid")
    use(out)
    if is_refused:
        with pytest.raises(ValueError, match=r"would drop records.*allowed_lateness=11 or.*out\.windowed"):
            check(out.unique)
    else:
        check(out.unique)


@pytest.mark.parametrize("allowed", [0, 31])
def test_a_total_in_the_input_s_windows_is_whole_or_refused(allowed):
    @beam.ptransform_fn
    def takings(charges):
        out = charges | windows(allowed) | DeduplicateEvents("id", allowed_lateness=30, shards=1)
        return out.unique | beam.Map(lambda charge: (0, charge["cents"])) | beam.CombinePerKey(sum)

    a, b = TimestampedValue({"id": "a", "cents": 500}, 10), TimestampedValue({"id": "b", "cents": 250}, 55)
    if allowed:
        assert sum(cents for _, cents in run_stream(takings(), [a, watermark(75), b])) == 750
        return
    with pytest.raises(ValueError, match=r"GroupByKey would drop records.*out\.windowed"):
        run_stream(takings(), [a, watermark(75), b])


@pytest.mark.parametrize(
    ("window", "discard", "is_refused"),
    [(windows(86_400), [], True), (windows(), ["late"], False), (by_count(), [], False)],
)
def test_a_grouping_of_late_records(window, discard, is_refused):
    out = stream() | DeduplicateEvents("id", "t", 10, discard=["invalid", *discard])
    total(out.late | window)
    if is_refused:
        with pytest.raises(ValueError, match="Group them in the global window"):
            check(out.late)
    else:
        check(out.late)


@pytest.mark.parametrize(
    ("kind", "output"), [(KeepLatest, "latest"), (DeduplicateSimilar, "unique"), (SplitLate, "on_time")]
)
def test_a_grouping_after_the_other_transforms(kind, output):
    transform = kind(10) if kind is SplitLate else kind("id", "t", 10)
    with pytest.raises(ValueError, match=r"Mine/Total.* would drop records.*allowed_lateness=11"):
        run_stream(then(transform, lambda out: total(out[output] | windows())), [])


def test_a_reshuffle_in_windows_on_the_runner_where_it_drops_records():
    with pytest.raises(ValueError, match="on BundleBasedDirectRunner, Mine/Reshuffle"):
        run_stream(then(SplitLate(10), lambda out: out.on_time | windows(11) | beam.Reshuffle()), [])


def test_windows_of_bounded_input_drop_nothing():
    out = beam.Pipeline("FnApiRunner", argv=[]) | beam.Create([FIRST]) | DeduplicateEvents("id")
    check(total(out.unique | windows()))


def at_the_end(**early):
    fires = trigger.AfterWatermark(**early)
    return windows(trigger=fires, accumulation_mode=trigger.AccumulationMode.DISCARDING)


@pytest.mark.parametrize(
    ("use", "order_by", "is_refused"),
    [
        (lambda records: total(records | windows(11)), None, True),
        (lambda records: total(records | windows(11)) | "Out" >> windows(0, GlobalWindows()), None, True),
        (lambda records: total(records | at_the_end(early=trigger.AfterCount(1))), None, True),
        (lambda records: total(records | by_count()), None, True),
        (lambda records: total(records | windows(11)), "n", False),
        (lambda records: total(records | windows()), None, False),
        (lambda records: total(records | at_the_end()), None, False),
        (lambda records: total(again(records).windowed(FixedWindows(60))), None, False),
        (lambda records: records | windows(11) | beam.Reshuffle(), None, False),
        (lambda records: keyed(records | by_count()) | beam.GroupByKey(), None, False),
    ],
)
def test_a_total_that_comes_twice_to_a_table_that_keeps_the_first(use, order_by, is_refused):
    rows, sink = use(stream()), "Store" >> WriteToSql("sqlite:///t.db", "t", "id", order_by=order_by)
    if is_refused:
        with pytest.raises(ValueError, match=r"GroupByKey can give several .* Store keeps .*out\.windowed"):
            rows | sink
    else:
        assert "failed" in rows | sink


class Buyer(NamedTuple):
    name: str


class Order(NamedTuple):
    id: str
    buyer: Optional[Buyer]  # noqa: UP045
    extra: dict[str, str]

    @property
    def label(self):
        return self.id


@pytest.mark.parametrize(
    ("transform", "lacking"),
    [
        (DeduplicateEvents(["id", "buyer.name", "extra.any", "label", 0, "0"]), None),
        (DeduplicateEvents("idd", parse=vars), None),
        (DeduplicateEvents("idd"), "key names the field 'idd'"),
        (DeduplicateEvents("id", compare=["buyer.nmae"]), "compare names the field 'buyer.nmae'"),
        (DeduplicateEvents(Expression("id || buyer.id")), "'buyer.id'"),
        (KeepLatest("id", order_by="id", ignore="count"), "ignore names the field 'count'"),
        (SplitLate(event_time="time"), "'time'"),
        (WriteToSql("sqlite:///t.db", "t", "id", columns={"id": str, "n": ("cents", int)}), "'cents'"),
    ],
)
def test_a_field_that_the_schema_lacks(transform, lacking):
    orders = beam.Pipeline(argv=[]) | beam.Create([Order("a", None, {})]).with_output_types(Order)
    if lacking is None:
        assert "unique" in orders | transform
        return
    with pytest.raises(
        ValueError, match=f"{lacking}, which the input's schema lacks: it has id, buyer, extra"
    ):
        orders | transform


def test_rows_have_a_schema_and_dicts_none():
    numbers = beam.Pipeline(argv=[]) | beam.Create([1])
    assert "unique" in numbers | "Dicts" >> beam.Map(lambda n: {"n": n}) | "A" >> DeduplicateEvents("id")
    with pytest.raises(ValueError, match="schema lacks"):
        numbers | "Rows" >> beam.Map(lambda n: beam.Row(n=n)) | "B" >> DeduplicateEvents("id")

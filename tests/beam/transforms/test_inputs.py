"""Inputs that could make a transform lose a record or double one: each is handled or refused."""

import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms.window import FixedWindows, IntervalWindow, TimestampedValue, WindowFn
from google.protobuf import type_pb2

from dedup_transforms import (
    CONTENT,
    DeduplicateBatches,
    DeduplicateEvents,
    DeduplicateSimilar,
    KeepLatest,
    SplitLate,
    WriteToSql,
)
from dedup_transforms.beam.runtime import packing
from tests.beam.runners import Runner

FN_API = Runner("FnApiRunner")
VALUES = ["apples are red", "", "bread is baked daily", "cheese takes years", "apples are red"]
shared = {}


def refilling(make, fill, values=VALUES):
    def emit(_):
        element = make()
        for value in values:
            fill(element, value)
            yield element

    return beam.FlatMap(emit)


def parse_into_one_dict(text):
    shared.setdefault("order", {}).update(json.loads(text))
    return shared


def set_inner(record, value):
    record["order"]["id"] = value


def set_name(record, value):
    record.name = value


def set_bytes(record, value):
    record["id"][:] = value.encode()


SOURCES = {
    "dict": (dict, lambda record, value: record.update(id=value), "id", lambda record: record["id"]),
    "nested dict": (lambda: {"order": {}}, set_inner, "order.id", lambda record: record["order"]["id"]),
    "protobuf": (type_pb2.Field, set_name, "name", lambda record: record.name),
    "object": (SimpleNamespace, set_name, "name", lambda record: record.name),
    "buffer": (lambda: {"id": bytearray()}, set_bytes, "id", lambda record: record["id"].decode()),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("by", ["field", "function", "similarity"])
def test_a_source_that_refills_one_element(source, by):
    make, fill, field, read = SOURCES[source]
    transform = {
        "field": DeduplicateEvents(field, compare=CONTENT),
        "function": DeduplicateEvents(read),
        "similarity": DeduplicateSimilar(field, label=read),
    }[by]
    out = FN_API.batch(refilling(make, fill) | transform, [None])
    assert sorted(map(read, out["unique"])) == sorted(filter(None, set(VALUES)))
    assert list(map(read, out["duplicates"])) == VALUES[:1]
    assert [read(row.element) for row in out["invalid"]] == [""]


def test_a_refilled_time():
    source = refilling(lambda: {"order": {}}, set_inner, [1, "soon", 2])
    out = FN_API.batch(source | SplitLate(event_time="order.id"), [None])
    assert [row.element["order"]["id"] for row in out["invalid"]] == ["soon"]
    assert sorted(record["order"]["id"] for record in out["on_time"]) == [1, 2]


def test_a_parser_that_refills_one_record():
    texts = [json.dumps({"id": key}) for key in "abc"]
    assert (
        sorted(FN_API.batch(DeduplicateEvents("order.id", parse=parse_into_one_dict), texts)["unique"])
        == texts
    )


class TwoWindows(FixedWindows):
    def assign(self, context):
        return [IntervalWindow(0, 10), IntervalWindow(5, 20)]

    def to_runner_api_parameter(self, context):
        return WindowFn.to_runner_api_parameter(self, context)


@pytest.mark.parametrize(
    ("kind", "elements"),
    [(DeduplicateEvents, [{"id": "a"}, {"id": None}]), (DeduplicateBatches, [pa.table({"id": ["a", None]})])],
)
def test_an_element_in_two_windows_takes_one_output_and_keeps_both(runner, monkeypatch, kind, elements):
    monkeypatch.setattr(packing, "_MOST_BYTES", 0)  # so that packs leave before the bundle's end

    def build(pipeline):
        stamped = pipeline | beam.Create(elements) | beam.Map(TimestampedValue, 7)
        out = stamped | beam.WindowInto(TwoWindows(10)) | kind("id")
        window_of = lambda _, window=beam.DoFn.WindowParam: str(window)  # noqa: E731
        return {name: output | name >> beam.Map(window_of) for name, output in out.items()}

    found = {name: sorted(windows) for name, windows in runner.run(build).items()}
    assert found == {"unique": ["[0.0, 10.0)", "[5.0, 20.0)"], "invalid": ["GlobalWindow"]}


def test_a_step_that_could_copy_an_element_for_each_window_is_refused():
    windowed = beam.Pipeline() | beam.Create([{}]) | beam.WindowInto(TwoWindows(10))
    with pytest.raises(ValueError, match="TwoWindows may put an element in several windows"):
        windowed | beam.Reshuffle() | DeduplicateEvents("id")


class Order(NamedTuple):
    id: str


class BeamSchema_1(NamedTuple):
    """As a shuffle names it."""

    id: str


class Pickled(NamedTuple):
    id: str


@dataclass
class Refund:
    id: str


beam.coders.registry.register_coder(Order, beam.coders.RowCoder)
beam.coders.registry.register_coder(Refund, beam.coders.RowCoder)


@pytest.mark.parametrize(
    ("source", "settings", "renamed"),
    [
        (beam.Map(Order), {"key": CONTENT}, "Order"),
        (beam.Map(Order), {"key": "id", "compare": CONTENT}, "Order"),
        (
            beam.Map(lambda key: (key, Order(key))).with_output_types(tuple[str, Order]),
            {"key": CONTENT},
            "Order",
        ),
        (beam.Map(lambda key: beam.Row(inner=Pickled(key))), {"key": CONTENT}, "Pickled"),
        (beam.Map(Refund), {"key": CONTENT}, "Refund"),
        (beam.Map(Order), {"key": "id"}, None),
        (beam.Map(Order), {"key": CONTENT, "parse": Order._asdict}, None),
        (beam.Map(Pickled), {"key": CONTENT}, None),
        (beam.Select(id=str), {"key": CONTENT}, None),
    ],
)
def test_the_content_of_a_class_that_a_shuffle_renames_is_refused(source, settings, renamed):
    def build(pipeline):
        made = pipeline | beam.Create(["a"]) | source
        return (made, made | beam.Reshuffle()) | beam.Flatten() | DeduplicateEvents(**settings)

    if renamed:
        with pytest.raises(ValueError, match=f"can turn a {renamed} into a class of its own"):
            FN_API.run(build)
    else:
        assert {name: len(rows) for name, rows in FN_API.run(build).items()} == {"unique": 1, "duplicates": 1}


def test_the_sink_refuses_that_content_too():
    with pytest.raises(ValueError, match="into a class of its own"):
        beam.Pipeline() | beam.Create(["a"]) | beam.Map(Order) | WriteToSql("sqlite:///a.db", "t", CONTENT)


@pytest.mark.parametrize(("settings", "span"), [({"lifetime": "1h"}, "1h"), ({"layout": "by_time"}, "1us")])
def test_a_table_that_would_drop_a_recurring_key_is_refused(settings, span):
    unique = (beam.Pipeline() | beam.Create([{}]) | DeduplicateEvents("id", "at", **settings)).unique
    with pytest.raises(ValueError, match=f'lifetime="{span}"'):
        unique | "Drops" >> WriteToSql("sqlite:///a.db", "t", "id")
    unique | "Recurs" >> WriteToSql("sqlite:///a.db", "t", "id", event_time="at", lifetime=span)
    unique | "Another key" >> WriteToSql("sqlite:///a.db", "t", ["id", "at"])


def test_a_renamed_class_is_no_conflict_of_versions():
    both = beam.FlatMap(lambda key: [Order(key), BeamSchema_1(key)])
    assert set(FN_API.batch(both | KeepLatest("id", order_by="id"), ["1"])) == {"latest", "duplicates"}


def test_the_remedy_gives_both_classes_one_content():
    both = beam.FlatMap(lambda key: [Order(key), BeamSchema_1(key)])
    assert len(FN_API.batch(both | DeduplicateEvents(CONTENT), ["a"])["unique"]) == 2
    remedied = DeduplicateEvents(CONTENT, parse=lambda record: record._asdict())
    assert len(FN_API.batch(both | remedied, ["a"])["unique"]) == 1


@pytest.mark.parametrize(("lifetime", "warns"), [("1h", True), (None, False)])
def test_a_cap_with_a_lifetime_is_warned_of(caplog, lifetime, warns):
    DeduplicateEvents("id", "t", max_keys=100, lifetime=lifetime)
    assert ("new keys too, until 1h after" in caplog.text) == warns


@pytest.mark.parametrize(
    "transform", [DeduplicateEvents("id", None, 1), DeduplicateSimilar(None, None, 1), SplitLate()]
)
def test_spark_is_refused_for_a_stream_only(transform):
    """These pipelines are built, and never run."""
    with pytest.raises(ValueError, match="SparkRunner keeps no state"):
        beam.Pipeline("SparkRunner", argv=[]) | TestStream() | transform
    assert "invalid" in beam.Pipeline("SparkRunner", argv=[]) | beam.Create([1]) | transform

"""The bulk readers must give exactly what the one-at-a-time readers do."""

import json
import random
from datetime import datetime, timezone
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from dedup_transforms import CONTENT
from dedup_transforms.beam.runtime.capture import Capture
from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.records.arrow import ArrowRows, read_rows
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.records.key_columns import encode_column
from dedup_transforms.core.records.keys import encode_content, encode_key, fingerprint
from dedup_transforms.core.records.parsed import Beside, Values
from dedup_transforms.core.rules.ledger import make_rows
from dedup_transforms.core.settings import Settings
from tests.core.records.helpers import NOW, reasons

KEY_POOLS = [
    ["a", "b", "é", "\ud800"],
    ["a", "a\0sb", "\0"],
    ["a", ""],
    ["a", " ", "\u3000\t"],
    ["a", "NULL", "-", "1.23457E+15", "7", "2024-05-01"],
    [b"a", b"\0\0", b"\xff", b"", b" \t", b"\xc2", b"NULL", bytes(16), None],
    [0, 1, -7, 2**63, 10**30],
    [1, 20, 300, 10**40],
    [{"x": "a"}, {"x": 1, "y": [2]}, {"x": {"y": 3}}, {"x.y": 4}, {"x": None}, {}, [5], None],
    ["a", 1, 1.0, True, None, b"a", [1], {"x": 1}, float("nan"), {1}],
]
TIME_POOLS = [
    [0, 5, 1_700_000_000],
    [1_700_000_000_123, 1_700_000_000_124],
    [1_700_000_000_123_456_789, 1_700_000_000_123_456_001],
    [5, 1_700_000_000_123, -3],
    [1, 2**63 + 1],
    [2**70, 2**71],
    [1.001, 1717664322.2618668, 0.0000005, 0.0000015],
    [1.7e12 + 0.4, 1.7e12 + 0.0005],
    [1.7e15 + 0.5, 1.7e15 + 1.5],
    [1.7e18, 1.71e18],
    [9_999, 19_844, 30_001],
    [19_844.0, 19_844.5],
    [638_501_616_000_000_019, 610_000_000_000_000_000],
    [6.385e17, 6.6e17],
    [1.0, float("nan"), float("inf")],
    [1_700_000_000, 1_900_000_000],
    ["2024-05-01T12:00:00.5Z", "2024-05-01T12:00:00.123456789+02:00", "1969-12-31T23:59:59.9Z"],
    ["2024-05-01 12:00", "2024-10-27 02:30", "2024-05-01", "2024-05-01T12:00Z", "2024-13-01"],
    ["2024-05-01T12:00:00Z", "1700000000", "", "soon", None, True, 7, Decimal("1.5")],
]


def one_at_a_time(settings, records):
    extractor = Extractor(settings)
    for position in range(len(records)):
        try:
            key, time, digest, version, *_ = extractor.read_one(records.record(position), NOW)
            row = make_rows(fingerprint(key), [time], [digest] if settings.rules.compares else None)[0]
            yield key, row.tolist(), version
        except BadRecord as problem:
            yield problem.reason


def in_bulk(settings, records):
    reading = Extractor(settings).read(records, NOW)
    versions = reading.versions or [b""] * len(reading.valid)
    found = zip(reading.keys, reading.rows.tolist(), versions, strict=True)
    results = dict(zip(reading.valid.tolist(), found, strict=True))
    assert sorted([*results, *reading.problems]) == list(range(len(records)))
    return [results.get(position) or reading.problems[position].reason for position in range(len(records))]


def some_settings(rng):
    key = rng.choice(["a", ["a", "b"], "a.x", "a.x.y", "a.0", CONTENT])
    more = {
        "time_unit": rng.choice([None] * 6 + ["s", "ms", "us", "ns", "days", "ticks"]),
        "timezone": rng.choice([None, "Europe/Paris"]),
        "max_future": rng.choice(["1h", None]),
        "allow_placeholders": rng.random() < 0.2,
    }
    if key is not CONTENT:
        more["compare"] = rng.choice([None, None, "b", ["b", "a.x"], CONTENT])
    if CONTENT in (key, more.get("compare")):
        more["ignore"] = rng.choice([None, "t", ["b", "a.x"]])
    if key is not CONTENT and rng.random() < 0.5:
        more |= {"keeps_latest": True, "order_by": rng.choice([None, None, "b", ["t", "b"], "b.x"])}
    elif rng.random() < 0.3:
        more["lifetime"] = "1h"
    return Settings.of(key, "t", 0, **more)


def some_records(rng):
    pools = {"a": rng.choice(KEY_POOLS), "b": rng.choice(KEY_POOLS), "t": rng.choice(TIME_POOLS)}
    return [
        {name: rng.choice(pool) for name, pool in pools.items() if rng.random() < 0.97}
        for _ in range(rng.randrange(8))
    ]


def test_columns_of_python_values():
    for seed in range(2000):
        rng = random.Random(seed)
        settings, records = some_settings(rng), Values(some_records(rng))
        assert in_bulk(settings, records) == list(one_at_a_time(settings, records)), seed


def test_json_is_read_alike_whole_and_by_its_members():
    for seed in range(800):
        rng = random.Random(seed)
        settings = some_settings(rng)
        values = [json.dumps(record, default=repr).encode() for record in some_records(rng)]
        values += rng.choices([None, b"{", b"7", b'{"a":1.000000000000000001,"b":1e400,"t":1}'], k=seed % 2)
        expected = list(one_at_a_time(settings, JsonReader().read(values)))
        assert in_bulk(settings, JsonReader(settings.fields).read(values)) == expected, seed


def test_columns_beside_the_records_are_fields_like_any_other():
    for seed in range(500):
        rng = random.Random(seed)
        settings = some_settings(rng)
        records = [{"a": None} | record for record in some_records(rng)]
        rest = Values([{name: v for name, v in record.items() if name != "a"} for record in records])
        problems = {at: BadRecord("unparseable", "") for at in range(len(records)) if rng.random() < 0.1}
        beside = Beside(rest, len(records), {"a": [record["a"] for record in records]}, problems)
        merged = Values([problems.get(at, record) for at, record in enumerate(records)])
        assert in_bulk(settings, beside) == list(one_at_a_time(settings, merged)), seed


def test_a_pipelines_elements_are_read_as_they_were_when_they_came():
    for seed in range(500):
        rng = random.Random(seed)
        settings, records, reused = some_settings(rng), some_records(rng), {}
        settings.times.max_future = None  # a capture asks the clock
        capture = Capture(settings, Extractor(settings))
        for record in records:
            reused.update(record)
            capture.add(reused)
            reused.clear()
        assert in_bulk(settings, capture) == list(one_at_a_time(settings, Values(records))), seed


def test_a_key_beside_the_value_has_the_fingerprint_of_its_text():
    columns = {"$key": [b"k", None, b"k"], "$topic": ["orders"] * 3}
    alone = Extractor(Settings.of("$key")).read(Beside(None, 3, columns), NOW)
    assert (alone.keys, reasons(alone)) == ([b"sk", b"sk"], {1: "missing_key"})
    settings = Settings.of(["$topic", "$key", "id"])
    values = JsonReader(settings.fields).read([b'{"id":1}', b'{"id":2}', b"3"])
    mixed = Extractor(settings).read(Beside(values, 3, columns), NOW)
    assert (mixed.keys, reasons(mixed)) == (
        [encode_key(["orders", "k", 1])],
        {1: "missing_key", 2: "unparseable"},
    )


@pytest.mark.parametrize(
    "more",
    [
        {"key": "meta.id"},
        {"key": ["$key", "n"]},
        {"key": "$key", "compare": "amount"},
        {"key": "n", "keeps_latest": True},
        {"key": "n", "keeps_latest": True, "order_by": "n"},
        {"key": CONTENT, "ignore": "t"},
    ],
    ids=repr,
)
def test_plain_records_are_never_read_one_at_a_time(more, monkeypatch):
    monkeypatch.delattr(Extractor, "read_one")
    settings = Settings.of(event_time="t", **more)
    value = b'{"meta":{"id":"a","tags":[]},"n":%d,"amount":1.5,"t":"2024-05-01T12:00:00Z"}'
    records = Beside(JsonReader(settings.fields).read([value % 1, value % 2]), 2, {"$key": [b"a", b"b"]})
    assert Extractor(settings).read(records, NOW).valid.tolist() == [0, 1]


def test_a_column_of_nested_values_is_encoded_as_each_is():
    scalars = [None, True, 0, -1, 2**70, 1.0, 0.1, -0.0, float("nan"), "", "a\0b", "é\ud800", "x" * 12, b" "]
    scalars += [Decimal("1.50"), UUID(int=5), MOMENT, MOMENT.date()]

    def some(rng, depth):
        if not depth or (kind := rng.random()) < 0.4:
            return rng.choice(scalars)
        if kind < 0.6:
            return [some(rng, depth - 1) for _ in range(rng.randrange(3))]
        return {name: some(rng, depth - 1) for name in rng.sample(["a", "b", "x" * 9, "é"], rng.randrange(4))}

    for seed in range(300):
        rng = random.Random(seed)
        values = [some(rng, 3) for _ in range(rng.randrange(30) if seed else 2500)]
        assert encode_column(values) == list(map(encode_content, values)), seed
    assert encode_column([{1: 0}, {True: 0}]) == [b"", b""]


MOMENT = datetime(2024, 5, 1, 12, 0, 0, 123000)
ARROW_KEYS = [
    pa.array(["a", "", None]),
    pa.array(["a", "b", "a"], pa.large_string()),
    pa.array(["a", "b", None]).dictionary_encode(),
    pa.array([2**53, 2**53 + 1, None]),
    pa.array([2**64 - 1, 0, 1], pa.uint64()),
    pa.array([1.0, 0.5, float("nan")]),
    pa.array([b"a", b"", b"\xff"]),
    pa.array([True, False, None]),
    pa.array([{"x": 1}, {"x": None}, None]),
    pa.array([Decimal("1.5"), Decimal("1.0"), None]),
    pa.array([MOMENT] * 3, pa.timestamp("ns")),
]
ARROW_TIMES = [
    pa.array([1, 2, 3], pa.int32()),
    pa.array([1_700_000_000_123_456_789, None, 3]),
    pa.array([1, 2, 2**64 - 1], pa.uint64()),
    pa.array([1.5, 2.25, None]),
    pa.array([1.5, 2.25, 3], pa.float32()),
    pa.array(["2024-05-01", "soon", None]),
    pa.array([MOMENT.date()] * 3),
    pa.array([1_700_000_000_123_456_789, -1, None], pa.timestamp("ns")),
    *(pa.array([MOMENT, None, datetime(2100, 1, 1)], pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")),
    pa.array([MOMENT.replace(tzinfo=timezone.utc)] * 3, pa.timestamp("us", "Asia/Tokyo")),
]


@pytest.mark.parametrize(
    "more",
    [
        *({"key": key} for key in ("a", ["a", "t"], "a.x", CONTENT, lambda row: row["a"])),
        {"key": "t", "compare": "a"},
        {"key": "a", "compare": "t", "keeps_latest": True},
        {"key": "t", "compare": "t", "keeps_latest": True, "order_by": "a"},
    ],
)
@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_arrow_batches(more, zone):
    settings = Settings.of(event_time="t", timezone=zone, **more)
    for key_column in ARROW_KEYS:
        for time_column in ARROW_TIMES:
            batch = pa.record_batch({"a": key_column, "t": time_column})
            expected = list(one_at_a_time(settings, Values(read_rows(batch))))
            assert in_bulk(settings, ArrowRows(batch, settings)) == expected, batch.schema

import json
import pickle
import random
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.expression import Expression
from dedup_transforms.core.records.versions import VersionReader, encode_part, time_version
from dedup_transforms.core.rules.table import DIGEST
from tests.core.records.helpers import read_values, reasons

SAMPLE = Path(__file__).parents[2] / "samples" / "versions-v1.json"
EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def encode_parts(values):
    return b"".join(map(encode_part, values))


def random_part(rng):
    """A value in one of its spellings, and its rank by Python's own order."""
    kind = rng.randrange(3)
    if kind == 0:
        digits = rng.choice([0, 1, 9, 10, 11, 101, 2**53 + 1, 10**40 - 1, 10**40]) * rng.choice([1, -1])
        text = f"{digits}e{rng.choice([-300, -2, -1, 0, 0, 1, 2, 256])}"
        exact = Fraction(text)
        spellings = [text, Decimal(text), f"{Decimal(text):f}", f" {text}\n"]
        spellings += [int(exact)] * 2 * (exact.denominator == 1) + [float(text)] * (abs(digits) < 1000)
        return rng.choice(spellings), (0, exact)
    if kind == 1:
        micros = rng.choice([-(10**16), -1, 0, 1, 255, 256, 10**6, 10**17])
        moment = (EPOCH + timedelta(microseconds=micros)).astimezone(
            timezone(timedelta(minutes=rng.choice([0, 330, -480])))
        )
        text, nanos = moment.isoformat(timespec="microseconds"), rng.choice([0, 0, 1, 500])
        spellings = [f"{text[:26]}{nanos:03}{text[26:]}"] + [moment, str(moment)] * (nanos == 0)
        return rng.choice(spellings), (1, micros * 1000 + nanos)
    text = "".join(rng.choices("\0\1\7a\xff\uffff\U00010000", k=rng.randint(1, 3)))
    return text, (2, text.encode())


@pytest.mark.parametrize("seed", range(3))
def test_bytes_compare_as_the_versions_do(seed):
    rng = random.Random(seed)
    pool = [random_part(rng) for _ in range(150)]
    drawn = [[part] for part in pool] + [[*rng.choices(pool[:9], k=rng.randint(1, 3))] for _ in range(200)]
    versions = [(encode_parts(value for value, _ in parts), [rank for _, rank in parts]) for parts in drawn]
    for (a, rank_a), (b, rank_b) in combinations(versions, 2):
        assert (a < b, a == b) == (rank_a < rank_b, rank_a == rank_b), (rank_a, rank_b)


def test_each_spelling_has_its_place():
    day = "2024-05-01"
    rising = [
        [float("-inf"), Decimal("-Infinity"), "-inf", "-Infinity"],
        [0, -0.0, "-0", "0e5", "000"],
        [0.1, "0.1", ".10", Decimal("0.1"), np.float32(0.1), np.float64(0.1)],
        [Decimal.from_float(0.1)],
        ["10", 10, 10.0, "+10.", "010", np.int8(10)],
        ["20240501"],
        [10**5000, "1" + "0" * 5000],
        [day, date(2024, 5, 1), datetime(2024, 5, 1), np.datetime64(day), "20240501T02+02"],
        [f"{day} 00:00:00,000000001z", Timestamp(seconds=1714521600, nanos=1)],
        ["2024-02-30"],
        ["info"],
        ["١"],  # noqa: RUF001
    ]
    encoded = [set(map(encode_part, equals)) for equals in rising]
    assert [len(equals) for equals in encoded] == [1] * len(rising)
    assert all(min(a) < min(b) for a, b in pairwise(encoded))
    assert time_version(np.int64(1714521600 * 10**6)) == encode_part(day)


def test_format_1_is_unchanged():
    for parts, encoded in json.loads(SAMPLE.read_text()):
        assert encode_parts(parts).hex() == encoded


@pytest.mark.parametrize(
    ("reason", "values"),
    [
        ("missing_version", [None, "", " ", "NaN", float("nan"), Decimal("sNaN"), np.datetime64("NaT")]),
        ("bad_version", [True, b"1", [1], {"a": 1}, timedelta(1), np.timedelta64(1), Decimal("1e40000")]),
        ("bad_version", [float("inf"), np.float32("inf"), Decimal("Infinity"), "inf", "+Inf", "Infinity"]),
    ],
)
def test_what_is_no_version_is_refused(reason, values):
    for value in values:
        with pytest.raises(BadRecord, match="in 'b'") as raised:
            VersionReader(["a", "b"]).read({"a": 1, "b": value})
        assert raised.value.reason == reason


def test_fields_expressions_and_functions_agree():
    record = {"s": {"file": "bin.2"}, "pos": "7"}
    for order_by in (["s.file", "pos"], Expression("[s.file, pos]"), lambda r: (r["s"]["file"], 7)):
        assert VersionReader(order_by, allows_text=True).read(record) == encode_parts(["bin.2", 7])
    for order_by, complaint in (("x", "missing"), (lambda r: r["x"], "KeyError"), (lambda r: [], "empty")):
        with pytest.raises(BadRecord, match=complaint):
            VersionReader(order_by).read(record)


def test_settings_are_checked_and_described():
    reader = pickle.loads(pickle.dumps(VersionReader(["a", Expression("b || c")])))
    assert reader.describe() == {"order_by": "['a', Expression('b || c')]", "version_format": "1"}
    for wrong in (None, [], "", [len], True):
        with pytest.raises(TypeError, match="order_by must be"):
            VersionReader(wrong)


def latest(values, **settings):
    return read_values([{"id": 1, "v": value} for value in values], "id", keeps_latest=True, **settings)


def test_text_is_a_version_only_when_asked_for():
    values = ["5", "NULL", "31/01/2024"]
    refused = latest(values, order_by="v")
    assert reasons(refused) == {1: "bad_version", 2: "bad_version"}
    assert "text_versions=True" in str(refused.problems[1])
    assert latest(values, order_by="v", text_versions=True).versions == list(map(encode_part, values))


def test_positions_in_postgresqls_log_are_ordered_by_lsn():
    positions = ["0/FFFFFF", "0/1000000", "1/0"]
    assert "lsn(v)" in str(latest(positions, order_by="v").problems[0])
    reading = latest([*positions, "soon"], order_by=Expression("lsn(v)"))
    assert reading.versions == [encode_part(number) for number in (2**24 - 1, 2**24, 2**32)]
    assert reasons(reading) == {3: "bad_version"}


@pytest.mark.parametrize("spell", [int, str, lambda nanos: f"{np.datetime64(nanos, 'ns')}Z"])
def test_a_version_that_is_the_event_time_keeps_its_nanoseconds(spell):
    times = [1_700_000_000_000_000_001, 1_700_000_000_000_000_002]
    expected = [encode_part(np.datetime64(time, "ns")) for time in times]
    assert latest(map(spell, times), event_time="v").versions == expected


def test_a_local_time_in_a_repeated_hour_is_no_version():
    values = ["2024-10-27 02:30", "2024-10-27 03:30", "2024-10-27T02:30+01:00"]
    records = [{"id": 1, "t": 0, "v": value} for value in values]
    reading = read_values(records, "id", "t", keeps_latest=True, order_by="v", timezone="Europe/Paris")
    assert reasons(reading) == {0: "bad_version"}


def test_equal_versions_are_compared_by_content_less_what_is_ignored():
    records = [{"id": 1, "v": 1, "state": state, "sent": sent} for state, sent in ("a1", "a2", "b1")]
    for ignore, kinds in ((None, 3), ("sent", 2)):
        reading = read_values(records, "id", keeps_latest=True, order_by="v", ignore=ignore)
        assert len(set(reading.rows[:, DIGEST].tolist())) == kinds

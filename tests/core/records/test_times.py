from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial

import pytest
import pytz
from apache_beam.utils.timestamp import Duration, Timestamp
from google.protobuf import timestamp_pb2

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.micros import read_duration, show_duration
from dedup_transforms.core.records.reading import EventTimeReader
from dedup_transforms.core.records.times import TimeReader
from dedup_transforms.core.rules.table import TIME
from tests.core.records.helpers import read_values, reasons

SECONDS = 1_714_564_800  # 2024-05-01T12:00:00Z
MICROS = SECONDS * 10**6


@pytest.mark.parametrize(
    "value",
    [
        *(SECONDS * 1000**power for power in range(4)),
        float(SECONDS),
        Decimal(SECONDS),
        str(SECONDS * 1000),
        f" {SECONDS}.0 ",
        "1.7145648e9",
        b"2024-05-01T12:00:00Z",
        "2024-05-01 12:00:00",
        "2024-05-01T13:00:00.000+0100",
        "2024-05-01T12:00:00.000000999Z",
        datetime(2024, 5, 1, 12),
        datetime(2024, 5, 1, 14, tzinfo=timezone(timedelta(hours=2))),
        Timestamp(SECONDS),
        timestamp_pb2.Timestamp(seconds=SECONDS, nanos=999),
    ],
    ids=repr,
)
def test_every_spelling_of_a_time(value):
    assert TimeReader().read(value) == MICROS


@pytest.mark.parametrize(
    ("number", "micros"),
    [
        (10**11 - 1, (10**11 - 1) * 10**6),
        (10**11, 10**14),
        (10**14, 10**14),
        (10**17, 10**14),
        (-5, -5_000_000),
        (1.001, 1_001_000),
        ("1.001", 1_001_000),
        (1_714_564_800_123_456_789, 1_714_564_800_123_456),
    ],
)
def test_a_number_s_size_gives_its_unit(number, micros):
    assert TimeReader().read(number) == micros


@pytest.mark.parametrize(
    "value",
    [True, float("nan"), float("inf"), "soon", "1e999", 10**400, [1], "2024-13-01", "\uff11\uff12"],
    ids=lambda v: str(v)[:12],
)
def test_what_is_no_time(value):
    with pytest.raises(BadRecord) as caught:
        TimeReader().read(value)
    assert caught.value.reason == "bad_time"


def test_a_wrong_unit_is_named():
    with pytest.raises(BadRecord, match="unit 'ms', not 's'"):
        TimeReader("s").read(SECONDS * 1000)


@pytest.mark.parametrize("zone", ["Europe/Paris", "+02:00", pytz.timezone("Europe/Paris")], ids=repr)
def test_a_zone_applies_only_to_times_without_one(zone):
    reader = TimeReader(timezone=zone)
    assert (
        reader.read("2024-05-01 14:00") == reader.read("2024-05-01T12:00Z") == reader.read(SECONDS) == MICROS
    )
    assert reader.read(date(2024, 5, 1)) == MICROS - 14 * 3600 * 10**6


def test_a_format_reads_text_and_digits():
    assert TimeReader(time_format="%d/%m/%Y %H").read("01/05/2024 12") == MICROS
    assert TimeReader(time_format="%Y%m%d%H").read(2024050112) == MICROS


def test_a_skipped_hour_is_read_with_the_offset_from_before():
    assert TimeReader(timezone="America/New_York").read("2024-03-10 02:30") == TimeReader().read(
        "2024-03-10T07:30Z"
    )


@pytest.mark.parametrize("value", ["2024-11-03 01:30", [2024, 11, 3, 1, 30], datetime(2024, 11, 3, 1, 30)])
def test_a_repeated_hour_is_judged_by_its_later_instant_and_believed_to_its_earlier(value):
    read = partial(read_values, [{"id": 1, "t": value}], "id", "t", 0, timezone="America/New_York")
    earlier, later = (TimeReader().read(f"2024-11-03T0{hour}:30Z") for hour in (5, 6))
    for reading in (read(), read(lifetime="2h")):
        assert (reading.earliest.tolist(), reading.rows[:, TIME].tolist()) == ([earlier], [later])
    assert reasons(read(lifetime="1h")) == {0: "bad_time"}
    assert reasons(read(keeps_latest=True)) == {0: "bad_version"}


def test_max_future_is_exact():
    time_reader = EventTimeReader("t", TimeReader("us"), "1h")
    assert time_reader.read_time({"t": 3600 * 10**6}, now=0) == 3600 * 10**6
    with pytest.raises(BadRecord, match="more than 1h ahead"):
        time_reader.read_time({"t": 3600 * 10**6 + 1}, now=0)


@pytest.mark.parametrize(
    "value",
    [90, 90.0, "90", "90s", "1.5m", "1m30s", "90 Seconds", "90000ms", timedelta(seconds=90), Duration(90)],
)
def test_every_spelling_of_a_duration(value):
    assert read_duration(value, "x") == 90_000_000
    assert show_duration(90_000_000) == "90s"


@pytest.mark.parametrize(
    "value", [-1, "-1s", "", "ten", "1 month", "1m30", True, None, float("nan"), float("inf"), 1e30]
)
def test_a_wrong_duration_names_its_setting(value):
    with pytest.raises(ValueError, match="allowed_lateness must be"):
        read_duration(value, "allowed_lateness")


@pytest.mark.parametrize(
    ("value", "micros"),
    [
        ({"$date": "2024-05-01T12:00:00.25Z"}, 250_000),
        ({"$date": SECONDS * 1000 + 1}, 1000),
        ({"$date": {"$numberLong": "-1000"}}, -MICROS - 10**6),
        ({"$timestamp": {"t": SECONDS, "i": 3}}, 0),
        ('ISODate("2024-05-01T12:00:00Z")', 0),
        ("2024-05-01T08:00-04:00[America/New_York]", 0),
        ("2024-05-01T12:00:00.000001Z[UTC]", 1),
        ("2024-05-01T21:00:00[Asia/Tokyo]", 0),
        ("Wed May 01 12:00:00 UTC 2024", 0),
        ("Wed May 01 17:30:00 GMT+05:30 2024", 0),
        ({"epochSecond": SECONDS, "nano": 7000}, 7),
        ({"seconds": SECONDS, "nanos": 7000}, 7),
        ([2024, 5, 1, 15, 0], 0),
        ([2024, 5, 1, 15, 0, 1, 999_999_999], 1_999_999),
        ([2024, 5, 1], -15 * 3600 * 10**6),
        ("2024-05-01 05:00:00.123456789 -0700 PDT m=+12.000000001", 123_456),
        ("2024-05-01 17:45:00 +0545 +0545", 0),
        ("Wed May 01 2024 09:00:00 GMT-0300 (Horário Padrão de Brasília)", 0),
        ("Wed, 01 May 2024 12:00:00 GMT", 0),
        (f"/Date({SECONDS}000-0700)/", 0),
        (rf"\/Date({SECONDS}005)\/", 5000),
        ("2024-05-01 14:00:00.0000010 +02:00", 1),
    ],
    ids=str,
)
def test_times_as_other_platforms_print_them(value, micros):
    assert TimeReader("ns", timezone="+03:00").read(value) == MICROS + micros


@pytest.mark.parametrize(
    "value",
    [
        "Wed May 01 12:00:00 CST 2024",
        "2024-02-30 12:00:00 +0000 UTC",
        "2024-05-01T12:00[No/Where]",
        "2024-05-01T12:00[Europe]",
        "/Date(999999999999999)/",
        {"$date": True},
        {"$date": {"$numberLong": "x"}},
        {"$date": 10**30},
        [1, 2, 3],
        [2024, 13, 1],
        [2024, 5, 1.5],
    ],
    ids=str,
)
def test_what_only_looks_like_those_forms(value):
    with pytest.raises(BadRecord) as caught:
        TimeReader().read(value)
    assert caught.value.reason == "bad_time"


def test_days_and_ticks():
    assert TimeReader("days").read(19_844.5) == TimeReader("days").read("19844.5") == MICROS
    assert TimeReader("ticks").read(638_501_616_000_000_019) == MICROS + 1
    with pytest.raises(BadRecord, match="unit 'ticks', not 'ms'"):
        TimeReader("ms").read(638_501_616_000_000_000)


@pytest.mark.parametrize(
    ("number", "remedy"),
    [
        (19_844, {"time_unit": "days"}),
        ("45413", {"time_unit": "excel"}),
        (638_501_184_000_000_000, {"time_unit": "ticks"}),
        (20240501, {"time_format": "%Y%m%d"}),
        ("202405010000", {"time_format": "%Y%m%d%H%M"}),
    ],
)
def test_with_a_lifetime_a_number_that_looks_like_another_unit_is_invalid(number, remedy):
    read = partial(read_values, [{"id": 1, "t": number}, {"id": 2, "t": number}], "id", "t", 0)
    ((setting, value),) = remedy.items()
    assert reasons(refused := read(lifetime="1h")) == {0: "bad_time", 1: "bad_time"}
    assert f'{setting}="{value}"' in str(refused.problems[0])
    assert read(lifetime="1h", **remedy).rows[0, TIME] == TimeReader().read("2024-05-01")
    assert not read().problems


def test_small_times_are_read_with_a_lifetime():
    assert not read_values([{"id": 1, "t": t} for t in (0, 5, 9_999)], "id", "t", 0, lifetime="1h").problems


def test_a_date_that_could_be_two_days_is_invalid():
    reading = read_values([{"id": 1, "t": t} for t in ("23/10/2024 10:00", "03/10/2024 10:00")], "id", "t")
    assert reading.rows[:, TIME].tolist() == [TimeReader().read("2024-10-23T10:00Z")]
    assert "time_format" in str(reading.problems[1])

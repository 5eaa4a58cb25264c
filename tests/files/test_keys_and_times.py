"""Faults that users of other tools have reported, and times as people spell them."""

import time
from datetime import datetime, timezone

import pytest

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.micros import show_time
from dedup_transforms.core.records.dates import AmbiguousDate
from dedup_transforms.core.records.times import TimeReader
from tests.files.conftest import RUNNERS, jsonl, timed, write

BY_TIME = "--key id --time t --allowed-lateness"


@pytest.mark.parametrize("runner", RUNNERS)
def test_which_keys_are_the_same(dedup, runner):
    ids = [2**53, 2**53 + 1, 10**29, 10**29 + 1, {"a": 1, "b": 2}, [1, 2], [2, 1]]
    distinct = jsonl(*({"id": key} for key in ids))
    write("a.jsonl", distinct + jsonl({"id": {"b": 2, "a": 1}}, *[{}, {"id": None}, {"id": ""}] * 2))
    result = dedup("a.jsonl --key id", runner)
    assert (result.counts, result["unique.jsonl"]) == ((7, 1, 0, 6), distinct)
    assert dedup(write("a.csv", "id\n007\n7\n") + " --key id", runner).counts == (2, 0, 0, 0)


@pytest.mark.parametrize("runner", RUNNERS)
def test_no_lateness_at_all(dedup, runner):
    write("a.jsonl", timed(("a", 5), ("b", 5), ("a", 5)))
    assert dedup(f"a.jsonl {BY_TIME} 0", runner).counts == (2, 1, 0, 0)


def test_a_record_from_the_future_makes_none_late(dedup):
    now = int(time.time())
    write("a.jsonl", timed(("a", now), ("b", now + 7200), ("c", now + 1)))
    result = dedup(f"a.jsonl {BY_TIME} 10s")
    assert (result.counts, result.invalid[0]["reason"]) == ((2, 0, 0, 1), "future_time")
    assert dedup(f"a.jsonl {BY_TIME} 10s --max-future none").counts == (3, 0, 0, 0)


@pytest.mark.parametrize("chunk_bytes", [20, 10_000])
def test_in_an_old_file_a_warning_names_the_line(dedup, sizes, chunk_bytes):
    sizes(chunk_bytes)
    start = int(time.time()) - 365 * 86400
    write("a.jsonl", timed(*((n, start + n + 1800 * (n in (3, 9))) for n in range(20))))
    [warning] = dedup(f"a.jsonl {BY_TIME} 10s").summary["warnings"]
    assert warning.startswith("a.jsonl line 4 leaps ahead")
    assert "15 records are late" in warning
    assert "--allowed-lateness 1799s" in warning


def test_the_summary_teaches_the_lateness(dedup):
    behind = {500: 1, 1500: 30, 1700: 600}
    write("a.jsonl", timed(*((n, n - 1 - behind.get(n, -1)) for n in range(1999)), (1990, 1990)))
    result = dedup(f"a.jsonl {BY_TIME} 1h")
    assert result.summary["suggested_lateness"] == {"99.9%": "8s", "100%": "10m"}
    assert [bar["records"] for bar in result.summary["out_of_order"]["histogram"]] == [
        1996,
        0,
        0,
        1,
        1,
        1,
        1,
        0,
        0,
        0,
    ]
    assert result.summary["retry_delay"]["max_seconds"] == 8
    assert "8s would keep 99.9% of the records, and --allowed-lateness 10m all" in result.said
    assert result.summary["warnings"] == []


def test_the_wrong_unit_is_named(dedup):
    write("a.jsonl", timed(("a", 1_700_000_000_000)))
    assert "suggests the time unit 'ms'" in dedup(f"a.jsonl {BY_TIME} 1s --time-unit s", status=2).said


def test_no_record_is_late_for_a_clock_change(dedup):
    times = [
        "2024-03-10 01:59",
        "2024-03-10 02:30",
        "2024-11-03 01:55",
        "3 Nov 2024 1:05",
        "2024-11-03 01:56",
    ]
    for count, first in ((2, 0), (3, 2)):
        write("a.csv", "id,t\n" + "".join(f"{at},{times[at]}\n" for at in range(first, first + count)))
        assert dedup(f"a.csv {BY_TIME} 10m --timezone America/New_York").counts == (count, 0, 0, 0)


def test_files_of_one_period_dont_make_each_other_late(dedup):
    for name, first in (("a.jsonl", 0), ("b.jsonl", 1)):
        write(name, timed(*((n, n) for n in range(first, 100, 2))))
    assert dedup(f"b.jsonl a.jsonl {BY_TIME} 0")["unique.jsonl"] == timed(*((n, n) for n in range(100)))


def test_users_text_never_drives_the_terminal(dedup):
    write("\x1b]0;a.jsonl", timed(("a", "\x1b[2J\x9b\u202e")))
    assert dedup(f"'*.jsonl' {BY_TIME} 0", status=2).said.replace("\n", "").isprintable()


def read(text):
    now = datetime(2025, 1, 5, tzinfo=timezone.utc)
    return show_time(TimeReader().read(text, int(now.timestamp()) * 10**6))


@pytest.mark.parametrize(
    "text",
    [
        "23.10.2024 18:47:29",
        "23/10/2024 18:47:29",
        "10/23/2024 6:47:29 PM",
        "10/23/24 6:47:29 p.m.",
        "2024/10/23 18:47:29",
        "2024-10-23 18:47:29 UTC",
        "2024-10-23 18:47:29,000",
        "2024-10-23 20:47:29 +0200",
        "23-Oct-24 18:47:29",
        "October 23rd, 2024 at 6:47:29 PM",
        "Wed, 23 Oct 2024 18:47:29 GMT",
        "Wed Oct 23 18:47:29 2024",
        "Oct 23 18:47:29",
        "[23/Oct/2024:11:47:29 -0700]",
        "1,729,709,249",
        "1.729.709.249,0",
        "1729709249,000",
    ],
)
def test_spellings(text):
    assert read(text) == "2024-10-23T18:47:29Z"


@pytest.mark.parametrize(
    "text", ["5 pm", "18:47", "Oct 2024", "31.02.2024", "Oct 23 2024 18:47 CST", "1.2.3", "x" * 99]
)
def test_what_would_take_a_guess_is_no_time(text):
    with pytest.raises(BadRecord, match="--time-format"):
        read(text)


def test_an_ambiguous_date_asks_for_a_format(dedup, refusal):
    assert (read("04/04/2024"), read("03.04.2024 12:00 am")) == (
        "2024-04-04T00:00:00Z",
        "2024-04-03T00:00:00Z",
    )
    with pytest.raises(AmbiguousDate):
        read("23/10/24")
    for first in ("02/04/2024", "31/03/2024"):
        write("a.csv", f"id,t\na,{first}\nb,03/04/2024\n")
        assert "--time-format" in refusal(f"a.csv {BY_TIME} 1d")
        assert dedup(f"a.csv {BY_TIME} 1d --time-format %d/%m/%Y").counts == (2, 0, 0, 0)
    stray = dedup(write("b.csv", "id,t\na,2024-04-02\nb,03/04/2024\n") + f" {BY_TIME} 1d")
    assert (stray.counts, "--time-format" in stray.said) == ((1, 0, 0, 1), True)

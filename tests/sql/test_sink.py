import contextlib
import dataclasses
import hashlib
import json
import random
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import pandas
import pytest
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.display import DisplayData
from google.protobuf import descriptor_pb2, struct_pb2, timestamp_pb2, type_pb2

from dedup_transforms import CONTENT, WriteToSql
from dedup_transforms.core.errors import SettingError
from tests.sql.steps import insert, send, sql, stored, table_at, whole_row

SAMPLE = Path(__file__).parents[1] / "samples" / "sql-sink-1.sql"


def write(elements, *args, failures=(), **settings):
    with beam.Pipeline("FnApiRunner") as pipeline:
        failed = (pipeline | beam.Create(elements, reshuffle=False) | WriteToSql(*args, **settings)).failed
        assert_that(failed | beam.Map(lambda row: (row.reason, row.element)), equal_to(list(failures)))


def test_a_key_is_written_once_across_batches_and_runs(url, table):
    write([{"id": n % 7, "n": n} for n in range(20)], url, table, key="id", batch_size=3)
    write([{"id": 1.0, "n": -1}, {"id": "1", "n": 20}], url, table, key="id")
    assert sorted(json.loads(record)["n"] for record in stored(url, table)) == [*range(7), 20]


def test_rows_follow_the_documented_format(url, table):
    line = b'{"id": "a", "at": "2024-01-01T00:00:00.000001Z"}'
    write([line], url, table, key="id", event_time="at", parse=json.loads)
    assert sql(url, f"SELECT format, key_hash, occurrence, event_time, record FROM {table}") == [
        (1, hashlib.sha256(b"sa").digest(), 0, 1_704_067_200_000_001, line)
    ]


def test_a_table_of_format_1_still_hides_its_keys(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript(SAMPLE.read_text())
    url = f"sqlite:///{tmp_path}/old.db"
    write([{"id": "a", "again": True}, {"id": "b"}], url, "events", key="id")
    assert stored(url, "events") == [b'{"id":"a"}', b'{"id":"b"}']


def test_an_unread_failure_is_an_error_unless_it_is_discarded(tmp_path):
    def run(**settings):
        with beam.Pipeline("FnApiRunner") as pipeline:
            pipeline | beam.Create([{}]) | WriteToSql(f"sqlite:///{tmp_path}/x.db", "t", "id", **settings)

    run(discard="failed")
    with pytest.raises(Exception, match="discard"):
        run()


@pytest.mark.parametrize("setting", ["key", "parse", "value", "order_by", "delete_when", "columns"])
def test_a_lost_connection_in_a_function_fails_no_record(tmp_path, monkeypatch, setting):
    monkeypatch.setattr("dedup_transforms.core.errors._PAUSES", (0, 0))
    faults = [TimeoutError(), *[ConnectionError()] * 3]

    def look_up(record):
        if faults:
            raise faults.pop()
        return record if setting == "parse" else 0

    settings = {
        "key": "id",
        "order_by": "id",
        setting: {"v": (look_up, int)} if setting == "columns" else look_up,
    }
    url = f"sqlite:///{tmp_path}/x.db"
    with pytest.raises(ConnectionError):
        send(url, "t", [{"id": 1}], **settings)
    assert send(url, "t", [{"id": 1}], **settings) == {}
    assert sql(url, "SELECT count(*) FROM t") == [(1,)]


def test_content_keys_rows_and_chosen_values(url, table):
    rows = [beam.Row(text="a\0é", attempt=1), beam.Row(text="a\0é", attempt=2), beam.Row(text="b", attempt=1)]
    write(rows, url, table, key=CONTENT, ignore=["attempt"], value=lambda row: row.text)
    assert stored(url, table) == ["a\0é".encode(), b"b"]
    write(rows[2:], url, f"w{table}", key="text")
    assert stored(url, f"w{table}") == [b'{"text":"b","attempt":1}']


def test_json_keeps_nested_names_and_refuses_what_it_cannot_hold(url, table):
    endless = {"id": 2, "v": [float("inf")]}
    write(
        [{"id": 1, "n": [beam.Row(x=1)]}, endless], url, table, key="id", failures=[("unencodable", endless)]
    )
    assert stored(url, table) == [b'{"id":1,"n":[{"x":1}]}']


class Card(NamedTuple):
    last: int


@dataclasses.dataclass
class Payment:
    id: int
    card: Card


def test_named_tuples_and_dataclasses_are_stored_by_their_fields(url, table):
    write([Payment(1, Card(42))], url, table, key="id")
    assert stored(url, table) == [b'{"id":1,"card":{"last":42}}']


def test_numpy_and_pandas_values_are_stored_exactly(url, table):
    moment = "2024-05-01T12:00:00.000000001"
    values = [np.int64(2**53 + 1), np.array([0.5]), np.datetime64(moment), pandas.Timestamp(moment)]
    write([{"id": 1, "v": values}], url, table, key="id")
    assert json.loads(*stored(url, table))["v"] == [2**53 + 1, [0.5], moment, moment]


def test_protobuf_messages_are_stored_as_their_json(url, table):
    fields = [type_pb2.Field(kind=type_pb2.Field.TYPE_BOOL, json_name="é")]
    big = descriptor_pb2.UninterpretedOption(negative_int_value=-(2**53) - 1, string_value=b"\xff")
    free = struct_pb2.Struct(fields={"x": struct_pb2.Value(bool_value=True)})
    write([type_pb2.Type(name="a", fields=fields)], url, table, key="name")
    write([type_pb2.Type(name="b", oneofs=["c"])], url, table, key="name", value=lambda kind: kind.oneofs)
    write([{"name": "c", "in": [big, free, timestamp_pb2.Timestamp(nanos=1)]}], url, table, key="name")
    exact = {"negative_int_value": "-9007199254740993", "string_value": "/w=="}
    assert [json.loads(record) for record in stored(url, table)] == [
        ["c"],
        {"name": "a", "fields": [{"kind": "TYPE_BOOL", "json_name": "é"}]},
        {"name": "c", "in": [exact, {"x": True}, "1970-01-01T00:00:00.000000001Z"]},
    ]


def test_rows_are_made_and_written_without_beam(url, table):
    program = """
import pickle, sys
from dedup_transforms.sql.writer import SqlWriter
writer = SqlWriter(*sys.argv[1:], "id", batch_size=1)
writer.check()
failed = pickle.loads(pickle.dumps(writer)).write([{"id": 1}, {}], [0, 0])
assert {index: reason for index, (reason, _) in failed.items()} == {1: "missing_key"}
assert "apache_beam" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, url, table], check=True, cwd=Path(__file__).parents[2])
    assert stored(url, table) == [b'{"id":1}']


def test_a_row_that_breaks_a_users_index_is_refused_alone(url, table):
    insert(url, table, [])
    field = (
        "json_extract(CAST(record AS TEXT), '$.v')" if "sqlite" in url else "encode(record, 'escape')::jsonb"
    )
    sql(url, f"CREATE INDEX i{table} ON {table} (({field}))")
    assert list(insert(url, table, [whole_row(b"a", 0, b"{}"), whole_row(b"b", 0, b"junk")])) == [1]
    assert stored(url, table) == [b"{}"]


def test_a_relative_path_does_not_move_with_the_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sink = table_at("sqlite:///here.db", "t")
    (tmp_path / "worker").mkdir()
    monkeypatch.chdir("worker")
    sink.insert([whole_row(b"a", 0, b"a")])
    sink.close()
    assert stored(f"sqlite:///{tmp_path}/here.db", "t") == [b"a"]


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "text").write_text("words " * 100)
    with pytest.raises(ValueError, match="not a database"):
        insert(f"sqlite:///{tmp_path}/text", "t", [])


def test_windowed_input_gives_its_timestamps(url, table):
    with beam.Pipeline("FnApiRunner") as pipeline:
        stamped = (
            pipeline | beam.Create([5, 65]) | beam.Map(lambda t: beam.window.TimestampedValue({"id": t}, t))
        )
        stamped | beam.WindowInto(beam.window.FixedWindows(60)) | WriteToSql(url, table, key="id")
    assert stored(url, table, "event_time") == [5_000_000, 65_000_000]


@pytest.mark.parametrize("name", ['x"; DROP TABLE y; --', "100% %s ?", "Größe", "a.b", "select"])
def test_a_table_name_is_text(url, name):
    for table, lifetime, kept in ((name, None, [0]), (f"{name}2", 10, [0, 50])):
        for time in (0, 50):
            assert insert(url, table, [whole_row(b"k", time, b"v")], lifetime=lifetime) == {}
        assert stored(url, table, "event_time") == kept


def test_unwritable_rows_leave_by_failed_and_the_rest_are_written(url, table):
    sql(
        url,
        f"CREATE TABLE {table} (format SMALLINT, key_hash BYTEA, occurrence BIGINT, event_time BIGINT,"
        " record BYTEA CHECK (length(record) < 20), PRIMARY KEY (key_hash, occurrence))",
    )
    long, keyless, odd = {"id": "x" * 30}, {"other": 1}, {"id": 99, "number": 1j}
    failures = [("unwritable", long), ("missing_key", keyless), ("unencodable", odd)]
    good = [{"id": n} for n in range(9)]
    write([*good[:4], long, keyless, odd, *good[4:]], url, table, key="id", failures=failures)
    assert [json.loads(record) for record in stored(url, table)] == good


def test_a_lifetime_keeps_recurrences_and_hides_another_copy_after_a_replay(url, table):
    settings = {"key": "id", "event_time": "at", "lifetime": 120}
    write([{"id": "a", "at": at} for at in (0, 150, 270)], url, table, **settings)
    write([{"id": "a", "at": at} for at in (0, 50, 100, 269, 389, -119, -120)], url, table, **settings)
    assert stored(url, table, "event_time") == [at * 1_000_000 for at in (-120, 0, 150, 270)]


def test_a_batch_keeps_the_rows_that_one_at_a_time_would(url, table):
    rng = random.Random(1)
    edge = 2**63 - 1000
    times = [*range(100), -edge, 1 - edge, edge, edge - 1]
    rows = [
        whole_row(b"%d" % rng.randrange(3), rng.choice(times) if n else -edge, b"%d" % n) for n in range(200)
    ]
    for name, span in ((table, 10), (f"w{table}", 5000)):
        kept = []
        for row in rows:
            if all(other.key != row.key or abs(other.event_time - row.event_time) >= span for other in kept):
                kept.append(row)
        for batch in (rows[:10], rows[10:]):
            assert insert(url, name, batch, lifetime=span) == {}
        assert stored(url, name) == sorted(row.values[0] for row in kept)


def test_racing_writers_keep_rows_a_lifetime_apart(url, table):
    start = threading.Barrier(4)

    def writer(offset):
        with contextlib.closing(table_at(url, table, lifetime=10)) as sink:
            for step in range(15):
                start.wait(30)
                sink.insert([whole_row(b"%d" % key, 100 * step + offset, b"%d" % key) for key in range(10)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(writer, range(4)))
    rows = sorted(sql(url, f"SELECT record, event_time FROM {table}"))
    assert len(rows) == 150
    assert all(a[0] != b[0] or b[1] - a[1] >= 10 for a, b in pairwise(rows))


def test_a_lost_connection_is_retried(postgres, table):
    with contextlib.closing(table_at(postgres.url, table)) as sink, ThreadPoolExecutor(1) as pool:
        sink.insert([whole_row(b"a", 0, b"a")])
        postgres.stop()
        writing = pool.submit(sink.insert, [whole_row(b"a", 0, b"again"), whole_row(b"b", 0, b"b")])
        postgres.start()
        assert writing.result() == {}
    assert stored(postgres.url, table) == [b"a", b"b"]


def test_a_database_that_stays_away_is_an_error_without_the_password(postgres, table):
    wrong = postgres.url.replace(postgres.password, "hunter2")
    with pytest.raises(ConnectionError, match="password authentication failed") as raised:
        insert(wrong, table, [whole_row(b"a", 0, b"a")], patience=0.2)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "columns",
    ["id INTEGER", "format SMALLINT, key_hash BYTEA, occurrence BIGINT, event_time BIGINT, record BYTEA"],
    ids=["other columns", "no unique constraint"],
)
def test_someone_elses_table_is_refused(url, table, columns):
    sql(url, f"CREATE TABLE {table} ({columns})")
    with pytest.raises(ValueError, match="can't be used as a sink of format 1"):
        insert(url, table, [])


def test_a_later_format_is_refused(url, table):
    columns = "format SMALLINT, key_hash BYTEA, occurrence BIGINT, event_time BIGINT, record BYTEA"
    sql(url, f"CREATE TABLE {table} ({columns}, PRIMARY KEY (key_hash, occurrence))")
    sql(url, f"INSERT INTO {table} VALUES (2, 'k', 0, 0, 'v')")
    with pytest.raises(ValueError, match="has format 2, not 1"):
        insert(url, table, [whole_row(b"a", 0, b"a")])


@pytest.mark.parametrize(
    ("url", "table", "complaint"),
    [
        ("mysql://me:hunter2@db/x", "t", "must start with"),
        ("postgresql://me:hunter2%zz@db/x", "t", "percent-encode"),
        ("postgresql://me:p@hunter2@db/x", "t", "percent-encode"),
        ("postgresql://me:hunter2/more@db/x", "t", "percent-encode"),
        ("sqlite:///:memory:", "t", "must name a file"),
        ("sqlite:///x.db", "", "table must be"),
        ("sqlite:///x.db", "t" * 64, "table must be"),
    ],
)
def test_wrong_settings_fail_when_the_pipeline_is_built(url, table, complaint):
    with pytest.raises(SettingError, match=complaint) as raised:
        WriteToSql(url, table, key="id")
    assert raised.value.settings == (("url",) if table == "t" else ("table",))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("wrong", [{"url": None}, {"value": "body"}, {"parse": "json"}])
def test_a_setting_of_the_wrong_type_is_named(wrong):
    with pytest.raises(TypeError, match=f"(?i){next(iter(wrong))} must be"):
        WriteToSql(**{"url": "sqlite:///x.db", "table": "t", "key": "id", **wrong})


def test_the_password_is_in_no_label_or_display_data():
    sink = WriteToSql("postgresql://me:hunter2@db/x", "events", key="id")
    shown = [sink.label, *(str(item.value) for item in DisplayData.create_from(sink).items)]
    assert "events" in shown
    assert "hunter2" not in " ".join(shown)

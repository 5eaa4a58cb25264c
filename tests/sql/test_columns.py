import argparse
import contextlib
import json
import pickle
from datetime import date, datetime, timezone
from decimal import Decimal
from uuid import UUID

import pytest

from dedup_transforms.cli.errors import UsageError
from dedup_transforms.cli.table_flags import add_table_options, table_settings
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.sql.writer import SqlWriter
from tests.sql.steps import reasons, send, sql, stored

ID = UUID(int=0xABC)
NOON = datetime(2024, 5, 1, 12, tzinfo=timezone.utc)
# For each type: a value, what SQLite and PostgreSQL give back, and values that don't fit.
TYPES = {
    int: ("-750", -750, -750, [1.5, True, 2**63, "x", 1e17, "1e9999"]),
    float: (Decimal("0.1"), 0.1, 0.1, [float("nan"), "1e999", [1]]),
    Decimal: ("12345678901234567.10", "12345678901234567.10", Decimal("12345678901234567.10"), ["NaN", {}]),
    str: ("é'%s\\{", "é'%s\\{", "é'%s\\{", ["a\0", "\ud800", 0.5, True]),
    bool: ("false", 0, False, [2, "no"]),
    bytes: (b"\0\xff", b"\0\xff", b"\0\xff", [3]),
    datetime: ("2024-05-01T14:00+02:00", "2024-05-01T12:00:00.000000Z", NOON, ["soon"]),
    date: ("2024-05-01", "2024-05-01", NOON.date(), [NOON, "2024-02-30"]),
    UUID: (ID.hex.upper(), str(ID), ID, ["abc"]),
    dict: ({"a": [Decimal("1.5")]}, '{"a":[1.5]}', {"a": [1.5]}, [float("inf")]),
}


def keyed(kind, **more):
    return {"columns": {"id": int, "v": kind}, "key_columns": ["id"], **more}


def records(*values):
    return [{"id": n, "v": value} for n, value in enumerate(values)]


@pytest.mark.parametrize("batch_size", [1, 500])
@pytest.mark.parametrize("kind", TYPES)
def test_each_type_is_stored_or_fails(url, table, kind, batch_size):
    good, on_sqlite, on_postgres, bad = TYPES[kind]
    assert send(url, table, [{"id": -1}, {"id": -2, "v": None}], **keyed(kind)) == {}
    failed = send(url, table, [*records(good, *bad), {"v": good}], **keyed(kind, batch_size=batch_size))
    assert failed == {**dict.fromkeys(range(1, len(bad) + 1), "unencodable"), len(bad) + 1: "missing_key"}
    kept = on_sqlite if "sqlite" in url else on_postgres
    assert sql(url, f"SELECT * FROM {table} ORDER BY id") == [(-2, None), (-1, None), (0, kept)]


def test_key_columns_are_the_key_however_a_value_is_spelled(url, table):
    settings = {"columns": {"a": int, "b": Decimal, "v": str}, "key_columns": ["a", "b"], "key": "v"}
    rows = [
        {"a": 1, "b": "10.0", "v": "first"},
        {"a": "1", "b": 10, "v": "again"},
        {"a": 1, "b": 1, "v": "other"},
    ]
    assert send(url, table, rows, **settings) == {}
    assert stored(url, table, "v") == ["first", "other"]


def test_without_key_columns_the_key_and_a_lifetime_hold(url, table):
    rows = [{"id": "a", "at": at} for at in (0, 5, 10)]
    assert send(url, table, rows, key="id", event_time="at", lifetime=10, columns={"at": int}) == {}
    assert stored(url, table, "at") == [0, 10]


def test_a_column_name_is_text(url, table):
    names = ['x"); --', "100% %s ?", "given", "select", "Größe"]
    settings = {"columns": dict.fromkeys(names[1:], ("v", int)) | {names[0]: ("id", int)}}
    settings |= {"key_columns": names[0], "order_by": "v", "delete_when": "gone"}
    assert send(url, table, [*records(1, 2), {"id": 1, "v": 3, "gone": True}], **settings) == {}
    assert sql(url, f"SELECT * FROM {table}") == [(1, 1, 1, 1, 0)]


@pytest.mark.parametrize("order_by", [None, "id"])
@pytest.mark.parametrize(
    ("database", "declared", "kind", "good", "bad"),
    [
        ("sqlite", "INT NOT NULL", int, 1, None),
        ("sqlite", "INT CHECK (v > 0)", int, 1, 0),
        ("sqlite", "DECIMAL(30, 2)", Decimal, 1.25, "12345678901234567.01"),
        ("sqlite", "STRING", str, "a", "007"),
        ("sqlite", "ANY", str, "a", "007"),
        ("sqlite", "JSON", str, "a", " 1e99999"),
        ("sqlite", "JSON", dict, 7, 10**30 + 1),
        ("postgres", "VARCHAR(2)", str, "ab", "ab "),
        ("postgres", "INT NOT NULL", int, 1, None),
        ("postgres", "SMALLINT", int, 1, 40000),
        ("postgres", "NUMERIC(10, 2)", Decimal, Decimal("1.250"), "1.005"),
        ("postgres", "VARCHAR(2)", str, "ab", "abc"),
        ("postgres", "d@", int, 1, None),
        ("postgres", "e@", str, "paid", "lost"),
        ("postgres", "TIMESTAMP CHECK (v > '2000-01-01')", datetime, datetime(2024, 5, 1), 0),
        ("postgres", "TIMESTAMP(0)", datetime, datetime(2024, 5, 1), "2024-05-01T00:00:00.1"),
        (
            "postgres",
            "TIMESTAMPTZ(3)",
            datetime,
            NOON.replace(microsecond=123000),
            "2024-05-01T12:00:00.1234",
        ),
    ],
)
def test_what_a_users_column_cannot_hold_fails(
    request, tmp_path, table, order_by, database, declared, kind, good, bad
):
    url = f"sqlite:///{tmp_path}/x.db"
    if database == "postgres":
        url = request.getfixturevalue("postgres").url + "?options=-ctimezone%3DAsia/Tokyo"
        sql(url, f"CREATE DOMAIN d{table} AS INT NOT NULL; CREATE TYPE e{table} AS ENUM ('paid')")
    sql(
        url,
        f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, v {declared.replace('@', table)}, n INT DEFAULT 7)",
    )
    assert send(url, table, records(bad, good), **keyed(kind, order_by=order_by)) == {0: "unwritable"}
    assert sql(url, f"SELECT * FROM {table}") == [(1, good, 7)]


def test_a_strict_table_keeps_text_in_any_column(tmp_path):
    url = f"sqlite:///{tmp_path}/x.db"
    sql(url, "CREATE TABLE t (id INT PRIMARY KEY, v ANY) STRICT, WITHOUT ROWID")
    assert send(url, "t", records("007"), **keyed(str)) == {}
    assert stored(url, "t", "v") == ["007"]


@pytest.mark.parametrize(
    ("value", "form"),
    [(19844, "days"), (45413, "excel"), (638501184000000000, "ticks"), (20240501, "%Y%m%d")],
)
def test_a_lookalike_time_needs_its_unit_or_format(tmp_path, value, form):
    url, given = f"sqlite:///{tmp_path}/x.db", {"time_format" if "%" in form else "time_unit": form}
    for settings in (
        keyed(datetime),
        keyed(datetime, event_time="id", time_unit="ms"),
        {"key": "id", "event_time": "v", "lifetime": 1},
    ):
        assert send(url, "refused" + "s" * len(settings), records(value), **settings) == {0: "bad_time"}
    flags = from_flags("--output-db=x", "--column=id:int", f"--column=v:datetime:{form}", "--key-column=id")
    for n, settings in enumerate([keyed(datetime, **given), keyed(datetime, event_time="v", **given), flags]):
        assert send(url, f"t{n}", records(value), **settings) == {}
        assert stored(url, f"t{n}", "v") == ["2024-05-01T00:00:00.000000Z"]


def test_a_local_time_that_came_twice_is_not_stored(url, table):
    times = records("2024-10-27 02:30", "2024-10-27 03:30")
    assert send(url, table, times, **keyed(datetime, timezone="Europe/Paris")) == {0: "bad_time"}
    assert stored(url, table, "id") == [1]


@pytest.mark.parametrize("settings", [{"key": "v"}, {"columns": {"v": str}, "key_columns": "v"}])
def test_a_placeholder_is_no_key_unless_allowed(url, table, settings):
    ids = records("NA", "1.23457E+15", "null", "real")
    assert send(url, table, ids, **settings) == {0: "missing_key", 1: "bad_key", 2: "missing_key"}
    assert send(url, table, ids, **settings, allow_placeholders=True) == {}
    assert sql(url, f"SELECT count(*) FROM {table}") == [(4,)]


@pytest.mark.parametrize("kind", [int, Decimal])
def test_a_rounded_id_is_no_key_as_a_number_either(url, table, kind):
    ids, settings = records("1.23457E+15", "1234570000000001"), {"columns": {"v": kind}, "key_columns": "v"}
    assert send(url, table, ids, **settings) == {0: "bad_key"}
    assert send(url, table, ids, **settings, allow_placeholders=True) == {}


def test_json_numbers_are_exact(url, table):
    long = ["1.00000000000000000001", "1.00000000000000000002"]
    lines = [b'{"v": %b}' % number.encode() for number in long]
    columns = {"v": Decimal, "whole": (lambda record: record, dict)}
    assert send(url, table, lines, parse=JsonReader().parse, columns=columns, key_columns="v") == {}
    assert list(map(str, stored(url, table, "v"))) == long
    assert [text.split(":")[1].strip(" }") for text in stored(url, table, "CAST(whole AS TEXT)")] == long


def test_an_after_trigger_that_also_refuses_an_empty_row_blames_the_row(postgres, table):
    sql(
        postgres.url,
        f"CREATE TABLE {table} (id INT UNIQUE, v INT); CREATE FUNCTION f{table}() RETURNS trigger"
        " LANGUAGE plpgsql AS $$BEGIN IF NEW.v IS NULL THEN RAISE 'no v'; END IF; RETURN NEW; END$$;"
        f" CREATE TRIGGER f AFTER INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION f{table}()",
    )
    assert send(postgres.url, table, records(None, 1), **keyed(int)) == {0: "unwritable"}


@pytest.mark.parametrize("order_by", [None, "id"])
@pytest.mark.parametrize(
    "columns",
    [
        "id INT PRIMARY KEY",
        "id INT, v TEXT",
        "id INT PRIMARY KEY, v INT",
        "id INT PRIMARY KEY, v TEXT, n INT NOT NULL",
        "id INT PRIMARY KEY, v TEXT, n INT DEFAULT 0 CHECK (n > 0)",
    ],
)
def test_a_fault_of_a_users_table_stops_the_writer(url, table, columns, order_by):
    sql(url, f"CREATE TABLE {table} ({columns})")
    with pytest.raises(ValueError, match="can't be used as a sink"):
        send(url, table, records("a", "b"), **keyed(str, order_by=order_by))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "give key, or key_columns"),
        ({"key_columns": ["id"]}, "give those too"),
        ({"key": "id", "columns": ["id"]}, "columns must be a dict"),
        ({"key": "id", "columns": {"Format": int}}, "of its own"),
        ({"key": "id", "columns": {"a": int, "A": int}}, "only by case"),
        ({"key": "id", "columns": {"": int}}, "1 to 63 bytes"),
        ({"key": "id", "delete_when": "gone"}, "needs order_by"),
        ({"key": "id", "order_by": "v", "lifetime": 1}, "order_by keeps one row"),
        ({"key": "id", "order_by": "v", "delete_when": "op == 'd'"}, "Expression"),
        (keyed(complex), "a field and a type"),
        (keyed(int, key_columns=["x"]), "must name some of columns"),
        (keyed(float, key_columns=["v"]), "make no key"),
        (keyed(int, lifetime=1), "key_columns keeps one row"),
        (keyed(int, value=str), "give value .* not both"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        SqlWriter("sqlite:///x.db", "t", **settings)


def from_flags(*flags):
    parser = argparse.ArgumentParser()
    parser.add_argument("--output-db")
    add_table_options(parser)
    return table_settings(parser.parse_args(flags))


def test_the_flags_mirror_a_table(url, table):
    assert from_flags() == {}
    flags = ["--column=id:int=after.id || before.id", "--column=paid:bool=after.state == 'a:b'"]
    flags += ["--column=log-file:TEXT", "--key-column=id", "--delete-when=op == 'd'", "--output-db=x"]
    settings = {"key": "id", "value": bytes, "parse": json.loads, "order_by": "n"} | from_flags(*flags)
    writer = SqlWriter(url, table, **settings)
    writer.check()
    changes = [
        {"n": 2, "op": "d", "before": {"id": 1}},
        {"n": 1, "after": {"id": 1}},
        {"n": 1, "after": {"id": 2, "state": "a:b"}, "log-file": "x"},
    ]
    with contextlib.closing(pickle.loads(pickle.dumps(writer))) as copy:
        assert reasons(copy, list(map(json.dumps, changes))) == {}
    assert sql(url, f"SELECT * FROM {table}") == [(2, True, "x")]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--column=id"], "must be as in"),
        (["--column=id:money=id"], "one of int"),
        (["--column=id:int="], "in --column"),
        (["--column=id:int", "--column=id:str"], "twice"),
        (["--key-column=id"], "not the name of a --column"),
        (["--delete-when=op = 'd'"], "in --delete-when"),
        (["--column=id:int", "--output-db="], "--column needs --output-db"),
    ],
)
def test_wrong_flags_are_named(flags, complaint):
    with pytest.raises(UsageError, match=complaint):
        from_flags("--output-db=x", *flags)

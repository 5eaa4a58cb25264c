import contextlib
import itertools
import json
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import UUID

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to

from dedup_transforms import WriteToSql
from dedup_transforms.sql.rows import BY_EVENT_TIME
from dedup_transforms.sql.writer import SqlWriter
from tests.sql.steps import MIRROR, change, reasons, send, sql, stored

SAMPLES = Path(__file__).parents[1] / "samples"


def mirrored(url, table):
    return dict(sql(url, f"SELECT id, cents FROM {table}"))


def test_racing_writers_with_replays_and_disorder_end_at_the_source(url, table):
    rng = random.Random(1)
    log = [change(rng.randrange(40), n, None if rng.random() < 0.3 else n) for n in range(300)]
    source = {c["id"]: c["cents"] for c in log}

    def writer(seed):
        rng = random.Random(seed)
        share = log[seed::4] + rng.choices(log, k=100)
        rng.shuffle(share)
        return send(url, table, share, **MIRROR, batch_size=(1, 7, 20, 50)[seed])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(writer, range(4))) == [{}] * 4
    assert mirrored(url, table) == {key: cents for key, cents in source.items() if cents is not None}


@pytest.mark.parametrize("batch_size", [1, 500])
def test_only_a_higher_version_wins(url, table, batch_size):
    changes = [change(1, "9", 9), change(1, "10", 10), change(1, 10.0, -1), change(1, 2, None)]
    changes += [change(2, 5, None), change(2, 4, 4), change(3, 1, 1), change(3, 2, None), change(3, 3, 3)]
    changes += [change(4, None, 1), {**change(1, 11, 1), "gone": "c"}, {**change(5, 1, 5), "gone": "false"}]
    with beam.Pipeline("FnApiRunner") as pipeline:
        sink = WriteToSql(url, table, **MIRROR, batch_size=batch_size)
        failed = (pipeline | beam.Create(changes, reshuffle=False) | sink).failed
        assert_that(
            failed | beam.Map(lambda row: row.reason),
            equal_to(["conflict", "missing_version", "bad_payload"]),
        )
    assert mirrored(url, table) == {1: 10, 3: 3, 5: 5}


def test_whole_records_are_replaced_also_in_a_table_that_had_no_versions(url, table):
    send(url, table, [{"id": n} for n in range(3)], key="id")
    settings = {"key": "id", "event_time": "at", "order_by": BY_EVENT_TIME, "delete_when": lambda r: "x" in r}
    for record in ({"id": 0, "at": 2}, {"id": 0, "at": 1}, {"id": 1, "at": 1, "x": 0}):
        assert send(url, table, [record], **settings) == {}
    assert list(map(json.loads, stored(url, table))) == [{"id": 0, "at": 2}, {"id": 2}]


def test_a_table_may_be_all_key(url, table):
    settings = MIRROR | {"columns": {"id": int}, "batch_size": 1}
    assert (
        send(url, table, [change(1, 1, 0), change(1, 2, 0), change(2, 1, 0), change(2, 2, None)], **settings)
        == {}
    )
    assert stored(url, table, "id") == [1]


def test_a_refused_row_leaves_its_version_unused(url, table):
    sql(
        url,
        f"CREATE TABLE {table} (id INT PRIMARY KEY, cents INT CHECK (cents > 0), note TEXT DEFAULT 'own')",
    )
    assert send(url, table, [change(1, 1, 1), change(1, 3, -3), change(2, 1, 1)], **MIRROR) == {
        1: "unwritable"
    }
    assert mirrored(url, table) == {1: 1, 2: 1}
    assert send(url, table, [change(1, 3, 3)], **MIRROR) == {}
    assert sql(url, f"SELECT * FROM {table} WHERE id = 1") == [(1, 3, "own")]


@pytest.mark.parametrize(("event", "cents"), [("UPDATE", 2), ("DELETE", None)])
def test_a_rule_on_the_stored_row_fails_only_its_change(url, table, event, cents):
    send(url, table, [change(1, 1, 1)], **MIRROR)
    trigger = f"CREATE TRIGGER r BEFORE {event} ON {table} FOR EACH ROW"
    if "sqlite" in url:
        sql(url, f"{trigger} BEGIN SELECT RAISE(ABORT, 'settled'); END")
    else:
        sql(
            url,
            f"CREATE FUNCTION f{table}() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'settled'; END$$",
        )
        sql(url, f"{trigger} EXECUTE FUNCTION f{table}()")
    assert send(url, table, [change(1, 2, cents), change(2, 1, 1)], **MIRROR) == {0: "unwritable"}
    assert mirrored(url, table) == {1: 1, 2: 1}


def test_a_missing_right_stops_the_writer_and_a_policy_fails_the_delete(postgres, table):
    send(postgres.url, table, [change(1, 1, 1)], **MIRROR)
    limited = f"{postgres.url}?options=-crole%3D{table}"
    sql(
        postgres.url,
        f"CREATE ROLE {table}; GRANT SELECT, INSERT ON {table}, {table}_dedup_versions TO {table}",
    )
    for right in (f"UPDATE ON {table}", f"UPDATE ON {table}_dedup_versions", f"DELETE ON {table}"):
        with pytest.raises(ValueError, match="permission denied"):
            SqlWriter(limited, table, **MIRROR).check()
        sql(postgres.url, f"GRANT {right} TO {table}")
    sql(
        postgres.url,
        f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON {table} FOR SELECT USING (true)",
    )
    assert send(limited, table, [change(1, 2, None), change(2, 2, None)], **MIRROR) == {0: "unwritable"}


def test_a_fault_of_the_side_table_stops_the_writer(url, table):
    with contextlib.closing(SqlWriter(url, table, **MIRROR)) as writer:
        assert reasons(writer, [change(1, 1, 1)]) == {}
        sql(url, f"CREATE UNIQUE INDEX i{table} ON {table}_dedup_versions (deleted) WHERE NOT deleted")
        with pytest.raises(ValueError, match="_dedup_versions"):
            reasons(writer, [change(2, 1, 1)])
    assert mirrored(url, table) == {1: 1}


@pytest.mark.parametrize("batch_size", [1, 500])
def test_an_equal_version_with_other_content_fails_and_a_replay_does_not(url, table, batch_size):
    changes = [change(1, 1, 1), change(1, 1, 2), change(1, 1, None), {**change(1, "1", 1), "sent": 2}]
    changes += [change(2, 1, None), {**change(2, 1, None), "sent": 2}, change(2, 1, 5)]
    for _ in range(2):
        failed = send(url, table, changes, **MIRROR, batch_size=batch_size)
        assert failed == dict.fromkeys([1, 2, 6], "conflict")
    assert mirrored(url, table) == {1: 1}


def test_ignore_leaves_out_what_a_resend_changes(url, table):
    lines = [
        '{"id":1,"n":1,"sent":1}',
        '{"n": 1, "sent": 1, "id": 1}',
        '{"id":1,"n":1,"sent":2}',
        '{"id":1,"n":1,"v":0}',
    ]
    settings = {"key": "id", "order_by": "n", "parse": json.loads}
    assert send(url, table, lines, **settings) == {2: "conflict", 3: "conflict"}
    assert send(url, table, lines[:1], **settings, ignore="sent") == {}
    assert send(url, f"i{table}", lines, **settings, ignore="sent") == {3: "conflict"}


def test_a_replay_is_harmless_though_a_column_changes_by_itself(url, table):
    clock = itertools.count()
    settings = MIRROR | {"columns": {"id": int, "cents": (lambda _: next(clock), int)}}
    assert send(url, table, [change(1, 1, 1)] * 3, **settings, batch_size=2) == {}
    assert mirrored(url, table) == {1: 0}


def test_text_is_a_version_only_on_request(url, table):
    changes = [change(1, "b", 2), change(1, "a", 1)]
    assert send(url, table, changes, **MIRROR) == {0: "bad_version", 1: "bad_version"}
    assert send(url, table, changes, **MIRROR, text_versions=True) == {}
    assert mirrored(url, table) == {1: 2}


def test_the_event_time_is_a_version_to_the_nanosecond_but_not_in_a_repeated_hour(url, table):
    times = ["2024-05-01T00:00:00.000000001", "2024-05-01T00:00:00.000000002", "2024-10-27T02:30:00"]
    settings = MIRROR | {"order_by": BY_EVENT_TIME, "event_time": "n", "timezone": "Europe/Paris"}
    changes = [change(1, time, n) for n, time in enumerate(times)]
    assert send(url, table, changes, **settings, batch_size=1) == {2: "bad_version"}
    assert mirrored(url, table) == {1: 1}


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"order_by": "n"}, {"order_by": "cents"}),
        ({"order_by": "n"}, {"order_by": "n", "key": "cents"}),
        ({"order_by": "n"}, {}),
        (MIRROR, MIRROR | {"order_by": None, "delete_when": None}),
        ({}, {"key": "cents"}),
        ({}, {"key": "cents", "order_by": "n"}),
        ({"lifetime": 5}, {}),
    ],
)
def test_other_settings_than_the_rows_were_written_with_are_refused(url, table, first, then):
    first, then = {"key": "id"} | first, {"key": "id"} | then
    SqlWriter(url, table, **then).check()  # With no rows, any will do.
    send(url, table, [change(1, 1, 1)], **first)
    with pytest.raises(ValueError, match="it was written with") as raised:
        SqlWriter(url, table, **then).check()
    SqlWriter(url, table, **first).check()
    sql(url, str(raised.value).rpartition(": ")[2])
    SqlWriter(url, table, **then).check()


@pytest.mark.parametrize("order_by", [None, "n"])
def test_writers_that_opened_an_empty_table_must_still_agree(url, table, order_by):
    one, same, other = (SqlWriter(url, table, key, order_by=order_by) for key in ("id", "id", "cents"))
    with contextlib.closing(one), contextlib.closing(same), contextlib.closing(other):
        for writer in (one, same, other):
            writer.table.open()
        assert reasons(one, [change(1, 1, 5)]) == {}
        with pytest.raises(ValueError, match="it was written with"):
            reasons(other, [change(1, 1, 5)])
        assert reasons(same, [change(1, 1, 5), change(2, 1, 5)]) == {}
    assert sql(url, f"SELECT count(*) FROM {table}") == [(2,)]


@pytest.mark.parametrize("loss", ["DELETE FROM", "DROP TABLE"])
def test_a_table_that_was_emptied_behind_its_versions_is_refused(url, table, loss):
    changes = [change(1, 1, 1), change(2, 2, None), change(2, 1, 1)]
    send(url, table, changes, **MIRROR)
    sql(url, f"{loss} {table}")
    with pytest.raises(ValueError, match="emptied") as raised:
        SqlWriter(url, table, **MIRROR).check()
    sql(url, str(raised.value).rpartition(": ")[2])
    assert send(url, table, changes, **MIRROR) == {}
    assert mirrored(url, table) == {1: 1}


def test_a_running_writer_sees_that_its_table_was_emptied_and_not_by_its_own_deletes(url, table):
    with contextlib.closing(SqlWriter(url, table, **MIRROR)) as writer:
        for changes in ([change(1, 1, 1)], [change(1, 2, None)], [change(1, 1, 1), change(2, 1, 1)]):
            assert reasons(writer, changes) == {}
        sql(url, f"DELETE FROM {table}")
        with pytest.raises(ValueError, match="emptied"):
            reasons(writer, [change(3, 1, 1), change(2, 1, 1)])


@pytest.mark.parametrize(
    ("database", "declared", "kind", "is_refused"),
    [
        ("sqlite", "TEXT COLLATE NOCASE PRIMARY KEY", str, True),
        ("sqlite", "TEXT, UNIQUE (id COLLATE RTRIM)", str, True),
        ("sqlite", "TEXT COLLATE NOCASE PRIMARY KEY", UUID, False),
        ("sqlite", "TEXT PRIMARY KEY", str, False),
        *(("postgres", f"{name} PRIMARY KEY", str, True) for name in ("UUID", "CHAR(8)", "CITEXT", "JSONB")),
        ("postgres", "TEXT COLLATE c@ PRIMARY KEY", str, True),
        ("postgres", "TEXT); CREATE UNIQUE INDEX ON @ (id COLLATE c@", str, True),
        ("postgres", "UUID PRIMARY KEY", UUID, False),
        ("postgres", 'TEXT COLLATE "C" PRIMARY KEY', str, False),
    ],
)
def test_a_key_column_that_merges_spellings_is_refused_under_order_by(
    request, tmp_path, table, database, declared, kind, is_refused
):
    url = f"sqlite:///{tmp_path}/x.db"
    if database == "postgres":
        url = request.getfixturevalue("postgres").url
        rule = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
        sql(url, f"CREATE EXTENSION IF NOT EXISTS citext; CREATE COLLATION c{table} ({rule})")
    sql(url, f"CREATE TABLE {table} (id {declared.replace('@', table)})")
    SqlWriter(url, table, columns={"id": kind}, key_columns="id").check()
    with pytest.raises(ValueError, match="texts as one") if is_refused else contextlib.nullcontext():
        SqlWriter(url, table, columns={"id": kind}, key_columns="id", order_by="n").check()


def test_long_names_have_side_tables_of_their_own(url, table):
    for name in (table.ljust(63, "a"), table.ljust(62, "a") + "b"):
        send(url, name, [change(1, 1, 1)], **MIRROR)
        assert mirrored(url, name) == {1: 1}


def loaded(tmp_path, sample):
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((SAMPLES / sample).read_text())
    return f"sqlite:///{tmp_path}/old.db"


def test_stored_versions_still_hold(tmp_path):
    url = loaded(tmp_path, "sql-sink-versions-1.sql")
    changes = [change(1, 9, 0), change(1, 10, 0), change(2, 9, 0), change(3, 11, 11), change(3, 11, 12)]
    assert send(url, "orders", changes, **MIRROR) == {4: "conflict"}
    assert mirrored(url, "orders") == {1: 100, 3: 11}


def test_stored_stamps_and_ages_still_hold(tmp_path):
    url = loaded(tmp_path, "sql-sink-stamps-1.sql")
    changes = [change(1, 10, 100), change(1, 10, 0), change(2, 9, 0), change(3, 9, 0), change(4, 9, 9)]
    assert send(url, "orders", changes, **MIRROR) == {1: "conflict"}
    assert mirrored(url, "orders") == {1: 100, 3: 300, 4: 9}

"""A fault that no row could avoid stops the writer. A row's own is returned, even on an empty table."""

import contextlib
import sqlite3

import apache_beam as beam
import pytest

from dedup_transforms import WriteToSql
from tests.sql.steps import insert, rows, sql, stored, table_at, whole_row

GOOD, BAD = b'{"v": 1}', b'{"w": 1000}'
JSON = "encode(record, 'escape')::jsonb"
NEW_JSON = "encode(NEW.record, 'escape')::jsonb"
SQLITE_V = "json_extract(CAST(record AS TEXT), '$.v')"
SHORT = "CHECK (length(record) < 10)"
UNUSABLE = "can't be used as a sink"


def trigger(body, when="BEFORE", each="ROW", name="f"):
    return (
        f"CREATE FUNCTION {name}@() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {body}; RETURN NEW; END$$;"
        f" CREATE TRIGGER {name} {when} INSERT ON @ FOR EACH {each} EXECUTE FUNCTION {name}@()"
    )


NEEDS_V = trigger(f"IF {NEW_JSON} -> 'v' IS NULL THEN RAISE 'no v'; END IF", name="needs")
GUARDED = "ALTER TABLE @ ENABLE ROW LEVEL SECURITY"
POLICY = f"{GUARDED}; CREATE POLICY p ON @ USING (true) WITH CHECK"
OTHER = "CREATE TABLE o@ (v INT PRIMARY KEY); GRANT ALL ON o@ TO PUBLIC"
SPENT = "CREATE SEQUENCE s@ MAXVALUE 2; SELECT setval('s@', 2); GRANT ALL ON s@ TO PUBLIC"
PAST_INT = "CREATE SEQUENCE s@ START 3000000000; GRANT ALL ON s@ TO PUBLIC"

POSTGRES_TABLE_FAULTS = {
    "spent sequence": f"{SPENT}; ALTER TABLE @ ADD n INT DEFAULT nextval('s@')",
    "spent sequence in a trigger": f"{SPENT}; " + trigger("PERFORM nextval('s@'), NEW.record"),
    "counter past its column": f"{PAST_INT}; ALTER TABLE @ ADD n INT DEFAULT nextval('s@'); {NEEDS_V}",
    "forbidden sequence": "ALTER TABLE @ ADD n SERIAL",
    "not null": "ALTER TABLE @ ADD n INT NOT NULL",
    "not null beside rules": f"ALTER TABLE @ ADD n INT NOT NULL, ADD {SHORT}; {NEEDS_V}",
    "not null domain": "CREATE DOMAIN d@ AS INT NOT NULL; ALTER TABLE @ ADD n d@",
    "check of a default": f"ALTER TABLE @ ADD n INT DEFAULT 0 CHECK (n > 0), ADD {SHORT}",
    "default without a parent": f"{OTHER}; ALTER TABLE @ ADD n INT DEFAULT 0 REFERENCES o@",
    "unique default": "ALTER TABLE @ ADD n INT DEFAULT 0 UNIQUE; INSERT INTO @ VALUES (1, '', 0, 0, '')",
    "failing default": "ALTER TABLE @ ADD n INT; ALTER TABLE @ ALTER n SET DEFAULT version()::int",
    "trigger that ignores the row": trigger("RAISE 'closed'"),
    "statement trigger": trigger("RAISE 'closed'", "AFTER", "STATEMENT"),
    "no policy": GUARDED,
    "policy that ignores the row": f"{POLICY} (current_user = 'another')",
    "revoked": "REVOKE INSERT ON @ FROM PUBLIC",
    "dropped column": "ALTER TABLE @ DROP event_time",
}
POSTGRES_ROW_FAULTS = {
    "check": f"ALTER TABLE @ ADD {SHORT}",
    "check of the whole row": "ALTER TABLE @ ADD CHECK (to_jsonb(@) ->> ('rec' || 'ord') NOT LIKE '%3030%')",
    "generated not null": "ALTER TABLE @ ADD v INT NOT NULL GENERATED ALWAYS AS"
    f" (({JSON} -> 'v')::int) STORED",
    "generated failure": "ALTER TABLE @ ADD v INT GENERATED ALWAYS AS"
    f" (coalesce({JSON} ->> 'v', '')::int) STORED",
    "generated overflow": "ALTER TABLE @ ADD w SMALLINT GENERATED ALWAYS AS"
    f" (({JSON} -> 'w')::int * 99) STORED",
    "filled by a trigger": "ALTER TABLE @ ADD v INT NOT NULL; " + trigger(f"NEW.v = {NEW_JSON} -> 'v'"),
    "filled as a whole": "ALTER TABLE @ ADD v INT NOT NULL; "
    + trigger(f"NEW = jsonb_populate_record(NEW, {NEW_JSON})"),
    "no parent": f"{OTHER}; INSERT INTO o@ VALUES (8); ALTER TABLE @ ADD v INT"
    " GENERATED ALWAYS AS (length(record)) STORED REFERENCES o@ DEFERRABLE INITIALLY DEFERRED",
    "unique index": "CREATE UNIQUE INDEX ON @ (length(record));"
    " INSERT INTO @ VALUES (1, '', 0, 0, '12345678901')",
    "raise": NEEDS_V,
    "raise after": trigger(
        "IF EXISTS (SELECT FROM @ WHERE length(record) > 9) THEN RAISE 'no'; END IF", "AFTER"
    ),
    "another table": f"{OTHER}; " + trigger(f"INSERT INTO o@ VALUES (({NEW_JSON} -> 'v')::int)"),
    "policy": f"{POLICY} (length(record) < 10)",
}
SQLITE_TABLE_FAULTS = {
    "not null": ("n INT NOT NULL,", ""),
    "not null beside rules": (f"n INT NOT NULL DEFAULT NULL {SHORT},", "CREATE INDEX i ON @ (event_time)"),
    "check of a default": ("n INT DEFAULT 0 CHECK (n > 0),", "CREATE INDEX i ON @ (event_time)"),
    "unique default": ("n INT DEFAULT 0 UNIQUE,", "INSERT INTO @ VALUES (1, '', 0, 0, '', 0)"),
    "failing default": ("n DEFAULT (json('{')),", ""),
    "trigger that ignores the row": (
        "",
        "CREATE TRIGGER r BEFORE INSERT ON @ BEGIN SELECT RAISE(ABORT, 'closed'); END",
    ),
}
SQLITE_ROW_FAULTS = {
    "check": (f"id INTEGER PRIMARY KEY NOT NULL, n INT NOT NULL DEFAULT 0 {SHORT},", ""),
    "generated not null": (f"v INT NOT NULL AS ({SQLITE_V}),", ""),
    "failing index": ("", "CREATE INDEX i ON @ (json(iif(length(record) > 9, '{', '1')))"),
    "raise": (
        "",
        "CREATE TRIGGER r BEFORE INSERT ON @ WHEN length(NEW.record) > 9"
        " BEGIN SELECT RAISE(ROLLBACK, 'database is locked'); END",
    ),
}


def cases(faults):
    return pytest.mark.parametrize("change", faults.values(), ids=faults)


@pytest.fixture
def writer(postgres, table):
    """A running writer that is no superuser, so that rights and policies apply."""
    insert(postgres.url, table, [])
    sql(postgres.url, f"CREATE ROLE {table}; GRANT SELECT, INSERT ON {table} TO PUBLIC")
    with contextlib.closing(table_at(f"{postgres.url}?options=-crole%3D{table}", table)) as sink:
        sink.insert([])
        yield sink


def sqlite_table(folder, columns, more):
    with contextlib.closing(sqlite3.connect(folder / "x.db")) as connection:
        connection.executescript(
            "CREATE TABLE t (format INT, key_hash BLOB, occurrence INT, event_time INT, record BLOB,"
            f" {columns} UNIQUE (key_hash, occurrence)); {more.replace('@', 't')}"
        )
    return f"sqlite:///{folder}/x.db"


def assert_only_the_bad_row_is_refused(sink, url):
    assert list(sink.insert(rows(BAD))) == [0]
    assert list(sink.insert(rows(BAD, GOOD, BAD))) == [0, 2]
    assert {GOOD, BAD}.intersection(stored(url, sink.name)) == {GOOD}


@cases(POSTGRES_TABLE_FAULTS)
def test_a_fault_of_a_postgres_table_stops_the_writer(postgres, writer, change):
    sql(postgres.url, change.replace("@", writer.name))
    with pytest.raises(ValueError, match=UNUSABLE):
        writer.insert(rows(GOOD))


@cases(POSTGRES_ROW_FAULTS)
def test_postgres_refuses_a_row_for_its_own_fault(postgres, writer, change):
    sql(postgres.url, change.replace("@", writer.name))
    assert_only_the_bad_row_is_refused(writer, postgres.url)


@cases(SQLITE_TABLE_FAULTS)
def test_a_fault_of_a_sqlite_table_stops_the_writer(tmp_path, change):
    with pytest.raises(ValueError, match=UNUSABLE):
        insert(sqlite_table(tmp_path, *change), "t", rows(GOOD))


@cases(SQLITE_ROW_FAULTS)
def test_sqlite_refuses_a_row_for_its_own_fault(tmp_path, change):
    url = sqlite_table(tmp_path, *change)
    with contextlib.closing(table_at(url, "t")) as sink:
        assert_only_the_bad_row_is_refused(sink, url)


def test_a_sqlite_rowid_that_comes_from_the_row_is_its_own_fault(tmp_path):
    url = f"sqlite:///{tmp_path}/x.db"
    columns = "format INT, key_hash BLOB, occurrence INT, event_time INTEGER PRIMARY KEY, record BLOB"
    sql(url, f"CREATE TABLE t ({columns}, UNIQUE (key_hash, occurrence))")
    assert list(insert(url, "t", rows(GOOD, BAD))) == [1]


def test_a_fault_of_the_table_fails_the_bundle(url, table):
    columns = "format INT, key_hash BYTEA, occurrence INT, event_time BIGINT, record BYTEA, n INT NOT NULL"
    sql(url, f"CREATE TABLE {table} ({columns}, PRIMARY KEY (key_hash, occurrence))")
    with pytest.raises(Exception, match=UNUSABLE), beam.Pipeline("FnApiRunner") as pipeline:
        pipeline | beam.Create([{"id": 1}]) | WriteToSql(url, table, key="id")


def test_a_spent_sqlite_sequence_stops_the_writer(tmp_path):
    last = f"INSERT INTO t VALUES (1, '', 0, 0, '', {2**63 - 1})"
    url = sqlite_table(tmp_path, f"n INTEGER PRIMARY KEY AUTOINCREMENT {SHORT},", last)
    with pytest.raises(ConnectionError, match="full"):
        insert(url, "t", rows(GOOD), patience=0)


def test_a_missing_partition_is_the_fault_of_what_chooses_it(postgres, table):
    columns = "format INT, key_hash BYTEA, occurrence BIGINT, event_time BIGINT, record BYTEA, n INT NOT NULL"
    sql(
        postgres.url,
        f"CREATE TABLE {table} ({columns} DEFAULT 0, PRIMARY KEY (key_hash, occurrence))"
        f" PARTITION BY RANGE (occurrence); CREATE TABLE p{table} PARTITION OF {table}"
        " FOR VALUES FROM (0) TO (10)",
    )
    both = [whole_row(b"a", 50, b"a"), whole_row(b"b", 5, b"b")]
    assert list(insert(postgres.url, table, both, lifetime=1)) == [0]
    sql(postgres.url, f"ALTER TABLE {table} ALTER n DROP DEFAULT")
    with pytest.raises(ValueError, match=UNUSABLE):
        insert(postgres.url, table, rows(b"c"))
    sql(postgres.url, f"DROP TABLE p{table}")
    with pytest.raises(ValueError, match=UNUSABLE):
        insert(postgres.url, table, rows(b"c"))


def test_a_row_that_a_view_refuses_is_refused_alone(postgres, table):
    insert(postgres.url, f"b{table}", [])
    sql(
        postgres.url,
        f"CREATE VIEW {table} AS SELECT * FROM b{table} WHERE length(record) < 10 WITH CHECK OPTION",
    )
    with contextlib.closing(table_at(postgres.url, table)) as sink:
        assert_only_the_bad_row_is_refused(sink, postgres.url)


def test_a_sqlite_file_that_cannot_be_written_fails_no_row(tmp_path):
    with contextlib.closing(table_at(f"sqlite:///{tmp_path}/events.db", "t")) as sink:
        sink.open()
        (tmp_path / "events.db").rename(tmp_path / "moved.db")
        with pytest.raises(ValueError, match="readonly"):
            sink.insert(rows(b"a"))

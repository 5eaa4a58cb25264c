"""Crashes, failovers, pools and silence, on real servers."""

import contextlib
import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from cluster.pgbouncer import find_pgbouncer, running_pgbouncer
from cluster.postgres import Postgres
from cluster.processes import HOST, wait_for
from dedup_transforms.sql.writer import SqlWriter
from tests.conftest import missing
from tests.sql.steps import MIRROR, change, insert, reasons, rows, send, sql, stored, table_at, whole_row

HANG = 20
"""Seconds after which a writer with a patience of one or two has hung."""


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, postgres):
    if request.param == "direct":
        yield postgres.url
        return
    if not find_pgbouncer():
        missing("PgBouncer is not installed")
    with running_pgbouncer(postgres) as url:
        yield url


@pytest.fixture
def background():
    with ThreadPoolExecutor(3) as pool:
        yield pool.submit


def test_acknowledged_rows_survive_a_crash(postgres, table):
    lax = f"{postgres.url}?options=-csynchronous_commit%3Doff"
    insert(postgres.url, table, [])
    # Stopped, the WAL writer can't happen to save an asynchronous commit in time.
    [(wal_writer,)] = sql(postgres.url, "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
    os.kill(wal_writer, signal.SIGSTOP)
    try:
        insert(lax, table, rows(b"ours"))
        send(lax, f"u{table}", [change(1, 1, 5)], **MIRROR)
        sql(lax, f"INSERT INTO {table} VALUES (1, '', 0, 0, 'asynchronous')")
    finally:
        postgres.crash()
        postgres.start()
    assert stored(postgres.url, table) == [b"ours"]
    assert stored(postgres.url, f"u{table}", "cents") == [5]


def test_only_a_weaker_commit_is_changed(postgres, table):
    insert(postgres.url, table, [])
    sql(postgres.url, f"ALTER TABLE {table} ADD used TEXT DEFAULT current_setting('synchronous_commit')")
    for given in ("off", "local", "remote_write", "on", "remote_apply"):
        insert(f"{postgres.url}?options=-csynchronous_commit%3D{given}", table, rows(given.encode()))
    assert stored(postgres.url, table, "used") == ["on"] * 4 + ["remote_apply"]


def test_a_replay_is_not_acknowledged_before_a_synchronous_standby_has_its_rows(postgres, table):
    def wait_for_standby(name):
        sql(postgres.url, f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
        postgres.stop()
        postgres.start()

    insert(postgres.url, table, [])
    upserts = SqlWriter(postgres.url, f"u{table}", **MIRROR)
    upserts.table._patience = 1
    send(postgres.url, f"u{table}", [change(1, 1, 5)], **MIRROR)
    wait_for_standby("absent")
    try:
        with pytest.raises(ConnectionError, match="no answer"):
            reasons(upserts, [change(1, 1, 5)])
        sql(
            f"{postgres.url}?options=-csynchronous_commit%3Dlocal",
            f"INSERT INTO {table} VALUES (1, sha256('a'), 0, 0, 'a')",
        )
        with pytest.raises(ConnectionError, match="no answer"):
            insert(postgres.url, table, rows(b"a"), patience=1)
    finally:
        wait_for_standby("")
    assert sql(postgres.url, "SELECT oid FROM pg_largeobject_metadata") == []


@pytest.mark.parametrize("suffix", ["", "_dedup_versions"])
def test_an_unlogged_table_is_refused(postgres, table, suffix, caplog):
    send(postgres.url, table, [change(1, 1, 1)], **MIRROR)
    assert "fsync is off" in caplog.text
    sql(postgres.url, f"ALTER TABLE {table}{suffix} SET UNLOGGED")
    with pytest.raises(ValueError, match=f"'{table}{suffix}', which is UNLOGGED"):
        send(postgres.url, table, [change(1, 2, 2)], **MIRROR)


def test_an_unlogged_partition_is_refused(postgres, table):
    sql(
        postgres.url,
        f"CREATE TABLE {table} (id INT PRIMARY KEY) PARTITION BY RANGE (id);"
        f" CREATE UNLOGGED TABLE p{table} PARTITION OF {table} DEFAULT",
    )
    with pytest.raises(ValueError, match="UNLOGGED"):
        send(postgres.url, table, [{"id": 1}], columns={"id": int}, key_columns="id")


@pytest.mark.parametrize("lifetime", [None, 10])
def test_writers_share_connections_and_leave_them_as_they_were(route, table, background, lifetime):
    def writer(offset):
        with contextlib.closing(table_at(route, table, lifetime)) as sink:
            for step in range(12):
                assert sink.insert([whole_row(b"%d" % (10 * step + n), offset, b"") for n in range(10)]) == {}

    for writing in [background(writer, offset) for offset in range(3)]:
        writing.result()
    assert len(stored(route, table)) == 120
    assert sql(route, "SHOW lock_timeout") == [("0",)]


def test_upserts_share_connections_and_outlast_a_restart(postgres, route, table, background):
    with contextlib.closing(SqlWriter(route, table, **MIRROR, batch_size=3)) as writer:
        other = background(
            send, route, table, [change(n % 4, n, n) for n in range(30)], **MIRROR, batch_size=2
        )
        assert reasons(writer, [change(n % 4, n, n) for n in reversed(range(40))]) == other.result() == {}
        postgres.stop()
        writing = background(reasons, writer, [change(0, 50, None), change(1, 1, 1)])
        postgres.start()
        assert writing.result() == {}
    assert stored(route, table, "cents") == [37, 38, 39]


def test_a_read_only_server_is_retried_until_it_is_promoted(postgres, route, table, background, caplog):
    with contextlib.closing(table_at(route, table)) as sink:
        sink.insert(rows(b"a"))
        postgres.restart_as_standby()
        try:
            writing = background(sink.insert, rows(b"a", b"b"))
            wait_for("a refusal", lambda: writing.done() or "read-only" in caplog.text)
        finally:
            sql(postgres.url, "SELECT pg_promote()")
        assert writing.result() == {}
    assert stored(postgres.url, table) == [b"a", b"b"]


def test_the_primary_is_found_among_several_hosts(postgres, table):
    with Postgres() as standby:
        sql(standby.url, f"ALTER ROLE dedup PASSWORD '{postgres.password}'")
        standby.url = standby.url.replace(standby.password, postgres.password)
        standby.restart_as_standby()
        insert(postgres.url.replace("@", f"@{HOST}:{standby.port},"), table, rows(b"a"), patience=0)
    assert stored(postgres.url, table) == [b"a"]


def test_a_frozen_server_does_not_hang_a_writer(postgres, route, table, background):
    with contextlib.closing(table_at(route, table, patience=1)) as sink:
        sink.insert(rows(b"a"))
        with postgres.frozen():
            for _connection in ("open", "new"):
                assert isinstance(background(sink.insert, rows(b"b")).exception(HANG), ConnectionError)
        assert sink.insert(rows(b"b")) == {}
    assert stored(postgres.url, table) == [b"a", b"b"]


def test_a_silent_connection_is_replaced_in_time(postgres, table, background):
    with contextlib.closing(table_at(f"{postgres.url}?application_name={table}", table, patience=6)) as sink:
        sink.insert([])
        [(backend,)] = sql(
            postgres.url, f"SELECT pid FROM pg_stat_activity WHERE application_name = '{table}'"
        )
        os.kill(backend, signal.SIGSTOP)
        try:
            assert background(sink.insert, rows(b"a")).result(HANG) == {}
        finally:
            os.kill(backend, signal.SIGCONT)
    assert stored(postgres.url, table) == [b"a"]


def test_a_held_lock_hangs_neither_a_writer_nor_its_backend(postgres, table, background):
    insert(postgres.url, table, [])
    with psycopg.connect(postgres.url) as holder:
        holder.execute(f"LOCK {table}")
        writing = background(insert, postgres.url, table, rows(b"a"), patience=1)
        assert isinstance(writing.exception(HANG), ConnectionError)
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
        wait_for("the backend gave up", lambda: not sql(postgres.url, waiting), HANG)


def test_a_locked_sqlite_file_is_retried(tmp_path, background, caplog):
    url = f"sqlite:///{tmp_path}/x.db"
    with contextlib.closing(sqlite3.connect(tmp_path / "x.db", isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        writing = background(insert, url, "t", rows(b"a"), patience=4)
        wait_for("a retry", lambda: writing.done() or "Trying the database again" in caplog.text)
    assert writing.result() == {}
    assert stored(url, "t") == [b"a"]

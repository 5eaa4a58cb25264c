"""Tables that the code of earlier releases has written go on catching their retries."""

import contextlib
import json
import subprocess
import sys
from decimal import Decimal

import pytest

from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.sql.rows import BY_EVENT_TIME
from dedup_transforms.sql.writer import SqlWriter
from tests.released import checkout
from tests.sql.steps import send, sql, stored

PROGRAM = """
import json, sys
from decimal import Decimal
from dedup_transforms.sql.rows import BY_EVENT_TIME
from dedup_transforms.sql.writer import SqlWriter
for name, (settings, lines) in json.loads(sys.argv[3]).items():
    writer = SqlWriter(sys.argv[1], sys.argv[2] + name, parse=json.loads, **eval(settings))
    assert not writer.write(lines, [0] * len(lines))
"""
LONG = '{"id": 1.00000000000000000001}'
# The settings, what was written, and the reasons for which today's code fails its retries.
TABLES = {
    "keys": ("dict(key='id')", [LONG, '{"id": 0.1}', '{"id": "NA"}'], {0: "bad_key", 2: "missing_key"}),
    "columns": ("dict(columns={'id': Decimal}, key_columns='id')", [LONG, '{"id": 0.1}'], {0: "bad_key"}),
    "local": (
        "dict(key='id', event_time='at', lifetime='2h', timezone='Europe/Paris')",
        ['{"id": 1, "at": "2024-10-27 02:30"}', '{"id": 1, "at": "2024-10-27 00:00"}'],
        {},
    ),
    "nanos": (
        "dict(key='id', event_time='at', order_by=BY_EVENT_TIME)",
        ['{"id": 1, "at": 1714564800000000999}', '{"id": 1, "at": 1714564800000000001}'],
        {},
    ),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return checkout(tmp_path_factory.mktemp("release"), "0.2.0")


def test_retries_change_nothing(url, table, release):
    written = json.dumps({name: case[:2] for name, case in TABLES.items()})
    subprocess.run([sys.executable, "-c", PROGRAM, url, table, written], check=True, cwd=release)
    names = {"Decimal": Decimal, "BY_EVENT_TIME": BY_EVENT_TIME}
    for name, (settings, lines, failed) in TABLES.items():
        before = sql(url, f"SELECT * FROM {table}{name}")
        for _ in range(2):
            given = eval(settings, names) | {"parse": JsonReader().parse}
            assert send(url, table + name, list(map(str.encode, lines)), **given) == failed
        assert sql(url, f"SELECT * FROM {table}{name}") == before


def test_a_table_of_the_first_release_hides_its_keys(url, table, tmp_path):
    records = [{"id": 1, "at": 1714564800}, {"id": "é", "at": "2024-05-01 12:00"}, {"id": 0.1, "at": 0}]
    settings = {"key": "id", "event_time": "at", "lifetime": "1h"}
    program = (
        "import apache_beam as beam, dedup_transforms as old\n"
        "with beam.Pipeline('FnApiRunner') as pipeline:\n"
        f"    pipeline | beam.Create({records!a}) | old.WriteToSql({url!r}, {table!r}, **{settings})"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=checkout(tmp_path / "old", "0.1.0"))
    before = sql(url, f"SELECT * FROM {table}")
    assert len(before) == 3
    assert send(url, table, [*records, {"id": 1, "at": 1714568400}], **settings) == {}
    assert sql(url, f"SELECT * FROM {table} WHERE event_time <> 1714568400000000") == before
    assert sql(url, f"SELECT count(*) FROM {table}") == [(4,)]


def test_a_text_version_that_was_stored_hides_no_change_in_silence(url, table, release):
    written = {"": ("dict(key='id', order_by='n')", ['{"id": 1, "n": "NULL"}', '{"id": 2, "n": 5}'])}
    subprocess.run([sys.executable, "-c", PROGRAM, url, table, json.dumps(written)], check=True, cwd=release)
    changes, settings = [{"id": 1, "n": 6}, {"id": 2, "n": 4}], {"key": "id", "order_by": "n"}
    assert send(url, table, changes, **settings) == {0: "bad_version"}
    assert send(url, table, changes, **settings, text_versions=True) == {}


def test_a_table_that_had_exact_numbers_says_how_to_go_on_with_them(url, table, release):
    program = (
        "from dedup_transforms.kafka.records import parse_exact_json\n"
        "from types import SimpleNamespace\n"
        "parse = lambda value: parse_exact_json(SimpleNamespace(value=value))\n"
        "from dedup_transforms.sql.writer import SqlWriter\n"
        f"assert not SqlWriter({url!r}, {table!r}, 'id', parse=parse).write([{LONG.encode()}], [0])"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=release)
    lines, settings = [LONG.encode(), b'{"id": 1.00000000000000000002}'], {"parse": JsonReader().parse}
    with contextlib.closing(SqlWriter(url, table, "id", **settings)) as writer:
        _, error = writer.write(lines, [0, 0])[0]
    sql(url, str(error).rpartition(": ")[2].replace("<table>", table))
    assert send(url, table, lines, key="id", **settings) == {}
    assert stored(url, table) == lines


def test_a_writer_with_no_right_to_the_side_table_still_inserts(postgres, table):
    send(postgres.url, table, [{"id": 1}], key="id")
    sql(postgres.url, f"CREATE ROLE {table}; GRANT SELECT, INSERT ON {table} TO {table}")
    limited = f"{postgres.url}?options=-crole%3D{table}"
    assert send(limited, table, [{"id": 1}, {"id": 2}], key="id") == {}
    sql(postgres.url, f"DROP TABLE {table}_dedup_versions; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    assert send(limited, table, [{"id": 2}, {"id": 3}], key="id") == {}
    assert sql(postgres.url, f"SELECT count(*) FROM {table}") == [(3,)]

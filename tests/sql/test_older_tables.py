"""Tables that the code of earlier releases has written go on catching their retries."""

import json
import subprocess
import sys
from decimal import Decimal

import pytest

from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.sql.rows import BY_EVENT_TIME
from tests.released import checkout
from tests.sql.steps import send, sql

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


def test_a_writer_with_no_right_to_the_side_table_still_inserts(postgres, table):
    send(postgres.url, table, [{"id": 1}], key="id")
    sql(postgres.url, f"CREATE ROLE {table}; GRANT SELECT, INSERT ON {table} TO {table}")
    limited = f"{postgres.url}?options=-crole%3D{table}"
    assert send(limited, table, [{"id": 1}, {"id": 2}], key="id") == {}
    sql(postgres.url, f"DROP TABLE {table}_dedup_versions; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    assert send(limited, table, [{"id": 2}, {"id": 3}], key="id") == {}
    assert sql(postgres.url, f"SELECT count(*) FROM {table}") == [(3,)]

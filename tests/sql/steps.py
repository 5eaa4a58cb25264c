import contextlib
import sqlite3

import psycopg

from dedup_transforms.sql.rows import SinkRow
from dedup_transforms.sql.writer import SqlWriter


def table_at(url, name, lifetime=None, patience=60):
    """A table of whole records. The lifetime is in microseconds."""
    table = SqlWriter(url, name, "id", lifetime=lifetime and f"{lifetime}us").table
    table._patience = patience
    return table


def whole_row(key, time, record):
    return SinkRow(key, time, (record,))


def sql(url, statement):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        connection = psycopg.connect(url, autocommit=True)
    with contextlib.closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def stored(url, table, column="record"):
    quoted = table.replace('"', '""')
    return sorted(value for (value,) in sql(url, f'SELECT {column} FROM "{quoted}"'))


def insert(url, table, rows, **settings):
    with contextlib.closing(table_at(url, table, **settings)) as sink:
        return sink.insert(rows)


def rows(*records):
    return [whole_row(record, 0, record) for record in records]


def send(url, table, elements, **settings):
    """Returns the reasons of the elements that failed, by index."""
    with contextlib.closing(SqlWriter(url, table, **settings)) as writer:
        return reasons(writer, elements)


def reasons(writer, elements):
    return {index: reason for index, (reason, _) in writer.write(elements, [0] * len(elements)).items()}


MIRROR = {"columns": {"id": int, "cents": int}, "key_columns": ["id"], "order_by": "n", "delete_when": "gone"}


def change(key, version, cents):
    """With no cents, a delete."""
    return {"id": key, "n": version, "cents": cents, "gone": cents is None}

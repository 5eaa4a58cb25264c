"""PostgreSQL's types for typed columns, and which of a user's own can stand in for them."""

from collections.abc import Mapping
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any, Final
from uuid import UUID

import psycopg

from dedup_transforms.sql.database import Slot, quoted, unsuitable

TYPES: Final[dict[type, str]] = {
    bytes: "BYTEA",
    int: "BIGINT",
    float: "DOUBLE PRECISION",
    Decimal: "NUMERIC",
    str: "TEXT",
    bool: "BOOLEAN",
    datetime: "TIMESTAMPTZ",
    date: "DATE",
    UUID: "UUID",
    dict: "JSONB",
}
# PostgreSQL would assign to more types than these, but by rounding, or by the session's time zone.
_SUITED: Final[dict[type, tuple[str, ...]]] = {
    bytes: ("bytea",),
    int: ("int2", "int4", "int8", "numeric"),
    float: ("float4", "float8"),
    Decimal: ("numeric",),
    str: ("text", "varchar", "bpchar", "citext"),
    bool: ("bool",),
    datetime: ("timestamptz", "timestamp"),
    date: ("date",),
    UUID: ("uuid", "text", "varchar", "bpchar"),
    dict: ("jsonb", "json", "text"),
}
_READ_FROM_TEXT: Final = ("uuid", "json", "jsonb", "inet", "cidr")
_MERGING_SPELLINGS: Final = ("uuid", "citext", "bpchar", "inet", "cidr", "jsonb")

_BASE_TYPES: Final = """
WITH RECURSIVE chain (name, id, modifier) AS (
    SELECT attname, atttypid, atttypmod FROM pg_attribute WHERE attrelid = %(table)s::regclass AND attnum > 0
    UNION ALL SELECT name, typbasetype, typtypmod FROM chain JOIN pg_type ON oid = id WHERE typtype = 'd'
)
SELECT name, typname, format_type(id, NULL), typtype = 'e', modifier, EXISTS (
    SELECT FROM pg_attribute JOIN pg_index ON indrelid = attrelid AND indisunique,
        unnest(indkey::int2[], indcollation::oid[]) AS part (number, rule), pg_collation
    WHERE (attrelid, attname, attnum) = (%(table)s::regclass, name, number)
        AND pg_collation.oid IN (rule, attcollation) AND NOT collisdeterministic)
FROM chain JOIN pg_type ON oid = id WHERE typtype <> 'd'
"""


def slots(connection: psycopg.Connection[Any], table: str, columns: Mapping[str, type]) -> dict[str, Slot]:
    types = {name: rest for name, *rest in connection.execute(_BASE_TYPES, {"table": quoted(table)})}
    found = {}
    for name, kind in columns.items():
        base, spelled, is_enum, modifier, is_collated = types.get(name, (None, None, False, -1, False))
        is_parsed = kind is str and (is_enum or base in _READ_FROM_TEXT)
        if base not in _SUITED[kind] and not is_parsed:
            raise unsuitable(name, kind, spelled)
        if kind is str:
            # Spaces past a VARCHAR's length are cut off in silence.
            fits = partial(_is_no_longer, modifier - 4) if base == "varchar" and modifier >= 0 else None
            found[name] = Slot(f"::{spelled}" * is_parsed, fits, is_collated or base in _MERGING_SPELLINGS)
        elif kind is datetime:
            cast = " AT TIME ZONE 'UTC'" if base == "timestamp" else ""
            found[name] = Slot(cast, partial(_has_no_more_digits, modifier) if modifier >= 0 else None)
        elif base == "numeric" and modifier >= 0:
            scale = (((modifier - 4) & 0x7FF) ^ 0x400) - 0x400  # 11 bits, with a sign
            found[name] = Slot(fits=partial(_needs_no_rounding, Fraction(10) ** scale))
    return found


def _is_no_longer(length: int, text: str | None) -> bool:
    return text is None or len(text) <= length


def _has_no_more_digits(digits: int, time: str | None) -> bool:
    return time is None or len(time.partition(".")[2].rstrip("0Z")) <= digits


def _needs_no_rounding(units: Fraction, value: str | int | None) -> bool:
    return value is None or (Fraction(Decimal(value)) * units).denominator == 1

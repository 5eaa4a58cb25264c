"""Changes in which Debezium leaves out a large value that has stayed the same."""

import base64
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import pytest

from tests.sql.steps import send, sql, stored

MARK = "__debezium_unavailable_value"
CODES = list(MARK.encode())
AS_UUID = "b68a35a7-17ad-35b3-af2a-ae46edb4545a"
FORMS = [
    MARK,
    base64.b64encode(MARK.encode()).decode(),
    MARK.encode().hex(),
    [MARK],
    [AS_UUID],
    [{"string": MARK}],
    {MARK: MARK},
    json.dumps({MARK: MARK}),
    CODES,
    list(map(float, CODES)),
    list(map(str, CODES)),
    [{"scale": 0, "value": base64.b64encode(bytes([code])).decode()} for code in CODES],
]


def typed(**columns):
    return {"columns": {"id": int, "n": int, **columns}, "key_columns": "id", "order_by": "n"}


def changes(version, values):
    return [{"id": n, "n": version, "v": value} for n, value in enumerate(values)]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (str, "long"),
        (bytes, b"\xff"),
        (dict, ["a", "b"]),
        (Decimal, "1.5"),
        (UUID, UUID(int=5)),
        (datetime, "2024-05-01"),
    ],
)
def test_a_column_keeps_its_value_and_with_no_row_the_record_fails(url, table, kind, value):
    forms, settings = [*FORMS, MARK.encode(), [MARK.encode()]], typed(v=kind)
    failed = send(url, table, changes(2, forms), **settings)
    assert failed == dict.fromkeys(range(len(forms)), "unavailable_value")
    assert send(url, table, changes(1, [value] * len(forms)), **settings) == {}
    before = sql(url, f"SELECT v FROM {table}")
    for _ in range(2):
        assert send(url, table, changes(2, forms), **settings) == {}
    assert sql(url, f"SELECT n, v FROM {table}") == [(2, *before[0])] * len(forms)


@pytest.mark.parametrize("column", ["record", "v"])
def test_a_member_of_a_json_value_keeps_its_value(url, table, column):
    settings = typed(v=dict) if column == "v" else {"key": "id", "order_by": "n"}
    big = 10**30 + 1
    send(url, table, changes(1, [{"bio": [big], "age": 1}] * len(FORMS)), **settings)
    assert send(url, table, changes(2, [{"bio": form, "age": 2} for form in FORMS]), **settings) == {}
    unknown = changes(3, [{"new": MARK}, {"bio": [1, MARK]}])
    assert send(url, table, unknown, **settings) == {0: "unavailable_value", 1: "unavailable_value"}
    texts = stored(url, table, "record" if column == "record" else "CAST(v AS TEXT)")
    values = [json.loads(text)["v"] if column == "record" else json.loads(text) for text in texts]
    assert values == [{"bio": [big], "age": 2}] * len(FORMS)


def test_a_record_that_is_not_json_cannot_be_filled(url, table):
    settings = {"key": "id", "order_by": "n", "value": lambda record: b"\0" + record["v"].encode()}
    assert send(url, table, changes(1, ["a"]) + changes(2, [MARK]), **settings) == {1: "unavailable_value"}
    assert stored(url, table) == [b"\0a"]


def test_what_only_resembles_it_is_written(url, table):
    values = [f"why is {MARK} here?", json.dumps([0] * len(MARK)), json.dumps(CODES[:-1])]
    assert send(url, table, changes(1, values), **typed(v=str)) == {}
    assert stored(url, table, "v") == sorted(values)


def test_a_required_column_of_a_row_from_before_the_versions_is_kept(url, table):
    sql(url, f"CREATE TABLE {table} (id INT PRIMARY KEY, n INT, v TEXT NOT NULL)")
    sql(url, f"INSERT INTO {table} VALUES (0, 0, 'loaded')")
    assert send(url, table, changes(1, [MARK]), **typed(v=str)) == {}
    assert sql(url, f"SELECT * FROM {table}") == [(0, 1, "loaded")]


@pytest.mark.parametrize("batch_size", [1, 500])
def test_a_deleted_row_has_no_value_to_keep(url, table, batch_size):
    log = [*changes(1, ["a"]), {"id": 0, "n": 2, "gone": True}, *changes(3, [MARK])]
    settings = typed(v=str) | {"delete_when": "gone", "batch_size": batch_size}
    send(url, table, log[:1], **settings)
    assert send(url, table, log[1:], **settings) == {1: "unavailable_value"}
    assert stored(url, table, "v") == []


@pytest.mark.parametrize("batch_size", [1, 50])
def test_a_change_that_was_overtaken_still_gives_its_value(url, table, batch_size):
    history = [(2, "b", MARK), (3, MARK, "c"), (4, MARK, MARK)]
    orders = list(itertools.permutations(history))
    log = [
        {"id": key, "n": n, "v": v, "j": {"w": w}}
        for key, order in enumerate(orders)
        for n, v, w in [(1, "a", "a"), *order, (1, "a", "a")]
    ]
    assert send(url, table, log, **typed(v=str, j=dict), batch_size=batch_size) == {}
    rows = sql(url, f"SELECT n, v, CAST(j AS TEXT) FROM {table}")
    assert [(n, v, json.loads(j)) for n, v, j in rows] == [(4, "b", {"w": "c"})] * len(orders)


def test_racing_writers_end_at_the_source(url, table):
    rng, settings = random.Random(1), typed(v=str, w=str)
    source = dict.fromkeys(range(10), (0, "", ""))
    send(url, table, [{"id": key, "n": 0, "v": "", "w": ""} for key in source], **settings)
    log = []
    for n in range(1, 150):
        key, (v, w) = rng.randrange(10), rng.choices([MARK, MARK, str(n)], k=2)
        log.append({"id": key, "n": n, "v": v, "w": w})
        source[key] = (n, source[key][1] if v == MARK else v, source[key][2] if w == MARK else w)

    def writer(seed):
        share = random.Random(seed).sample(log[seed::3] + log[::4], len(log[seed::3] + log[::4]))
        return send(url, table, share, **settings, batch_size=(1, 7, 30)[seed])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(writer, range(3))) == [{}] * 3
    assert {key: tuple(row) for key, *row in sql(url, f"SELECT * FROM {table}")} == source

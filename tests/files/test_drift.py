"""Old records in a new form would get new keys, so --state refuses them."""

from pathlib import Path

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.files.conftest import write

CONTENT = "--content --state s"


def save(name, **inner):
    """One row, which has these members in a record inside a list."""
    rows = [{"id": "p", "items": [inner]}]
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
        return name
    item = {
        "type": "record",
        "name": "Item",
        "fields": [{"name": n, "type": ["null", "long"]} for n in inner],
    }
    fields = [{"name": "id", "type": "string"}, {"name": "items", "type": {"type": "array", "items": item}}]
    with open(name, "wb") as file:
        fastavro.writer(file, {"type": "record", "name": "Order", "fields": fields}, rows)
    return name


def test_a_table_s_columns_may_move_but_not_change(dedup, refusal):
    dedup(write("a.csv", "id,n\np,1\n") + f" {CONTENT}")
    before = Path("s").read_bytes()
    assert "it adds 'memo'" in refusal(write("b.csv", "id,n,memo\np,1,\n") + f" {CONTENT}")
    assert "it lacks 'n'" in refusal(write("c.csv", "id\np\n") + f" {CONTENT}")
    assert Path("s").read_bytes() == before
    assert dedup(write("d.csv", "N,id\n1,p\n") + f" {CONTENT}").counts == (0, 1, 0, 0)


@pytest.mark.parametrize("kind", ["parquet", "avro"])
def test_a_member_that_is_added_inside_a_column(dedup, refusal, kind):
    first, same, added = save(f"a.{kind}", n=1), save(f"b.{kind}", n=1), save(f"c.{kind}", n=1, tax=None)
    dedup(f"{first} {CONTENT}")
    assert "it adds 'items.tax'" in refusal(f"{added} {CONTENT}")
    assert dedup(f"{same} {CONTENT}").counts == (0, 1, 0, 0)
    assert dedup(f"{added} --content --ignore items --seen {first}").counts == (0, 1, 0, 0)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("record", "table"),
    [('{"id": 7}', "id\n7\n"), ('{"id": "7"}', "id,memo\n7,\n"), ('{"Id": "7"}', "Id\n7\n")],
)
def test_content_that_differs_between_json_and_a_table(dedup, refusal, record, table, order):
    first, second = (write("a.jsonl", record), write("a.csv", table))[::order]
    dedup(f"{first} {CONTENT}")
    assert "would be emitted again" in refusal(f"{second} {CONTENT}")


@pytest.mark.parametrize("order", [1, -1])
def test_content_that_is_the_same_in_json_and_a_table(dedup, order):
    first, second = (write("a.jsonl", '{"n": "1", "id": "7"}'), write("a.csv", "id,n\n7,1\n"))[::order]
    dedup(f"{first} {CONTENT}")
    assert dedup(f"{second} {CONTENT}").counts == (0, 1, 0, 0)


@pytest.mark.parametrize(
    ("later", "is_same"),
    [
        (pa.array([7], pa.int8()), True),
        (pa.array([7.0]), True),
        (pa.array(["7"]), False),
        (pa.array([True]), False),
    ],
)
@pytest.mark.parametrize(
    "wrap", [lambda cells: cells, lambda cells: pa.StructArray.from_arrays([cells], ["n"])]
)
def test_a_parquet_column_keeps_its_kind(dedup, refusal, wrap, later, is_same):
    for name, cells in (("a.parquet", pa.array([7])), ("b.parquet", later)):
        pq.write_table(pa.table({"id": ["p"], "v": wrap(cells)}), name)
    dedup("a.parquet --content --state s")
    if is_same:
        assert dedup("b.parquet --content --state s").counts == (0, 1, 0, 0)
    else:
        assert "and held integers" in refusal("b.parquet --content --state s")


def test_json_may_have_other_members_from_day_to_day(dedup):
    dedup(write("a.jsonl", '{"id": "7"}') + f" {CONTENT}")
    assert dedup(write("b.jsonl", '{"shop": "x"}') + f" {CONTENT}").counts == (1, 0, 0, 0)


@pytest.mark.parametrize("key", ["--key n", "--key id --key n", "--key-expr '[id, n]'"])
def test_any_part_of_a_key_that_moves_to_text(dedup, refusal, key):
    dedup(write("a.jsonl", '{"id": "p", "n": 7}') + f" {key} --state s")
    assert "the keys of a.csv are text" in refusal(write("a.csv", "id,n\np,7\n") + f" {key} --state s")

import io
import json
from pathlib import Path

import fastavro
import pytest

from tests.files.conftest import write

FIELDS = [{"name": "id", "type": ["null", "string"]}, {"name": "n", "type": ["int", "long"]}]
SCHEMA = {"type": "record", "name": "Payment", "doc": "one each", "fields": FIELDS}


def write_avro(name, schema, rows, **settings):
    with open(name, "wb") as file:
        fastavro.writer(file, schema, rows, **settings)
    return name


def with_field(kind):
    return {**SCHEMA, "fields": [FIELDS[0], {"name": "until", "type": kind}]}


@pytest.mark.parametrize("codec", ["null", "deflate", "bzip2", "snappy", "xz", "zstandard"])
@pytest.mark.parametrize("name", ["a.avro", "part-0"])
def test_avro_is_written_back_with_its_schema(dedup, refusal, codec, name):
    rows = [{"id": key, "n": 1} for key in ("p", "q", "p", None)]
    result = dedup(write_avro(name, SCHEMA, rows, codec=codec, sync_interval=6) + " --key id")
    for output, expected in {"unique": rows[:2], "duplicates": rows[:1], "late": []}.items():
        reader = fastavro.reader(io.BytesIO(result[f"{output}.avro"]))
        assert (json.loads(reader.metadata["avro.schema"]), list(reader)) == (SCHEMA, expected)
    assert json.loads(result.invalid[0]["raw"]) == rows[3]
    assert dedup(f"{name} --content").counts == (3, 1, 0, 0)
    assert "cut off" in refusal(write("b.avro", Path(name).read_bytes()[:-18]) + " --content")


def test_binary_metadata_is_kept(dedup):
    write_avro("a.avro", SCHEMA, [{"id": key, "n": 1} for key in "pqp"], metadata={"signed": "SIGN"})
    write("a.avro", Path("a.avro").read_bytes().replace(b"SIGN", b"\xff\0\xfe\x80"))
    result = dedup("a.avro --key id")
    assert result.counts == (2, 1, 0, 0)
    assert b"signed\x08\xff\0\xfe\x80" in result["unique.avro"]


@pytest.mark.parametrize(
    ("kind", "logical", "odd", "other"),
    [
        ("long", "timestamp-millis", 2**63 - 1, -(2**63)),
        ("long", "timestamp-micros", 2**62, 2**62 + 1),
        ("long", "local-timestamp-millis", 10**15, 10**15 + 1),
        ("int", "date", 2**31 - 1, 3_000_000),
        ("int", "time-millis", 86_400_000, -1),
        ("string", "uuid", "unknown", "pending"),
    ],
)
def test_values_that_python_has_no_object_for(dedup, kind, logical, odd, other):
    rows = [{"id": key, "until": [value]} for key, value in [("p", odd), ("p", other), ("p", odd)]]
    items = ["null", {"type": kind, "logicalTypo": logical}]  # or fastavro may refuse to write it
    write_avro("a.avro", with_field({"type": "array", "items": items}), rows)
    write("a.avro", Path("a.avro").read_bytes().replace(b"logicalTypo", b"logicalType"))
    assert dedup("a.avro --key id").counts == (1, 2, 0, 0)
    assert dedup("a.avro --content").counts == (2, 1, 0, 0)


def test_an_event_time_out_of_range_costs_only_its_record(dedup):
    rows = [{"id": "p", "until": 17 * 10**14}, {"id": "q", "until": 17 * 10**11}]
    write_avro("a.avro", with_field({"type": "long", "logicalType": "timestamp-millis"}), rows)
    result = dedup("a.avro --key id --time until --allowed-lateness 1h")
    assert [(row["line"], row["reason"]) for row in result.invalid] == [(1, "bad_time")]
    assert result.summary["latest_time"] == "2023-11-14T22:13:20Z"


def test_avro_that_ends_inside_a_block_s_count_is_cut_off(refusal):
    data = Path(write_avro("a.avro", SCHEMA, [{"id": "p", "n": 1}] * 200, sync_interval=500)).read_bytes()
    last_block = data.rindex(data[-16:], 0, -16) + 16  # its count of 100 takes two bytes
    assert "cut off" in refusal(write("b.avro", data[: last_block + 1]) + " --content")


def test_the_records_of_an_avro_union_differ_by_name(dedup):
    kinds = [{"type": "record", "name": name, "fields": FIELDS} for name in ("Paid", "Refunded")]
    more = {"type": "array", "items": ["null", "Paid", "Refunded"]}
    fields = [{"name": "event", "type": kinds}, {"name": "more", "type": more}]
    paid, refunded = ((name, {"id": "p", "n": 1}) for name in ("Paid", "Refunded"))
    pairs = [(paid, paid), (refunded, paid), (paid, refunded), (paid, paid)]
    rows = [{"event": event, "more": [other]} for event, other in pairs]
    write_avro("a.avro", {"type": "record", "name": "Envelope", "fields": fields}, rows)
    assert dedup("a.avro --content").counts == (3, 1, 0, 0)
    for words in ("--key event.id", "--key-expr 'more[0].id'"):
        assert dedup(f"a.avro {words}").counts == (1, 3, 0, 0)

"""The columns of Avro values are fastavro's own answer, also where the values are damaged."""

import io
import json
import random
from datetime import datetime

import fastavro
import numpy as np
import pytest

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.micros import instant_nanos
from dedup_transforms.core.records.fields import get_field
from dedup_transforms.core.records.keys import encode_key
from dedup_transforms.kafka.registry.avro import AvroDecoder

LONGS = [0, -1, 64, 1_700_000_000_000, 2**62, 2**63 - 1, -(2**63)]
TEXTS = ["", "a", "é\0", "x" * 300, "0F8FAD5B-D9CB-469F-A165-70867728950E"]
SCALARS = {
    "flag": ("boolean", [True, False]),
    "small": ("int", [0, -5, 2**31 - 1]),
    "large": ({"type": "long", "connect.name": "x"}, LONGS),
    "single": ("float", [0.5, 0.1]),
    "double": ("double", [0.0, 0.1]),
    "text": ("string", TEXTS),
    "blob": ("bytes", [b"", b"\xff\0"]),
    "uuid": ({"type": "string", "logicalType": "uuid"}, TEXTS),
    "day": ({"type": "int", "logicalType": "date"}, [0, 19_000, 2**30]),
    "at": (["null", {"type": "long", "logicalType": "timestamp-millis"}], [None, *LONGS]),
    "local": ({"type": "long", "logicalType": "local-timestamp-micros"}, LONGS),
    "price": ({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}, [b"\1\0", b"\xff"]),
    "hash": ({"type": "fixed", "name": "Hash", "size": 2}, [b"a\0", b"ab"]),
    "again": (["null", "Hash", "string", "long"], [None, b"ab", "abc", 3]),
    "state": ({"type": "enum", "name": "State", "symbols": ["A", "B"]}, ["A", "B"]),
}
OTHERS = {
    "lists": {"type": "map", "values": {"type": "array", "items": ["null", "string"]}},
    "next": ["null", "Row"],
    "last": "string",
}
FIELDS = [{"name": n, "type": t} for n, t in ({n: t for n, (t, _) in SCALARS.items()} | OTHERS).items()]
SCHEMA = {"type": "record", "name": "Row", "namespace": "a.b", "fields": FIELDS}
NAMES = (*SCALARS, "last", "next.text", "next.next.at", "lists", "lists.k0", "absent")


def row(rng):
    lists = {f"k{n}": rng.choices([None, "s"], k=rng.randrange(4)) for n in range(rng.randrange(3))}
    others = {"lists": lists, "next": row(rng) if rng.random() < 0.4 else None, "last": "end"}
    return {name: rng.choice(values) for name, (_, values) in SCALARS.items()} | others


@pytest.mark.parametrize("seed", range(4))
def test_a_column_never_differs_from_its_records(seed):
    rng, values = random.Random(seed), []
    schema = fastavro.parse_schema(json.loads(json.dumps(SCHEMA).replace("logicalType", "unchecked")))
    for number in range(1000):
        fastavro.schemaless_writer(sink := io.BytesIO(), schema, row(rng))
        cut = rng.randrange(len(value := sink.getvalue()) + 1)
        damaged = value[:cut] + rng.randbytes(rng.randrange(3)) + value[cut + rng.choice([0, 1, 1, 999]) :]
        values.append(b"frame" + (damaged if number % 2 else value))
    parsed, records = AvroDecoder(json.dumps(SCHEMA), {})(values, 5, NAMES), []
    for at in range(len(values)):
        try:
            records.append(parsed.record(at))
        except BadRecord:
            assert at % 2
            records.append(None)
    for name in NAMES:
        known = [(at, value) for at, value in enumerate(parsed.column(name)) if value is not None]
        known = [(at, v) for at, v in known if not (isinstance(v, np.datetime64) and np.isnat(v))]
        assert len(known) > 400 or name not in SCALARS or (name == "at" and len(known) > 100)
        for at, value in known:
            own = get_field(records[at], name)
            if isinstance(value, np.datetime64):
                assert isinstance(own, datetime)
                assert instant_nanos(own) == instant_nanos(value)
            else:
                assert (type(own), encode_key(own)) == (type(value), encode_key(value))

import dataclasses
import itertools
import pickle
from collections import namedtuple
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace

import pyarrow as pa
import pytest
from apache_beam import Row
from apache_beam.utils.timestamp import Timestamp
from google.protobuf import type_pb2

from dedup_transforms import CONTENT, Expression
from dedup_transforms.core.errors import BadRecord, SettingError
from dedup_transforms.core.records.fields import get_field
from dedup_transforms.core.records.keys import encode_key
from dedup_transforms.core.records.reading import EventTimeReader, KeyReader
from dedup_transforms.core.records.times import TimeReader
from dedup_transforms.similar.texts import TextReader
from tests.core.records.helpers import read_batch


def key(text, record):
    return KeyReader(Expression(text)).read_key(record)


@pytest.mark.parametrize(
    ("text", "record", "value"),
    [
        ("new.id || old.id", {"new": None, "old": {"id": 4}}, 4),
        ("new.id || old.id", {"new": {"id": 0}, "old": {"id": 4}}, 0),
        ("new.id || old.id", {"new.id": "", "old.id": "4"}, "4"),
        ("a || b || c", {"a": False, "b": [], "c": 1}, 1),
        ("[shop, till || '-']", {"shop": 1}, [1, "-"]),
        ("fold(id)", {"id": " \uff21Stra\u00dfe\u00a0"}, "astrasse"),
        ("fold(id)", {"id": b"AB"}, "ab"),
        ("fold(id)", {"id": 7}, 7),
        ("not_null(a, b)", {"b": b"\xff"}, b"\xff"),
        ("values(@)[0]", {"at": Timestamp(5)}, Timestamp(5)),
        ("fold(a) || from_json(b).id || c", {"b": "", "c": 1}, 1),
        ("from_json(body).id", {"body": b'{"id": 123456789012345678901234}'}, 123456789012345678901234),
        ("from_json(body)", {"body": "1.000000000000000001"}, Decimal("1.000000000000000001")),
        ("from_json(@).id", '{"id": 0.1}', 0.1),
        ("to_number(id)", {"id": Decimal("1.5")}, Decimal("1.5")),
        ("to_number(id)", {"id": "1.000000000000000001"}, Decimal("1.000000000000000001")),
        ("to_string(id)", {"id": {"b": 1, "a": 2}}, '{"a":2,"b":1}'),
        ("[1].tags[?on].name | [0]", (0, {"tags": (Row(on=False, name="x"), Row(on=True, name="y"))}), "y"),
        ("max_by(parts, &n).id", {"parts": [Row(n=1, id="x"), Row(n=2, id="y")]}, "y"),
    ],
)
def test_what_an_expression_gives(text, record, value):
    assert key(text, record) == encode_key(value)


@dataclasses.dataclass(slots=True)
class Order:
    name: object


class Plain:
    def __init__(self, name):
        self.name = name


KINDS = [
    dict,
    Row,
    Order,
    Plain,
    SimpleNamespace,
    namedtuple("Pair", "name"),
    lambda **m: MappingProxyType(m),
]


def test_every_kind_of_record():
    for outer, inner in itertools.product(KINDS, [*KINDS, type_pb2.Field]):
        record = outer(name=inner(name="X"))
        assert get_field(record, Expression("name.other || fold(name.name)")) == "x"
        assert get_field(record, Expression("to_string(@)")) == '{"name":{"name":"X"}}'
        assert get_field(record, Expression("name.*")) == ["X"]


def test_a_list_is_key_fields():
    record = {"shop": 1, "till no": None}
    assert key("[shop, shop]", record) == KeyReader(["shop", "shop"]).read_key(record)
    for selector in (Expression('[shop, "till no"]'), ["shop", Expression("[shop, till]")]):
        with pytest.raises(BadRecord, match=r"key field 1 is null.* \|\| '-'"):
            KeyReader(selector).read_key(record)


def test_the_message_about_a_null_part_gives_an_expression_that_works():
    record = {"shop": 1, "till no": None}
    with pytest.raises(BadRecord) as caught:
        KeyReader(["shop", "till no"]).read_key(record)
    assert key(str(caught.value).partition("such as ")[2], record) == encode_key([1, "-"])


@pytest.mark.parametrize(
    ("text", "record", "reason"),
    [
        ("[a, b]", None, "missing_key"),
        ("fold(a)", {"a": " "}, "missing_key"),
        ("a[*].id", {"a": [{}]}, "missing_key"),
        ("from_json(a).id", {"a": "{"}, "bad_key"),
        ("fold(a)", {"a": ["A"]}, "bad_key"),
        ("length(a)", {"a": 1}, "bad_key"),
    ],
)
def test_a_record_that_an_expression_can_t_read_is_invalid(text, record, reason):
    with pytest.raises(BadRecord) as caught:
        key(text, record)
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a ||", "not a JMESPath expression"),
        ("", "not a JMESPath expression"),
        ("a[?lower(b)]", r"no function lower\(\)"),
        ("fold(a, b)", "takes 1 argument, not 2"),
        ("'id'", "reads nothing"),
    ],
)
def test_a_wrong_expression_is_refused_at_once(text, words):
    with pytest.raises(SettingError, match=words):
        Expression(text)


@pytest.mark.parametrize(
    ("text", "fields", "whole"),
    [
        ("[a.id || b.id, s.n]", ("a.id", "b.id", "s.n"), False),
        ("from_json(body).order", ("body",), False),
        ("a[?b == 'c'].d | [0].e", ("a",), False),
        ("a | {x: b, y: c[0].d}", ("a.b", "a.c"), False),
        ("sort_by(a, &b)[1:]", ("a",), False),
        ("[@.a, keys(@)]", ("a",), True),
        ("*.id", (), True),
    ],
)
def test_the_fields_that_it_reads(text, fields, whole):
    assert (Expression(text).fields, Expression(text).reads_whole) == (fields, whole)


def test_it_stands_wherever_a_name_does_and_state_holds_its_text():
    body = pickle.loads(pickle.dumps(Expression("from_json(body).x")))
    record = {"id": 1, "body": '{"x": "2024-05-01"}'}
    keys, texts = KeyReader("id", compare=body), TextReader(body, within=body, label=body)
    times = EventTimeReader(body, TimeReader(), None)
    assert keys.read_digest(record) == KeyReader("id", compare="x").read_digest({"x": "2024-05-01"})
    assert times.read_time(record, 0) == TimeReader().read("2024-05-01")
    assert texts.text(record) == texts.read_label(record) == "2024-05-01"
    assert texts.read(record)[0] == encode_key("2024-05-01")
    stored = [keys.describe()["compare"], times.describe()["event_time"], *texts.describe().values()]
    assert all("Expression('from_json(body).x')" in setting for setting in stored)


def test_ignore_takes_only_an_expression_that_is_a_name():
    read = KeyReader(CONTENT, ignore=Expression("meta.sent")).read_key
    assert read({"id": 1, "meta": {"sent": 5}}) == encode_key({"id": 1, "meta": {}})
    with pytest.raises(SettingError, match="ignore names fields"):
        KeyReader(CONTENT, ignore=Expression("a || b"))


def test_a_column_that_a_batch_lacks_stops_the_run():
    batch = pa.record_batch({"new": [{"id": 1}, {"id": 2}], "old": [None, None]})
    keys = KeyReader(Expression("old.id || new.id"), compare=Expression("length(new)"))
    reading = read_batch(batch, keys.key, compare=keys.compare)
    assert reading.keys == [b"i1", b"i2"]
    assert not keys.compares_nothing(reading.rows)
    for wrong in ("neww", "new.idd"):
        with pytest.raises(SettingError, match=f"column '{wrong}'"):
            read_batch(batch, Expression(f"{wrong} || '-'"))

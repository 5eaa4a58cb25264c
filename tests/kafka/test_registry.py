"""Values from Confluent's own serializers, with a stand-in for the registry."""

import contextlib
import json
import pickle
import random
import signal
import sqlite3
from contextvars import copy_context
from datetime import date, datetime, timezone
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from cluster.registry import Registry
from cluster.traffic import Message, now_ms
from dedup_transforms import CONTENT, DeduplicateEvents, ReadKafka
from dedup_transforms.cli.errors import UsageError
from dedup_transforms.core.records.keys import encode_key
from dedup_transforms.core.rules.table import DIGEST, TIME
from dedup_transforms.kafka.records import FETCHED_AT, KafkaRecord
from dedup_transforms.kafka.registry import schemas
from dedup_transforms.testing import run_stream
from tests.kafka.inline import Inline
from tests.kafka.values import columns, outcomes, read, settings_of

NOON = datetime(2024, 5, 1, 12, tzinfo=timezone.utc)
MICROS = int(NOON.timestamp()) * 10**6
ID = UUID("0f8fad5b-d9cb-469f-a165-70867728950e")
MILLIS = {"type": "long", "logicalType": "timestamp-millis"}
IN_HEADER = {"schema.id.serializer": header_schema_id_serializer}
BUILT_IN = (
    "google/protobuf/timestamp.proto",
    "google/protobuf/wrappers.proto",
    "confluent/type/decimal.proto",
)
MONEY = """name: "money.proto" package: "bank" syntax: "proto3" dependency: "confluent/type/decimal.proto"
message_type { name: "Money"
  field { name: "cents" number: 1 type: TYPE_INT64 }
  field { name: "exact" number: 2 type_name: ".confluent.type.Decimal" } }"""
PAYMENT = """name: "payment.proto" package: "bank" syntax: "proto3" dependency: "money.proto"
dependency: "google/protobuf/timestamp.proto" dependency: "google/protobuf/wrappers.proto"
message_type { name: "Payment"
  field { name: "id" number: 1 type: TYPE_STRING }
  field { name: "at" number: 2 type_name: ".google.protobuf.Timestamp" }
  field { name: "amount" number: 3 type_name: ".bank.Money" }
  field { name: "tags" number: 4 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "note" number: 5 type_name: ".google.protobuf.StringValue" } }
message_type { name: "Outer"
  nested_type { name: "Refund" field { name: "id" number: 7 type: TYPE_STRING } } }"""


class Producers(Registry):
    """Each method gives a value and its headers."""

    def __init__(self):
        super().__init__()
        self.client, self.flag = SchemaRegistryClient({"url": self.url}), f"--schema-registry {self.url}"

    def avro(self, record, conf=None, part=MessageField.VALUE, references=(), **types):
        schema = Schema(
            json.dumps(types.pop("whole", None) or avro_record("Payment", **types)), "AVRO", list(references)
        )
        return self._write(AvroSerializer(self.client, schema, conf=conf), record, part)

    def protobuf(self, message, conf=None):
        return self._write(ProtobufSerializer(type(message), self.client, conf), message)

    def json(self, record, conf=None):
        return self._write(
            JSONSerializer('{"title": "Payment", "type": "object"}', self.client, conf=conf), record
        )

    def _write(self, serializer, record, part=MessageField.VALUE):
        headers = []
        return serializer(record, SerializationContext("in", part, headers)), headers


def avro_record(name, **types):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in types.items()]}


def proto_class(name, *files):
    pool = descriptor_pool.DescriptorPool()
    for built_in in BUILT_IN:
        pool.AddSerializedFile(descriptor_pool.Default().FindFileByName(built_in).serialized_pb)
    for text in files or (MONEY, PAYMENT):
        pool.Add(text_format.Parse(text, FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def batch(*written):
    return columns([value for value, _ in written], headers=[headers or None for _, headers in written])


@pytest.fixture
def registry():
    schemas.registry_of.cache_clear()  # a port may come again
    with contextlib.closing(Producers()) as made:
        yield made


@pytest.mark.parametrize("conf", [None, IN_HEADER], ids=["prefix", "header"])
def test_one_event_is_the_same_in_every_format(registry, conf):
    money = avro_record("Money", cents="long")
    records = batch(
        registry.avro(
            {"id": "a", "at": NOON, "amount": {"cents": 5}}, conf, id="string", at=MILLIS, amount=money
        ),
        registry.protobuf(proto_class("bank.Payment")(id="a", at=NOON, amount={"cents": 5}), conf),
        registry.json({"id": "a", "at": NOON.isoformat(), "amount": {"cents": 5}}, conf),
    )
    for key in ("--key id", "--key-expr fold(id)", "--key id --keep latest"):
        for some in (records, *(records.take([at]) for at in range(3))):
            reading = read(f"{registry.flag} {key} --time at --compare amount.cents", some)
            assert (set(reading.keys), reading.rows[:, TIME].tolist()) == ({b"sa"}, [MICROS] * len(some))
        digests = read(f"{registry.flag} {key} --time at --compare amount.cents", records).rows[:, DIGEST]
        assert len(set(digests)) == 1


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--key amount", "bad_key"),
        ("--key id --key amount", "bad_key"),
        ("--key-expr [id,amount]", "bad_key"),
        ("--key-expr @", "bad_key"),
        ("--key id --compare amount", "bad_payload"),
    ],
)
def test_a_whole_record_is_refused_since_it_can_gain_a_field(registry, flags, reason):
    event = {"id": "a", "amount": {"cents": 5}}
    records = batch(
        registry.avro(event, id="string", amount=avro_record("Money", cents="long")),
        registry.protobuf(proto_class("bank.Payment")(**event)),
        registry.json(event),
        registry.json(event | {"amount": [event["amount"]]}),
    )
    for some in (records, *(records.take([at]) for at in range(4))):
        problems = read(f"{registry.flag} {flags}", some).problems.values()
        assert [(own.reason, "a whole record" in str(own)) for own in problems] == [(reason, True)] * len(
            some
        )


def test_a_retry_under_a_newer_schema_has_the_same_key(registry):
    record, uuid = {"id": str(ID), "n": 7, "added": "x"}, {"type": "string", "logicalType": "uuid"}
    older = 'name: "a.proto" syntax: "proto3" message_type { name: "A"'
    older += ' field { name: "id" number: 1 type: TYPE_STRING }'
    records = batch(
        registry.avro(record, id="string", n="int"),
        registry.avro(record, added="string", n="long", id=["null", "string"]),
        registry.avro(record | {"id": str(ID).upper()}, id=uuid, n=["null", "double"]),
        *(
            registry.protobuf(
                proto_class("A", f'{older} field {{ name: "n" number: 2 type: {kind} }} }}')(id=str(ID), n=7)
            )
            for kind in ("TYPE_INT32", "TYPE_INT64")
        ),
    )
    assert outcomes(f"{registry.flag} --key id --key n", records) == [encode_key((str(ID), 7))] * 5


def test_logical_types(registry):
    types = {
        "id": {"type": "string", "logicalType": "uuid"},
        "at": {"type": "long", "logicalType": "timestamp-micros"},
        "day": {"type": "int", "logicalType": "date"},
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2},
    }
    record = {
        "id": ID,
        "at": NOON,
        "day": date(2024, 5, 1),
        "price": Decimal("1234567890123456789012345678.25"),
    }
    parse = ReadKafka.parse_registry(registry.url)
    assert parse(KafkaRecord(None, registry.avro(record, **types)[0], [], 0)) == record
    far = batch(registry.avro(record | {"at": 2**62}, **types))
    assert outcomes(f"{registry.flag} --key id", far) == [encode_key(str(ID))]
    assert outcomes(f"{registry.flag} --key id --time at", far) == ["bad_time"]

    exact = {"value": (-1234).to_bytes(2, "big", signed=True), "scale": 2}
    message = proto_class("bank.Payment")(amount={"exact": exact}, note={"value": "n"}, tags=["a", "b"])
    found = outcomes(
        f"{registry.flag} --key amount.exact --key note --key tags", batch(registry.protobuf(message))
    )
    assert found == [encode_key((Decimal("-12.34"), "n", ["a", "b"]))]


def test_a_local_time_is_read_in_the_zone(registry):
    local = {"type": "long", "logicalType": "local-timestamp-millis"}
    records = batch(registry.avro({"id": "a", "at": MICROS // 1000}, id="string", at=local))
    for zone, shift in (("", 0), ("--timezone +01:00", 3600 * 10**6)):
        assert read(f"{registry.flag} --key id --time at {zone}", records).rows[0, TIME] == MICROS - shift


def test_avro_references_and_a_topic_of_several_types(registry):
    def register(name, *needs, **types):
        references = [SchemaReference(need, need, 1) for need in needs]
        registry.client.register_schema(
            name, Schema(json.dumps(avro_record(name, **types)), "AVRO", references)
        )
        return SchemaReference(name, name, 1)

    register("Meta", id="string")
    both = [register("Paid", "Meta", meta="Meta"), register("Refunded", "Meta", why="string", meta="Meta")]
    records = batch(
        registry.avro({"inner": {"meta": {"id": "a"}}}, references=both[:1], inner="Paid"),
        registry.avro({"why": "", "meta": {"id": "b"}}, references=both, whole=["Paid", "Refunded"]),
    )
    assert outcomes(f"{registry.flag} --key-expr meta.id||inner.meta.id", records) == [b"sa", b"sb"]


def test_protobuf_messages_of_one_file_and_fields_that_are_unset(registry):
    payment, refund = proto_class("bank.Payment"), proto_class("bank.Outer.Refund")
    messages = payment(id="a", at=NOON), refund(id="b"), payment(at=NOON), payment(id="c")
    records = batch(*map(registry.protobuf, messages))
    assert outcomes(f"{registry.flag} --key id", records) == [b"sa", b"sb", "missing_key", b"sc"]
    assert outcomes(f"{registry.flag} --key id --time at", records) == [
        b"sa",
        "missing_time",
        "missing_key",
        "missing_time",
    ]
    assert outcomes(f"{registry.flag} --key amount.cents", records) == ["missing_key"] * 4


def test_values_that_are_no_event(registry):
    good, _ = registry.avro({"id": "abc"}, id="string")
    proto, _ = registry.protobuf(proto_class("bank.Payment")(id="abc"))
    several, _ = registry.avro(
        [{"id": "a"}] * 2, whole={"type": "array", "items": avro_record("P", id="string")}
    )
    chain, _ = registry.avro({"next": None}, next=["null", "Payment"])
    # The first two fit as a pair.
    damaged = [
        good + b"\6a",
        good[:5] + b"bc",
        good[:-1],
        good[:5],
        good[:3],
        b"",
        b'{"id": 1}',
        b"\1" + bytes(16),
    ]
    damaged += [
        proto[:-1],
        proto[:5],
        proto[:5] + b"\2\x08",
        proto[:5] + b"\1",
        chain[:5] + b"\2" * 500_000 + b"\0",
    ]
    found = outcomes(f"{registry.flag} --key id", columns([good, *damaged, None, several, proto]))
    assert found == [b"sabc", *["unparseable"] * len(damaged), "tombstone", "several_events", b"sabc"]


def test_damage_to_one_value_never_reaches_its_neighbours(registry):
    rng, flags = random.Random(0), f"{registry.flag} --key id --compare amount.cents --compare tags"
    avro, _ = registry.avro(
        {"id": "abc", "tags": [1, 2]}, id="string", tags={"type": "array", "items": "int"}
    )
    proto, _ = registry.protobuf(proto_class("bank.Payment")(id="abc", amount={"cents": 3}, at=NOON))
    for good in (avro, proto):
        for _ in range(100):
            cuts = [rng.randint(5, len(good)) for _ in range(3)]
            values = [
                good,
                *(good[:cut] + rng.randbytes(rng.randrange(3)) + good[cut + 1 :] for cut in cuts),
                good,
            ]
            assert outcomes(flags, columns(values)) == [
                outcomes(flags, columns([value]))[0] for value in values
            ]


def test_kafka_keys_are_read_by_their_schemas_only_where_the_topic_has_some(registry):
    value, flags = registry.avro({"id": "a"}, id="string")[0], f"{registry.flag} --kafka-key"
    assert outcomes(flags, columns([value] * 2, [value, b"k"])) == [b"s" + value, b"sk"]
    schemas.registry_of.cache_clear()
    keys = [
        registry.avro({"id": 7}, conf, MessageField.KEY, id=kind)
        for kind in ("int", ["null", "long"])
        for conf in (None, IN_HEADER)
    ]
    records = columns([value] * 5, [*(key for key, _ in keys), b"\0k"], [*(own for _, own in keys), None])
    assert outcomes(flags, records) == [encode_key({"id": 7})] * 4 + [b"s\0k"]
    grown, _ = registry.avro({"id": 7, "zone": None}, None, MessageField.KEY, id="int", zone=["null", "int"])
    assert outcomes(flags, columns([value], [grown])) == [encode_key({"id": 7})]


def test_unknown_ids_are_asked_for_once_and_slowly(registry, monkeypatch):
    monkeypatch.setattr(schemas, "_LACKED_SECONDS", 3600)
    monkeypatch.setattr(schemas.time, "sleep", (pauses := []).append)
    records = columns([b"\0\0\0\1%c\2a" % (n % 10) for n in range(1000)])
    for _ in range(2):
        reading = read(f"{registry.flag} --key id", records)
    assert (len(reading.problems), len(registry.requests), len(pauses)) == (1000, 10, 10)
    assert str(reading.problems[0]) == "the schema registry has no schema with the id 256"


def test_a_flood_of_unknown_ids_is_asked_for_in_turns_whose_answers_last(registry, monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(schemas, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=lambda _: None))
    flags, records = f"{registry.flag} --key id", columns([b"\0\0\0\1%c\2a" % n for n in range(50)])
    (context := copy_context()).run(FETCHED_AT.set, clock[0])
    for asked in (20, 40):
        clock[0] += 60
        with pytest.raises(ConnectionError, match="many schema ids"):
            context.run(outcomes, flags, records)
        assert len(registry.requests) == asked
    assert (context.run(outcomes, flags, records), len(registry.requests)) == (["unparseable"] * 50, 50)


def test_a_flood_of_unknown_ids_holds_up_no_signal(registry, traffic, tmp_path):
    traffic.send([Message(b"k", b"\0\0\1" + n.to_bytes(2, "big"), now_ms()) for n in range(20_000)])
    with Inline(
        tmp_path, traffic, rules=[*registry.flag.split(), "--key=id", "--allowed-lateness=1h"]
    ) as job:
        job.wait_for("it waited", lambda: "many schema ids" in job.output())
        job.send_signal(signal.SIGTERM)
        assert job.last_words()[0] == 0


def test_an_id_that_was_unknown_is_asked_for_again(registry, monkeypatch):
    monkeypatch.setattr(schemas, "_LACKED_SECONDS", 0)
    flags, records = f"{registry.flag} --key id", columns([b"\0\0\0\0\1\2a"])
    assert outcomes(flags, records) == ["unparseable"]
    registry.avro({"id": "a"}, id="string")
    assert outcomes(flags, records) == [b"sa"]


@pytest.mark.parametrize("fault", [401, 403, 404, 429, 500, "closed", "lost reference", "unreadable"])
def test_no_fault_of_the_registry_makes_a_record_invalid(registry, fault):
    records = batch(registry.protobuf(proto_class("bank.Payment")(id="a")))
    if fault == "closed":
        registry.close()
    elif fault == "lost reference":
        del registry.subjects["money.proto"]
    elif fault == "unreadable":
        registry.schemas[-1]["schemaType"] = "XML"
    else:
        registry.outage = fault
    with pytest.raises(ConnectionError, match="the schema 2 can't be had from the schema registry at http"):
        read(f"{registry.flag} --key id", records)


def test_a_pipeline_holds_only_the_reference_to_a_secret(registry, monkeypatch):
    records = [KafkaRecord(None, registry.avro({"id": key}, id="string")[0], [], 0) for key in "aba"]
    registry.login = "me:hunter2"
    config = {"basic.auth.user.info": "me:${env:SECRET}"}
    ReadKafka.parse_registry(registry.url, config)  # only the workers need have it
    monkeypatch.setenv("SECRET", "hunter2")
    parse = ReadKafka.parse_registry(registry.url, config)
    out = run_stream(DeduplicateEvents("id", allowed_lateness=10, parse=parse), records)
    assert [len(out[name]) for name in ("unique", "duplicates", "invalid")] == [2, 1, 0]
    assert b"hunter2" not in pickle.dumps(parse)
    with pytest.raises(ValueError, match="compare=CONTENT doesn't go with a schema registry"):
        DeduplicateEvents("id", allowed_lateness=10, parse=parse, compare=CONTENT)


@pytest.mark.parametrize("secret", ["hunter2\n", "hunter2 "])
@pytest.mark.parametrize("setting", ["bearer.auth.token={}", "proxy=me:{}", "proxy=http://me:{}"])
def test_no_error_shows_a_secret_that_the_client_refuses(registry, monkeypatch, setting, secret):
    monkeypatch.setenv("SECRET", secret)
    config = dict([setting.format("${env:SECRET}").split("=")])
    if "bearer.auth.token" in config:
        config["bearer.auth.credentials.source"] = "STATIC_TOKEN"
        config |= {"bearer.auth.logical.cluster": "a", "bearer.auth.identity.pool.id": "b"}
    with pytest.raises((ValueError, ConnectionError), match="schema registry") as raised:
        ReadKafka.parse_registry(registry.url, config)(KafkaRecord(None, b"\0\0\0\0\1", [], 0))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("{on} --content", "--content doesn't go with a schema registry.* with --key"),
        ("{on} --kafka-key --compare-content", "--compare-content doesn't go with a schema registry"),
        ("{on} --key id --keep latest --time t", "--keep latest compares whole records.* with --compare"),
        ("{on} --key id --parse json:loads", "--schema-registry or --parse, not both"),
        ("{on} --key id --schema-registry-config {file}", "Unrecognized properties: colour"),
        ("{on} --key id --schema-registry-config {file}.gone", "No such file"),
        ("--key id --schema-registry-config {file}", "needs --schema-registry"),
        ("--key id --schema-registry 127.0.0.1:1", "--schema-registry must start with http"),
        ("--key id --schema-registry http://me:hunter2@127.0.0.1:1", "give that as basic.auth.user.info"),
    ],
)
def test_refusals(flags, cause, tmp_path):
    (file := tmp_path / "registry.properties").write_text("colour=hunter2\ntimeout=3\n")
    with pytest.raises(UsageError, match=cause) as raised:
        settings_of(flags.format(on="--schema-registry http://127.0.0.1:1", file=file))
    assert "hunter2" not in str(raised.value)


def test_the_job_waits_for_the_registry_and_passes_values_as_they_are(registry, traffic, tmp_path):
    now, secret, config = now_ms(), tmp_path / "secret", tmp_path / "registry.properties"
    first, retry, other = (
        Message(b"k", value, now, tuple(headers))
        for value, headers in (
            registry.avro({"id": "a", "at": now}, id="string", at=MILLIS),
            registry.avro({"id": "a", "at": now}, IN_HEADER, id=["null", "string"], at=MILLIS),
            registry.protobuf(proto_class("bank.Payment")(id="b", at={"seconds": now // 1000})),
        )
    )
    registry.login = "me:hunter2"
    secret.write_text("stale")
    config.write_text(
        f"basic.auth.credentials.source=USER_INFO\nbasic.auth.user.info=me:${{directory:{tmp_path}:secret}}"
    )
    rules = [
        *registry.flag.split(),
        f"--schema-registry-config={config}",
        "--key=id",
        "--time=at",
        "--allowed-lateness=1h",
    ]
    table = [
        f"--output-db=sqlite:///{tmp_path}/t.db",
        "--output-table=t",
        "--column=id:text",
        "--column=at:timestamp",
    ]
    traffic.send([first, retry, other])
    with Inline(tmp_path, traffic, *table, rules=rules) as job:
        job.wait_for("it waited", lambda: "The job waits" in job.output() and "Unauthorized" in job.output())
        job.send_signal(signal.SIGTERM)
        assert job.last_words()[0] == 0
    with Inline(tmp_path, traffic, *table, rules=rules) as job:
        job.wait_for("it waited", lambda: "The job waits" in job.output())
        assert not traffic.received()
        secret.write_text("hunter2")
        job.wait_for("all came out", traffic.has_come_out)
    assert (job.output().count("Started, with"), "hunter2" in job.output()) == (1, False)
    received = sorted(traffic.received(), key=lambda record: record.serial)
    assert [record.output for record in received] == ["unique", "duplicates", "unique"]
    assert (received[0].message, received[1].message.value, received[2].message) == (
        first,
        retry.value,
        other,
    )
    with contextlib.closing(sqlite3.connect(tmp_path / "t.db")) as connection:
        assert connection.execute("SELECT id FROM t WHERE at IS NOT NULL ORDER BY id").fetchall() == [
            ("a",),
            ("b",),
        ]

"""The input topics of `benchmarks.kafka`: the same events in each form."""

import io
import json
from collections.abc import Callable, Collection
from typing import Any

import fastavro
import msgspec
from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from benchmarks.workload import events
from cluster.kafka import Kafka
from cluster.registry import Registry

AVRO = {
    "type": "record",
    "name": "Event",
    "fields": [
        {"name": "id", "type": "string"},
        {"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "payload", "type": "string"},
    ],
}
PROTOBUF = """name: "event.proto" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
message_type { name: "Event"
  field { name: "id" number: 1 type: TYPE_STRING }
  field { name: "time" number: 2 type_name: ".google.protobuf.Timestamp" }
  field { name: "payload" number: 3 type: TYPE_STRING } }"""


def encoders(registry: Registry) -> dict[str, Callable[[dict[str, Any]], bytes]]:
    """Confluent's serializers are slow, so they only give the frames."""
    client, schema = SchemaRegistryClient({"url": registry.url}), fastavro.parse_schema(AVRO)
    file = descriptor_pool.Default().AddSerializedFile(
        text_format.Parse(PROTOBUF, FileDescriptorProto()).SerializeToString()
    )
    kind = message_factory.GetMessageClass(file.message_types_by_name["Event"])
    avro_frame = AvroSerializer(client, json.dumps(AVRO))(
        next(events(1)), SerializationContext("avro", MessageField.VALUE)
    )[:5]
    protobuf_frame = ProtobufSerializer(kind, client)(
        kind(), SerializationContext("protobuf", MessageField.VALUE)
    )

    def avro(event: dict[str, Any]) -> bytes:
        fastavro.schemaless_writer(sink := io.BytesIO(), schema, event)
        return avro_frame + sink.getvalue()

    def protobuf(event: dict[str, Any]) -> bytes:
        time = {"seconds": event["time"] // 1000, "nanos": event["time"] % 1000 * 10**6}
        return protobuf_frame + kind(**event | {"time": time}).SerializeToString()

    def nested(event: dict[str, Any]) -> bytes:
        return msgspec.json.encode(
            {"meta": {"id": event["id"]}, "time": event["time"], "payload": event["payload"]}
        )

    return {"avro": avro, "protobuf": protobuf, "nested": nested}


def fill_topics(
    kafka: Kafka, registry: Registry, topics: Collection[str], count: int
) -> dict[str, tuple[int, set[bytes]]]:
    """Returns each topic's number of records, and its ids. The one named "short" gets a fifth."""
    kafka.create_topics(dict.fromkeys(topics, 1))
    producer = Producer({"bootstrap.servers": kafka.address, "queue.buffering.max.messages": 10**7})
    records, forms, filled = list(events(count)), encoders(registry), {}
    for topic in topics:
        own, encode = (
            records[: count // 5 if topic == "short" else count],
            forms.get(topic, msgspec.json.encode),
        )
        for event in own:
            headers = [("id", event["id"])] if topic == "header" else None
            producer.produce(topic, encode(event), event["id"], timestamp=event["time"], headers=headers)
        producer.flush()
        filled[topic] = len(own), {event["id"].encode() for event in own}
    return filled

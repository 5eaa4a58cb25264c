"""Kafka records as elements, and the `parse` functions for them. Stored elements name this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from json import JSONDecodeError
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Optional

from dedup_transforms.core.errors import BadRecord, Doubtful, tombstone
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.records.parsed import Beside, Parsed, Values
from dedup_transforms.core.records.reading import Function
from dedup_transforms.core.settings import Settings

if TYPE_CHECKING:
    from dedup_transforms.kafka.client.batch import Columns

KAFKA_KEY: Final = "$kafka_key"
TOPIC: Final = "$kafka_topic"
TOPIC_HEADER: Final = "dedup-topic"
"""Where the topic is a part of the key, records carry it, so that the key can be read in any output."""
_HEADER: Final = "$kafka_header:"
_FRAME_BYTES: Final = 5


# The field names are those that Beam's Kafka sink looks for, and its schemas want `Optional`.
class KafkaHeader(NamedTuple):
    key: str
    value: Optional[bytes]  # noqa: UP045


class KafkaRecord(NamedTuple):
    key: Optional[bytes]  # noqa: UP045
    value: Optional[bytes]  # noqa: UP045
    headers: Sequence[KafkaHeader]
    timestamp: Optional[int]  # noqa: UP045
    """Milliseconds since 1970."""


def value_of(record: KafkaRecord) -> bytes:
    if record.value is None:
        raise tombstone()
    return record.value


def several_events() -> BadRecord:
    return Doubtful("several_events", "the value holds several events: send each as a record of its own")


def _advise(value: bytes, _: ValueError) -> str:
    if value[:1] != b"\0" or len(value) < _FRAME_BYTES:
        return ""
    return (
        ". It starts as a schema registry frames Avro, Protobuf or JSON (with the schema id"
        f" {int.from_bytes(value[1:_FRAME_BYTES], 'big')}): give --schema-registry URL"
        " (parse=ReadKafka.parse_registry(url))"
    )


class _EventReader(JsonReader):
    def parse(self, value: bytes | None) -> Any:
        try:
            record = super().parse(value)
        except BadRecord as problem:
            error = problem.__context__
            if (
                isinstance(error, JSONDecodeError)
                and error.msg == "Extra data"
                and error.doc[error.pos] == "{"
            ):
                raise several_events() from None
            raise
        if type(record) is list and set(map(type, record)) == {dict}:
            raise several_events()
        return record


def read_events(values: Sequence[bytes | None], fields: tuple[str, ...] | None) -> Parsed:
    """JSON values that must each be one event."""
    return _EventReader(fields or (), _advise).read(values)


class JsonParser:
    """A `parse` function. Kafka's reader calls `read_batch` of any that has it."""

    def __call__(self, record: KafkaRecord) -> Any:
        return JsonReader(advise=_advise).parse(record.value)

    def read_batch(self, records: "Columns", fields: tuple[str, ...] | None) -> Parsed:
        """`fields` are all that will be read, or None."""
        return read_events(records.values, fields)


parse_json: Final = JsonParser()


def parse_batch(parse: Any, records: "Columns", fields: tuple[str, ...] | None) -> Parsed:
    found: Parsed = (
        parse.read_batch(records, fields)
        if hasattr(parse, "read_batch")
        else Values.of(records.elements(), parse)
    )
    return found


def header_field(name: str) -> str:
    return f"{_HEADER}{name}"


@dataclass(frozen=True)
class KeyBesideValue:
    """A `parse` function that adds fields to those of `inner`: KAFKA_KEY, TOPIC, or a `header_field`.

    With no `inner`, the value is left as bytes, in the field "value". Stored settings hold the fields' names.
    """

    inner: Function | None
    names: tuple[str, ...] = (KAFKA_KEY,)

    def __call__(self, record: KafkaRecord) -> dict[str, Any]:
        fields = self.inner(record) if self.inner else {"value": value_of(record)}
        headers = dict(record.headers)
        own = {
            name: [record.key if name == KAFKA_KEY else headers.get(_header_of(name))] for name in self.names
        }
        found: dict[str, Any] = Beside(Values([fields]), 1, own).record(0)
        return found

    def read_batch(self, records: "Columns", fields: tuple[str, ...] | None) -> Parsed:
        columns = {
            name: records.keys if name == KAFKA_KEY else records.header(_header_of(name))
            for name in self.names
        }
        if self.inner:
            own = fields and tuple(name for name in fields if name not in columns)
            return Beside(parse_batch(self.inner, records, own), len(records), columns)
        problems = {at: tombstone() for at, value in enumerate(records.values) if value is None}
        return Beside(None, len(records), {"value": records.values, **columns}, problems)


def _header_of(field: str) -> str:
    return TOPIC_HEADER if field == TOPIC else field.removeprefix(_HEADER)


def is_keyed_as_in_kafka(settings: Settings) -> bool:
    """Whether the idempotency key is the Kafka key, and nothing else."""
    return settings.selected.get("key") == ("key" if settings.parse is None else KAFKA_KEY,)

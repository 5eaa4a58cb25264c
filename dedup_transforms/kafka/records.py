"""Kafka records as elements, and the `parse` functions for them. Stored elements name this module."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from json import JSONDecodeError
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Optional

from dedup_transforms.core.errors import BadRecord, Doubtful, tombstone
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.records.parsed import Beside, Parsed, Values
from dedup_transforms.core.settings import Settings

if TYPE_CHECKING:
    from dedup_transforms.kafka.client.batch import Columns

KAFKA_KEY: Final = "$kafka_key"
DECODED_KEY: Final = "$kafka_key_by_schema"
"""The Kafka key as `inner.read_keys` has it."""
TOPIC: Final = "$kafka_topic"
TOPIC_HEADER: Final = "dedup-topic"
"""Where the topic is a part of the key, records carry it, so that the key can be read in any output."""
_HEADER: Final = "$kafka_header:"
_FRAME_BYTES: Final = 5
FETCHED_AT: Final = ContextVar[float | None]("fetched_at", default=None)
"""By the monotonic clock. It is set by a reader that parses its batch again after a ConnectionError."""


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


def misfit() -> BadRecord:
    return BadRecord("unparseable", "the value's bytes don't fit its schema")


def holds_events(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) == {dict}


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


def _finds_more_objects(error: BaseException | None) -> bool:
    return isinstance(error, JSONDecodeError) and error.msg == "Extra data" and error.doc[error.pos] == "{"


class _EventReader(JsonReader):
    def parse(self, value: bytes | None) -> Any:
        try:
            record = super().parse(value)
        except BadRecord as problem:
            if _finds_more_objects(problem.__context__):
                raise several_events() from None
            raise
        if holds_events(record):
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
    """A `parse` function that adds to the fields of `inner` the Kafka key, the topic, or `header_field`s.

    With no `inner`, the value is left as bytes, in the field "value". Stored settings hold the fields' names.
    """

    inner: Any
    names: tuple[str, ...] = (KAFKA_KEY,)
    topics: tuple[str, ...] = ()

    @property
    def has_schemas(self) -> bool:
        return hasattr(self.inner, "has_schemas")

    def __call__(self, record: KafkaRecord) -> Any:
        fields = self.inner(record) if self.inner else {"value": value_of(record)}
        headers = dict(record.headers)
        return Beside(
            Values([fields]), 1, self._columns([record.key], lambda name: [headers.get(name)])
        ).record(0)

    def read_batch(self, records: "Columns", fields: tuple[str, ...] | None) -> Parsed:
        columns = self._columns(records.keys, records.header)
        if self.inner is None:
            problems = {at: tombstone() for at, value in enumerate(records.values) if value is None}
            return Beside(None, len(records), {"value": records.values, **columns}, problems)
        own = fields and tuple(name for name in fields if name not in columns)
        parsed = parse_batch(self.inner, records, own)
        unasked = Values.of_all(parsed).values if own == () else ()  # no column would show their faults
        problems = {at: found for at, found in enumerate(unasked) if isinstance(found, BadRecord)}
        return Beside(parsed, len(records), columns, problems)

    def _columns(self, keys: list[Any], header: Callable[[str], list[Any]]) -> dict[str, list[Any]]:
        def column(name: str) -> Any:
            if name in (KAFKA_KEY, DECODED_KEY):
                return keys if name == KAFKA_KEY else self.inner.read_keys(self.topics, keys, header)
            return header(TOPIC_HEADER if name == TOPIC else name.removeprefix(_HEADER))

        return {name: column(name) for name in self.names}


def value_parser(parse: Any) -> Any:
    return parse.inner if isinstance(parse, KeyBesideValue) else parse


def is_keyed_as_in_kafka(settings: Settings) -> bool:
    """Whether the idempotency key is the Kafka key, and nothing else."""
    return settings.selected.get("key") in (
        [("key",)] if settings.parse is None else [(KAFKA_KEY,), (DECODED_KEY,)]
    )

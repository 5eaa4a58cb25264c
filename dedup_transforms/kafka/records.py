"""Kafka records as elements, and the `parse` functions for them. Stored elements name this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Final, NamedTuple, Optional

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.json_reader import JsonReader
from dedup_transforms.core.records.parsed import Beside, Parsed, Values
from dedup_transforms.core.records.reading import Function
from dedup_transforms.core.settings import Settings

if TYPE_CHECKING:
    from dedup_transforms.kafka.client.batch import Columns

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
        raise _tombstone()
    return record.value


def _tombstone() -> BadRecord:
    return BadRecord("unparseable", "the record is a tombstone: it has no value")


def _advise(value: bytes, _: ValueError) -> str:
    if value[:1] != b"\0" or len(value) < _FRAME_BYTES:
        return ""
    return (
        ". It starts as a schema registry frames Avro, Protobuf or JSON (with the schema id"
        f" {int.from_bytes(value[1:_FRAME_BYTES], 'big')}). Take the key from --kafka-key or --key-header, or"
        " give DeduplicateEvents the registry's deserializer as parse"
    )


@dataclass(frozen=True)
class JsonParser:
    """A `parse` function. Kafka's reader calls `read_batch` of any that has it."""

    exact_numbers: ClassVar[bool] = True
    """Tells the extractor that state of an earlier release may have had these numbers rounded."""

    def __call__(self, record: KafkaRecord) -> Any:
        return JsonReader(advise=_advise).parse(record.value)

    def read_batch(self, records: "Columns", fields: tuple[str, ...] | None) -> Parsed:
        """`fields` are all that will be read, or None."""
        return JsonReader(fields, _advise).read(records.values)


parse_json: Final = JsonParser()


def parse_batch(parse: Any, records: "Columns", fields: tuple[str, ...] | None) -> Parsed:
    found: Parsed = (
        parse.read_batch(records, fields)
        if hasattr(parse, "read_batch")
        else Values.of(records.elements(), parse)
    )
    return found


@dataclass(frozen=True)
class KeyBesideValue:
    """A `parse` function that adds the Kafka key, or a header's last value, as the field `name`.

    With no `json`, the value is left as bytes, in the field "value".
    """

    json: Function | None
    header: str | None = None
    exact_numbers: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "$kafka_key" if self.header is None else f"$kafka_header:{self.header}"

    def __call__(self, record: KafkaRecord) -> dict[str, Any]:
        key = record.key if self.header is None else dict(record.headers).get(self.header)
        return {**(self.json(record) if self.json else {"value": value_of(record)}), self.name: key}

    def read_batch(self, records: "Columns", fields: tuple[str, ...] | None) -> Parsed:
        columns = {self.name: records.keys if self.header is None else records.header(self.header)}
        if self.json:
            own = fields and tuple(name for name in fields if name != self.name)
            return Beside(parse_batch(self.json, records, own), len(records), columns)
        problems = {at: _tombstone() for at, value in enumerate(records.values) if value is None}
        return Beside(None, len(records), {"value": records.values, **columns}, problems)


def is_keyed_as_in_kafka(settings: Settings) -> bool:
    """Whether the idempotency key is the Kafka key, and nothing else."""
    key = settings.selected.get("key")
    return key == ("key",) if settings.parse is None else key == (KeyBesideValue(None).name,)

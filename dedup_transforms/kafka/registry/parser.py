"""The `parse` function for Avro, Protobuf and JSON Schema in Confluent's framing."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from dedup_transforms.core.errors import BadRecord, SettingError, tombstone
from dedup_transforms.core.records.parsed import Parsed, Values, read_in_groups
from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.client.properties import NotOnThisMachine, check_references
from dedup_transforms.kafka.records import KafkaRecord

if TYPE_CHECKING:
    from dedup_transforms.kafka.registry.schemas import Registry

_VALUE_ID: Final = "__value_schema_id"
_KEY_ID: Final = "__key_schema_id"
_FRAME_BYTES: Final = (5, 17, *[0] * 254)
"""By the first byte: an id follows it, or a GUID."""


class RegistryParser:
    """A `parse` function for values in a schema registry's framing. It needs the extra `registry`.

    Args:
        url: The registry's, or several with commas between.
        config: Settings of confluent-kafka's `SchemaRegistryClient`. `${env:NAME}` and `${file:PATH:KEY}` in
            a value are read on the workers.
    """

    has_schemas: Final = True

    def __init__(self, url: str, config: Mapping[str, Any] | None = None) -> None:
        if not all(own.strip().startswith(("http://", "https://")) for own in url.split(",")):
            raise SettingError("$schema_registry must start with http:// or https://")
        if "@" in url:
            raise SettingError("$schema_registry would show its login: give that as basic.auth.user.info")
        self.url, self._settings = url, tuple({**(config or {}), "url": url}.items())
        for name, value in self._settings:
            check_references(name, str(value))
        try:
            with suppress(NotOnThisMachine):  # the workers may have it
                self._registry().connect()
        except ImportError as error:
            raise SettingError(
                "$schema_registry needs the extra `registry` of dedup-transforms: $cause", cause=str(error)
            ) from error

    def __call__(self, record: KafkaRecord) -> Any:
        return self._read([record.value], [dict(record.headers).get(_VALUE_ID)], None).record(0)

    def read_batch(self, records: Columns, fields: tuple[str, ...] | None) -> Parsed:
        return self._read(records.values, records.header(_VALUE_ID), fields)

    def read_keys(
        self, topics: Sequence[str], keys: list[Any], header: Callable[[str], list[Any]]
    ) -> list[Any]:
        """Decoded only if one of the topics has schemas for its keys, since a number's bytes look framed."""
        keys, ids = list(keys), header(_KEY_ID)
        framed = [at for at, key in enumerate(keys) if key is not None and (ids[at] or key[:1] == b"\0")]
        if framed and any(self._registry().has_subject(f"{topic}-key") for topic in topics):
            parsed = self._read([keys[at] for at in framed], [ids[at] for at in framed], None)
            for at, key in zip(framed, Values.of_all(parsed).values, strict=True):
                keys[at] = keys[at] if isinstance(key, BadRecord) else _without_nulls(key)
        return keys

    def _read(
        self, values: Sequence[bytes | None], ids: list[bytes | None], fields: tuple[str, ...] | None
    ) -> Parsed:
        if any(ids):  # a header holds just what the prefix would
            values = [v if v is None else (own or b"") + v for own, v in zip(ids, values, strict=True)]
        frames = [value and value[: _FRAME_BYTES[value[0]]] for value in values]
        return read_in_groups(values, frames, partial(self._read_alike, fields))

    def _read_alike(
        self, fields: tuple[str, ...] | None, frame: bytes | None, values: Sequence[bytes]
    ) -> Parsed:
        if frame is None:
            raise tombstone()
        if not frame or (start := len(frame)) < _FRAME_BYTES[frame[0]]:
            raise BadRecord("unparseable", "the value has no schema id, neither at its start nor in a header")
        return self._registry().decoder(frame)(values, start, fields)

    def _registry(self) -> "Registry":
        from dedup_transforms.kafka.registry.schemas import registry_of

        return registry_of(self._settings)


def _without_nulls(key: Any) -> Any:
    """So that it stays the same when its schema gains a nullable field."""
    if not isinstance(key, dict):
        return key
    return {name: _without_nulls(member) for name, member in key.items() if member is not None}

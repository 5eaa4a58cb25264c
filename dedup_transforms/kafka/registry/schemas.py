"""Asking the registry for schemas. Only its word that it lacks one is a record's fault."""

import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Final, TypeVar
from uuid import UUID

from cachetools import LRUCache
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.parsed import Parsed
from dedup_transforms.kafka.client.cursor import MOST_RECORDS
from dedup_transforms.kafka.client.properties import NotOnThisMachine, resolve
from dedup_transforms.kafka.records import FETCHED_AT, read_events
from dedup_transforms.kafka.registry.avro import AvroDecoder
from dedup_transforms.kafka.registry.protobuf import ProtobufDecoder, is_built_in

Decoder = Callable[[Sequence[bytes], int, tuple[str, ...] | None], Parsed]
"""It takes values, the length of their frame, and the fields that will be read."""
Found = TypeVar("Found")

_NO_SUBJECT: Final = 40401
_NO_SCHEMA: Final = 40403
_LACKED_SECONDS: Final = 5
_MISSES_A_SECOND: Final = 20
_QUOTED: Final = re.compile(r"(?<=header value) .*|(?<=proxy URL) .*|(?<=Invalid port):.*", re.DOTALL)
"""Where the client's errors show a setting, which may be a secret."""
# The client's own retries would keep the job from its signals and checkpoints.
_DEFAULTS: Final = {"timeout": 10, "max.retries": 0}
_NUMBERS: Final = ("timeout", "cache.", "max.retries", "retries.")


class _Lacked(Exception):
    pass


class Registry:
    """Its methods raise ConnectionError for all that time, or whoever runs the registry, can mend."""

    def __init__(self, settings: tuple[tuple[str, Any], ...]) -> None:
        self._settings, self._lock = dict(settings), threading.Lock()
        self._client: SchemaRegistryClient | None = None
        self._found: dict[bytes | str, Any] = {}
        self._lacked_at = LRUCache[bytes | str, float](4 * MOST_RECORDS)  # a batch's keys and values fit
        self._misses = 0

    def connect(self) -> SchemaRegistryClient:
        """Sends no request. Raises ValueError for settings that the client doesn't take."""
        config: dict[str, Any] = dict(_DEFAULTS)
        try:
            for name, given in self._settings.items():
                value = resolve(name, given) if isinstance(given, str) else given
                config[name] = float(value) if name.startswith(_NUMBERS) else value
            if config.get("basic.auth.credentials.source") == "USER_INFO":  # Java's word for the default
                del config["basic.auth.credentials.source"]
            return SchemaRegistryClient(config)
        except NotOnThisMachine:
            raise
        except FileNotFoundError:
            raise NotOnThisMachine("the schema registry's settings name a file that is not here") from None
        except Exception as error:  # httpx has errors of its own
            raise ValueError(
                f"the schema registry's client can't start with these settings: {_QUOTED.sub('', str(error))}"
            ) from None

    def decoder(self, frame: bytes) -> Decoder:
        name = int.from_bytes(frame[1:], "big") if frame[0] == 0 else str(UUID(bytes=frame[1:]))
        if decoder := self._ask(frame, f"the schema {name}", partial(_load, name)):
            return decoder
        raise BadRecord("unparseable", f"the schema registry has no schema with the id {name}")

    def has_subject(self, subject: str) -> bool:
        return bool(self._ask(subject, f"the subject {subject}", partial(_versions, subject)))

    def _ask(
        self, key: bytes | str, what: str, load: Callable[[SchemaRegistryClient], Found]
    ) -> Found | None:
        """A flood of misses hands a reader back to its signals and checkpoints, and its answers last."""
        with self._lock:
            fetched_at, now = FETCHED_AT.get(), time.monotonic()
            is_lacked = (fetched_at or now) - self._lacked_at.get(key, -math.inf) < _LACKED_SECONDS
            if key not in self._found and not is_lacked:
                try:
                    self._client = self._client or self.connect()
                    self._found[key] = load(self._client)
                except _Lacked:
                    self._lacked_at[key], self._misses = now, self._misses + 1
                    time.sleep(1 / _MISSES_A_SECOND)
                    if fetched_at and now - fetched_at > 1 and not self._misses % _MISSES_A_SECOND:
                        raise ConnectionError("they have many schema ids that the registry lacks") from None
                except Exception as error:
                    self._client = None  # the next one reads its secrets anew
                    raise ConnectionError(
                        f"{what} can't be had from the schema registry at {self._settings['url']}:"
                        f" {type(error).__name__}: {_QUOTED.sub('', str(error))}"
                    ) from None
            return self._found.get(key)


registry_of: Final = cache(Registry)
"""One for each process, since runners copy a parser at will."""


def _versions(subject: str, client: SchemaRegistryClient) -> list[int]:
    return _unless_lacked(_NO_SUBJECT, partial(client.get_versions, subject, deleted=True))


def _unless_lacked(code: int, ask: Callable[[], Found]) -> Found:
    """A 404 with another code comes from a wrong URL, or a proxy."""
    try:
        return ask()
    except SchemaRegistryError as error:
        if error.error_code == code:
            raise _Lacked from None
        raise


def _load(name: int | str, client: SchemaRegistryClient) -> Decoder:
    get: Any = client.get_schema if isinstance(name, int) else client.get_schema_by_guid
    schema = _unless_lacked(_NO_SCHEMA, partial(get, name))
    if schema.schema_type == "JSON":
        return lambda values, start, fields: read_events([value[start:] for value in values], fields)
    if schema.schema_type == "PROTOBUF":
        client.clear_caches()  # type: ignore[no-untyped-call]  # or it gives the text again
        schema = get(name, fmt="serialized")
        return ProtobufDecoder(schema.schema_str, _referenced(client, schema, "serialized", {}))
    return AvroDecoder(schema.schema_str, _referenced(client, schema, None, {}))


def _referenced(
    client: SchemaRegistryClient, schema: Schema, form: str | None, found: dict[str, str]
) -> dict[str, str]:
    """By name, each after those that it needs."""
    references: Any = schema.references or ()
    for reference in references:
        if reference.name not in found and not is_built_in(reference.name):
            own: Any = client.get_version(reference.subject, reference.version, True, form).schema
            _referenced(client, own, form, found)
            found[reference.name] = own.schema_str
    return found

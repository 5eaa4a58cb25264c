"""JSON values as records, in bulk. Numbers are exact, and what Python's own `json` writes is read."""

import codecs
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, Final

import msgspec

from dedup_transforms.core.errors import BadRecord, Doubtful, tombstone
from dedup_transforms.core.records.fields import MISSING, Field, get_column, get_field, get_fields
from dedup_transforms.core.records.json_numbers import read_json, read_number
from dedup_transforms.core.records.json_structure import is_too_deep
from dedup_transforms.core.records.keys import MAX_DEPTH

LONGEST_SHALLOW: Final = 2 * MAX_DEPTH
"""A value this short has no room to close too many brackets."""
_AT_ONCE: Final = 256
_FAILURES: Final = (ValueError, TypeError, RecursionError)


@dataclass(frozen=True)
class JsonReader:
    """Builds only the members that `names` need, or else whole records. With `names`, objects are expected.

    `advise(value, error)` gives words to end the message of a value that is not JSON.
    """

    names: tuple[str, ...] | None = None
    advise: Callable[[bytes, ValueError], str] | None = None

    def read(self, values: Sequence[bytes | None]) -> "JsonRecords":
        shape, records, apart = _shape(self.names), list[Any](), {}
        for start in range(0, len(values), _AT_ONCE):
            some: Sequence[Any] = values[start : start + _AT_ONCE]
            if (decoded := shape.decode_each(some)) is not None:
                records += decoded
                continue
            for value in some:
                if (decoded := shape.decode_each([value])) is None:
                    try:
                        apart[len(records)] = self.parse(value)
                    except BadRecord as problem:
                        apart[len(records)] = problem
                records += decoded or [shape.blank]
        return JsonRecords(records, shape.slots, apart)

    def read_lines(self, data: bytes, count: int, long_lines: Iterable[bytes]) -> "JsonRecords | None":
        """Faster, for lines that each hold a value or more. None unless they are `count` plain records."""
        shape = _shape(self.names)
        with suppress(*_FAILURES):
            if _is_safe(data, long_lines) and len(records := shape.decoder.decode_lines(data)) == count:
                return JsonRecords(records, shape.slots, {})
        return None

    def parse(self, value: bytes | None) -> Any:
        """One whole record. Raises BadRecord."""
        if value is None:
            raise tombstone()
        _refuse_deep(value)
        try:  # files that were joined have marks inside
            return read_json(value.removeprefix(codecs.BOM_UTF8).decode())
        except ValueError as error:
            cause = "is not valid text"
            if isinstance(error, json.JSONDecodeError):
                cause = f"is not JSON: {error.msg} (character {error.pos + 1})"
            advice = self.advise(value, error) if self.advise else ""
            raise BadRecord("unparseable", f"the record {cause}{advice}") from None


def load_json(element: Any) -> Any:
    """As `json.loads`, but with a `JsonReader`'s numbers, and its limit on nesting."""
    if isinstance(element, str | bytes) and len(element) > LONGEST_SHALLOW:
        _refuse_deep(element.encode(errors="replace") if isinstance(element, str) else element)
    return read_json(element)


def _refuse_deep(value: bytes) -> None:
    if len(value) > LONGEST_SHALLOW and is_too_deep(value):
        raise Doubtful("unparseable", f"the record is nested more than {MAX_DEPTH} levels deep")


class JsonRecords:
    """`apart` are those, by position, that were parsed whole or not at all."""

    def __init__(self, records: list[Any], slots: dict[str, str], apart: dict[int, Any]) -> None:
        self._records, self._slots, self._apart = records, slots, apart
        self.built = None if slots or apart else records
        """All of them, if they need no more work."""

    def __len__(self) -> int:
        return len(self._records)

    def column(self, name: Field) -> list[Any]:
        """It has MISSING for what a record lacks."""
        if isinstance(name, str) and name in self._slots:
            values = get_column(self._member, name)
        else:
            values = get_fields(
                list(map(self._as_built, self._records)) if self._slots else self._records, name
            )
        for position, record in self._apart.items():
            values[position] = MISSING if isinstance(record, BadRecord) else get_field(record, name)
        return values

    def record(self, position: int) -> Any:
        if position not in self._apart:
            return self._as_built(self._records[position]) if self._slots else self._records[position]
        if isinstance(record := self._apart[position], BadRecord):
            raise record
        return record

    def _member(self, name: str) -> list[Any]:
        return list(map(attrgetter(self._slots[name]), self._records))

    def _as_built(self, record: Any) -> dict[str, Any]:
        return {name: v for name, slot in self._slots.items() if (v := getattr(record, slot)) is not MISSING}


class _Shape:
    def __init__(self, names: tuple[str, ...] | None) -> None:
        paths = [name.split(".") for name in names or ()]
        built = sorted({".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)})
        # msgspec can't name a member that JSON has to escape.
        if not all(name.isprintable() and not {*name} & {*'"\\'} for name in built):
            built = []
        self.slots = {name: f"member{serial}" for serial, name in enumerate(built)}
        members = [
            (slot, Any, msgspec.field(default=MISSING, name=name)) for name, slot in self.slots.items()
        ]
        whole = Any if names is None else dict
        kind: Any = msgspec.defstruct("Members", members, gc=False) if members else whole
        self.decoder = msgspec.json.Decoder(kind, float_hook=read_number)
        self.blank = self.decoder.decode(b"{}")

    def decode_each(self, values: Sequence[bytes]) -> list[Any] | None:
        try:
            suspects = values if max(map(len, values)) > LONGEST_SHALLOW else ()
            return list(map(self.decoder.decode, values)) if _is_safe(b"\n".join(values), suspects) else None
        except _FAILURES:
            return None


_shape: Final = cache(_Shape)


def _is_safe(data: bytes, suspects: Iterable[bytes]) -> bool:
    """msgspec doesn't check the text that it skips, and its own limit on nesting moves with the stack."""
    return (data.isascii() or bool(data.decode())) and not any(map(is_too_deep, suspects))

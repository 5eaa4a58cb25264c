"""Reading named fields from mappings, rows, tuples, dataclasses, protobuf messages and plain objects."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from types import SimpleNamespace
from typing import Any, Final

from dedup_transforms.core.records.frames import refuse_frame


class Computed:
    """A field that is worked out from a record's others. `Expression` is the one kind."""

    def evaluate(self, record: Any) -> Any:
        raise NotImplementedError


Name = str | int
Field = Name | Computed

MISSING: Final[Any] = object()


class ClassName(str):
    """Among a record's members, the name of its class."""


_INDEX = re.compile(r"[0-9]{1,9}")


def get_field(record: Any, name: Field) -> Any:
    """Returns the value of a field name or an `Expression`. A name is tried whole, then as a dotted path.

    For what the record lacks, a name gives MISSING and an expression None. An expression may raise.
    """
    if type(name) is not str and isinstance(name, Computed):
        return name.evaluate(record)
    value = record.get(name, MISSING) if type(record) is dict else _member(record, name)
    if value is not MISSING or isinstance(name, int):
        return value
    dot = name.find(".")
    while dot >= 0:
        parent = _member(record, name[:dot])
        if parent is not MISSING and (value := get_field(parent, name[dot + 1 :])) is not MISSING:
            return value
        dot = name.find(".", dot + 1)
    return MISSING


def get_column(member: Callable[[str], list[Any]], name: str) -> list[Any]:
    """`get_field` of many records. `member(name)` gives each one's member of just that name, or MISSING."""
    values = member(name)
    for dot in re.finditer(r"\.", name):
        if object not in (kinds := set(map(type, values))):
            break
        found = get_fields(member(name[: dot.start()]), name[dot.end() :])
        if len(kinds) > 1:
            found = [other if own is MISSING else own for own, other in zip(values, found, strict=True)]
        values = found
    return values


def get_fields(records: Sequence[Any], name: Field) -> list[Any]:
    if isinstance(name, str) and set(map(type, records)) == {dict}:
        return get_column(lambda own: list(map(dict.get, records, repeat(own), repeat(MISSING))), name)
    return [record if record is MISSING else get_field(record, name) for record in records]


def members(record: Any) -> Mapping[Any, Any] | None:
    """Returns all of a record's named fields, or None for a value that is more, or less, than named fields.

    A record whose class can carry meaning has the class's name under None: Paid(7) is not Refunded(7).
    """
    if isinstance(record, Mapping):
        return record
    kind = type(record)
    if isinstance(record, SimpleNamespace) or (kind.__name__ == "Row" and hasattr(record, "as_dict")):
        return dict(vars(record))
    if _is_protobuf(record):
        named = {field.name: _from_protobuf(field, value) for field, value in record.ListFields()}
    elif isinstance(record, tuple) and hasattr(record, "_fields"):
        named = dict(zip(record._fields, record, strict=True))
        if kind.__name__.startswith("BeamSchema_"):  # what a Row becomes in a shuffle
            return named
    elif dataclasses.is_dataclass(record):
        named = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    elif not (named := _attributes(record)):
        return None
    return {**named, None: ClassName(kind.__name__)}


def _attributes(record: Any) -> dict[str, Any]:
    """The attributes of an object that is nothing else, as the copy protocol tells; otherwise none."""
    if callable(record) or isinstance(record, str | bytes | tuple | list):
        return {}
    _, arguments, state, items, pairs = (*record.__reduce_ex__(2), None, None, None)[:5]
    if arguments != (type(record),) or items or pairs:
        return {}
    parts = state if isinstance(state, tuple) else (state,)  # a class with slots has two
    if not all(isinstance(part, dict | None) for part in parts):
        return {}
    return {name: value for part in parts for name, value in (part or {}).items()}


def without(record: Any, name: Name) -> Any:
    """Returns the record less one field, found as `get_field` finds it. The record is not changed."""
    named = members(record)
    if named is None and isinstance(record, tuple | list):
        named = dict(enumerate(record))
    if named is None:
        return record
    if (unwanted := _slot(record, named, name)) in named:
        return {slot: value for slot, value in named.items() if slot != unwanted}
    if isinstance(name, str):
        for dot in re.finditer(r"\.", name):
            parent, rest = _slot(record, named, name[: dot.start()]), name[dot.end() :]
            if parent in named and get_field(named[parent], rest) is not MISSING:
                return {**named, parent: without(named[parent], rest)}
    return record


def _slot(record: Any, named: Mapping[Any, Any], name: Name) -> Any:
    index = _as_index(name)
    if index is None or not isinstance(record, tuple | list) or not -len(record) <= index < len(record):
        return name
    return list(named)[index % len(record)]


def _member(record: Any, name: Name) -> Any:
    if type(record) is dict or isinstance(record, Mapping):
        return record.get(name, MISSING)
    index = _as_index(name)
    if isinstance(record, tuple | list) and index is not None:
        return record[index] if -len(record) <= index < len(record) else MISSING
    if isinstance(name, int):
        refuse_frame(record)
        return MISSING
    if _is_protobuf(record):
        # ListFields leaves out what is unset, where getattr would make up a default.
        for field, value in record.ListFields():
            if field.name == name:
                return _from_protobuf(field, value)
        return MISSING
    value = getattr(record, name, MISSING)
    if value is MISSING or callable(value):
        refuse_frame(record)
        return MISSING
    return value


def _as_index(name: Name) -> int | None:
    if isinstance(name, int):
        return name
    return int(name) if _INDEX.fullmatch(name) else None


def _is_protobuf(record: Any) -> bool:
    return hasattr(record, "ListFields") and hasattr(record, "DESCRIPTOR")


def _from_protobuf(field: Any, value: Any) -> Any:
    """Turns protobuf's own containers into Python's."""
    if field.message_type is not None and field.message_type.GetOptions().map_entry:
        return dict(value)
    return list(value) if hasattr(value, "extend") else value

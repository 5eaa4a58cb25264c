"""From a record to what the rules need of it: its key, its time and its payload's digest."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from dedup_transforms.core.errors import (
    BadRecord,
    Reason,
    SettingError,
    SettingTypeError,
    as_bad_record,
    brief,
    call,
)
from dedup_transforms.core.micros import LATEST, DurationLike, read_duration, show_duration, show_time
from dedup_transforms.core.records.expression import Expression
from dedup_transforms.core.records.fields import MISSING, Field, Name, get_field, without
from dedup_transforms.core.records.frames import frame_advice
from dedup_transforms.core.records.json_reader import load_json
from dedup_transforms.core.records.keys import CONTENT, TEXT_TAG, Content, encode_content, encode_key
from dedup_transforms.core.records.placeholders import check_key, is_suspect
from dedup_transforms.core.records.times import RepeatedHour, TimeReader
from dedup_transforms.core.rules.table import DIGEST, Rows

Function = Callable[[Any], Any]
Selector = Field | Sequence[Field] | Function | Content

_BLANK_KEYS: Final = frozenset(encode_key(blank) for blank in (None, "", float("nan")))
_EMPTY_COLLECTIONS: Final = (encode_key([]), encode_key({}))
_BARE_NAME: Final = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)


class KeyReader:
    """Reads a record's encoded key and, when `compare` is on, its payload's digest.

    Both raise BadRecord for a record that they can't read. With `of_groups`, the key only
    names a group of records, as blank text or an empty list can.
    """

    whole_fields: Collection[Field] | None = None
    """Where a schema can add fields to a record: the only ones that may hold a whole one."""

    def __init__(
        self,
        key: Selector,
        compare: Selector | None = None,
        ignore: Field | Sequence[Field] | None = None,
        *,
        of_groups: bool = False,
        allow_placeholders: bool = False,
    ) -> None:
        self._of_groups = of_groups
        self.allows_placeholders = allow_placeholders or of_groups
        self.has_class_names = True
        self.key = _read_selector(key, "key")
        self.compare = None if compare is None else _read_selector(compare, "compare")
        self.ignore = _read_ignored(ignore) if ignore or ignore == 0 else ()
        if self.ignore and CONTENT not in (self.key, self.compare):
            raise SettingError(
                "$ignore leaves fields out of CONTENT: use CONTENT as the $key, or to $compare"
            )
        if self.key is CONTENT and self.compare is not None:
            raise SettingError("$compare needs a $key other than CONTENT: equal contents never conflict")
        self._only_field = self.key[0] if isinstance(self.key, tuple) and len(self.key) == 1 else None

    def read_key(self, record: Any) -> bytes:
        try:
            if self._only_field is not None:
                value = get_field(record, self._only_field)
                if type(value) is str and value.isascii() and value.strip():  # the usual key, at less cost
                    encoded = TEXT_TAG + value.encode()
                    if not is_suspect(encoded):
                        return encoded
                return self._encode_whole(value, self._only_field)
            if isinstance(self.key, tuple):
                return self._encode_parts(tuple(get_field(record, name) for name in self.key), self.key)
            if self.key is CONTENT:
                return self._encode_content(record)
            return self._encode_whole(call(self.key, record), None)
        except Exception as error:
            raise _blame(error, "bad_key", "the key can't be read", record) from _cause(error)

    def read_digest(self, record: Any) -> int:
        """A signed 64-bit digest of what `compare` names; 0 when it is off."""
        if self.compare is None:
            return 0
        try:
            if self.compare is CONTENT:
                encoded = self._encode_content(record)
            elif isinstance(self.compare, tuple):
                values = [get_field(record, name) for name in self.compare]
                self._refuse_records(values, self.compare, "bad_payload", "the compared")
                encoded = encode_content([None if v is MISSING else v for v in values], self.has_class_names)
            else:
                self._refuse_records(
                    [value := call(self.compare, record)], [None], "bad_payload", "the payload"
                )
                encoded = encode_content(value, self.has_class_names)
        except Exception as error:
            what = "the payload can't be compared (ignore leaves a field out, and compare names some)"
            raise _blame(error, "bad_payload", what, record) from _cause(error)
        return xxh3_64_intdigest(encoded) - 2**63

    def compares_nothing(self, rows: Rows) -> bool:
        """Whether there are rows, and none had a value in any field of `compare`."""
        if not isinstance(self.compare, tuple) or not len(rows):
            return False
        try:
            return bool((rows[:, DIGEST] == self.read_digest({})).all())
        except BadRecord:  # an expression that refuses null, so these rows had values
            return False

    def describe(self) -> dict[str, str]:
        """The settings that give stored keys their meaning, as text that is the same in every process."""
        return {
            "key": _describe(self.key),
            "compare": _describe(self.compare),
            "ignore": repr(sorted(self.ignore, key=repr)),
        }

    def _refuse_records(self, values: Sequence[Any], names: Sequence[Any], reason: Reason, what: str) -> None:
        for value, name in zip(values, names, strict=True) if self.whole_fields is not None else ():
            if _holds_record(value) and name not in (self.whole_fields or ()):
                raise BadRecord(
                    reason,
                    f"{what}{_named(name)} holds a whole record or a map, and a retry under a newer schema"
                    " could have more fields there: name those that count",
                )

    def _encode_whole(self, value: Any, source: Field | None) -> bytes:
        self._refuse_records([value], [source], "bad_key", "the key")
        if isinstance(value, tuple | list) and not isinstance(source, Name):
            encoded = self._encode_parts(tuple(value), range(len(value)))  # so (None, None) matches nothing
        elif (encoded := _encode_present(value)) == b"":
            raise BadRecord("missing_key", f"the key{_named(source)} is {_blank_word(value)}")
        if not self._of_groups and (encoded in _EMPTY_COLLECTIONS or _is_white_space(encoded)):
            word = "empty" if encoded in _EMPTY_COLLECTIONS else "blank"
            raise BadRecord("missing_key", f"the key{_named(source)} is {word}")
        if not self.allows_placeholders:
            check_key(encoded, _named(source))
        return encoded

    def _encode_parts(self, values: tuple[Any, ...], names: Sequence[Field], is_part: bool = False) -> bytes:
        self._refuse_records(values, names, "bad_key", "the key")
        is_part |= len(values) > 1
        for value, name in zip(values, names, strict=True):
            if isinstance(name, Expression) and isinstance(value, list):
                self._encode_parts(tuple(value), range(len(value)), is_part)
            elif not (part := _encode_present(value)):
                hint = _default_hint(names, name)
                raise BadRecord("missing_key", f"the key{_named(name)} is {_blank_word(value)}{hint}")
            elif not self.allows_placeholders and is_suspect(part):
                check_key(part, _named(name), is_part)
        return encode_key(values)

    def _encode_content(self, record: Any) -> bytes:
        for name in self.ignore:
            record = without(record, name)
        return encode_content(record, self.has_class_names)


class EventTimeReader:
    """Reads a record's event time, and refuses one that is too far ahead of the wall clock.

    A local time in a repeated hour is two instants. It is judged and remembered by the later, so that it is
    not late, and believed no further than the earlier, so that it makes no other record late.
    """

    def __init__(
        self,
        event_time: Field | Function | None,
        times: TimeReader,
        max_future: DurationLike | None,
        lifetime: int | None = None,
    ) -> None:
        if not (event_time is None or callable(event_time) or is_field(event_time)):
            raise SettingTypeError(
                "$event_time must be a field name or a function, not $value", value=brief(event_time)
            )
        if event_time is None and (times.unit or times.format or times.zone):
            raise SettingError(
                "$time_unit, $time_format and $timezone say how to read $event_time: give it too"
            )
        self.event_time = event_time
        self.times = times
        self.max_future = None if max_future is None else read_duration(max_future, "max_future")
        self._lifetime = lifetime

    def read_time(self, record: Any, now: int = LATEST) -> int:
        return self.read_value(self.find(record), now)[1]

    def find(self, record: Any) -> Any:
        """The value that is the record's time. Raises BadRecord."""
        source = self.event_time
        assert source is not None
        try:
            return call(source, record) if callable(source) else get_field(record, source)
        except Exception as error:
            raise _blame(error, "bad_time", "the time can't be read", record) from _cause(error)

    def read_value(self, value: Any, now: int) -> tuple[int, int]:
        """The earliest and the latest time that it can be. Raises BadRecord."""
        if value is MISSING or value is None or (isinstance(value, str) and not value):
            raise BadRecord("missing_time", f"the time{_named(self.event_time)} is {_blank_word(value)}")
        try:
            earlier = later = self.times.read(value, now)
        except RepeatedHour as repeated:
            earlier, later = repeated.earlier, repeated.later
            if self._lifetime is not None and self._lifetime <= later - earlier:
                raise  # records at one local time could be a retry, or a lifetime apart
        except Exception as error:
            raise as_bad_record(error, "bad_time", "the time can't be read") from _cause(error)
        if not self.is_plausible(earlier, now):
            raise self.too_far_ahead(earlier, value)
        return earlier, later

    def describe(self) -> dict[str, str]:
        """Reading times another way moves them, and a forgotten key's retry could then be on time."""
        zone = self.times.zone
        return {
            "event_time": "a function" if callable(self.event_time) else repr(self.event_time),
            "time_unit": str(self.times.unit),
            "time_format": str(self.times.format),
            "timezone": str(zone).split(" at 0x")[0],  # a user's own tzinfo prints its address
        }

    def is_plausible(self, time: int, now: int) -> bool:
        return self.max_future is None or time - now <= self.max_future

    def too_far_ahead(self, time: int, value: Any = None) -> BadRecord:
        return BadRecord(
            "future_time",
            f"the time {show_time(time)} is more than {show_duration(self.max_future or 0)}"
            f" ahead of the clock{self.times.unit_hint(value)}",
        )


def digests_of(encoded: list[bytes]) -> NDArray[np.int64]:
    """As `KeyReader.read_digest` makes them."""
    digests = np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64, len(encoded))
    return (digests ^ np.uint64(2**63)).view(np.int64)


def check_function(function: Function | None, setting: str, example: str) -> None:
    if function is not None and not callable(function):
        raise SettingTypeError(
            f"${setting} must be a function, such as {example}, not $given", given=brief(function)
        )


def parse_record(parse: Function, element: Any) -> Any:
    """`json.loads` stands for JSON, whose numbers are exact."""
    try:
        return call(load_json if parse is json.loads else parse, element)
    except Exception as error:
        raise _blame(error, "unparseable", "the element can't be parsed", element) from _cause(error)


def _encode_present(value: Any) -> bytes:
    """Gives b"" for a value that is missing, null, NaN or empty text."""
    encoded = b"" if value is MISSING else encode_key(value)
    return b"" if encoded in _BLANK_KEYS else encoded


def _holds_record(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list | tuple) and any(map(_holds_record, value)))


def _is_white_space(encoded: bytes) -> bool:
    return encoded.startswith(TEXT_TAG) and encoded[len(TEXT_TAG) :].decode(errors="replace").isspace()


def _default_hint(names: Sequence[Field], blank: Field) -> str:
    if len(names) < 2:
        return ""
    parts = ["campaign", "ad || '-'"]
    if all(isinstance(name, str) for name in names):
        spelled = [
            (name, name if _BARE_NAME.fullmatch(name) else json.dumps(name)) for name in map(str, names)
        ]
        parts = [text + " || '-'" * (name == blank) for name, text in spelled]
    return f"; to allow that, give it a default in an Expression or --key-expr, such as [{', '.join(parts)}]"


def _named(source: Field | Function | None) -> str:
    if isinstance(source, Expression):
        return f" expression {source.text!r}"
    return f" field {source!r}" if is_field(source) else ""


def _blank_word(value: Any) -> str:
    if value is MISSING:
        return "missing"
    return "null" if value is None else "NaN" if isinstance(value, float | Decimal) else "empty"


def _blame(error: Exception, reason: Reason, what: str, record: Any) -> BadRecord:
    """Only a failure shows that a DataFrame is a mistake, since a user's function may read one."""
    return as_bad_record(error, reason, what, frame_advice(record))


def _cause(error: Exception) -> BaseException | None:
    return error.__cause__ if isinstance(error, BadRecord) else error


def is_field(name: Any) -> bool:
    return isinstance(name, str | int | Expression) and not isinstance(name, bool) and name != ""


def _read_fields(names: Any, setting: str, expected: str) -> tuple[Field, ...]:
    fields = tuple(names) if isinstance(names, list | tuple) else (names,)
    if not fields or not all(map(is_field, fields)):
        raise SettingTypeError(f"${setting} must be {expected}, not $value", value=brief(names))
    return fields


def _read_ignored(ignore: Field | Sequence[Field]) -> tuple[Name, ...]:
    names: list[Name] = []
    for field in _read_fields(ignore, "ignore", "a list of field names"):
        if isinstance(field, Name):
            names.append(field)
        elif isinstance(field, Expression) and field.is_name:
            names += field.fields
        else:
            raise SettingError(
                "$ignore names fields to leave out, and $value computes a value: give the fields' names",
                value=brief(field),
            )
    return tuple(names)


def _read_selector(selector: Selector, setting: str) -> tuple[Field, ...] | Function | Content:
    if selector is CONTENT or callable(selector):
        return selector
    return _read_fields(selector, setting, "a field name, a list of them, a function or CONTENT")


def _describe(selector: tuple[Field, ...] | Function | Content | None) -> str:
    if isinstance(selector, tuple):
        return repr(list(selector))
    return "a function" if callable(selector) else repr(selector)

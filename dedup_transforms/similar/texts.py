"""The rules for texts that are nearly the same.

The signature of an emitted text stands where a key does in rules.py. A record is judged under the nearest
signature of its group that has a mark to match it, and else under its own. A dropped text's signature is
never held, so a chain of small changes can't drift away from the text that was emitted.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, Final, NamedTuple

from dedup_transforms.core.errors import BadRecord, SettingError, SettingTypeError, as_bad_record, brief, call
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.fields import MISSING, Field, get_field
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.records.reading import Function, KeyReader, Selector, is_field
from dedup_transforms.core.rules.rules import DUPLICATES, LATE, UNIQUE, Mark, Rules, Verdict, is_late
from dedup_transforms.core.values import dump_value, load_value, seal_state, unseal_state
from dedup_transforms.similar.hamming import HammingIndex
from dedup_transforms.similar.simhash import SIGNATURE_VERSION, signature

DEFAULT_THRESHOLD: Final = 13
MAX_THRESHOLD: Final = 23
_KIND: Final = "NearDuplicateFilter"
_VERSION: Final = 1


class Match(NamedTuple):
    """The earlier record that a dropped one matched, and the bits of 128 in which their signatures differ."""

    label: Any
    distance: int


@dataclass(slots=True)
class _Entry:
    marks: list[Mark]
    labels: dict[int, Any]
    """By the time of the record that was emitted, which its marks carry in place of a digest."""


class SimilarSet:
    """Holds the signatures that are remembered, and the floor that makes forgetting them safe."""

    def __init__(self, rules: Rules, threshold: int = DEFAULT_THRESHOLD) -> None:
        if type(threshold) is not int or not 0 <= threshold <= MAX_THRESHOLD:
            raise SettingError(
                "$threshold is the number of bits, of 128, in which similar texts' signatures may differ:"
                f" it must be a whole number from 0 to {MAX_THRESHOLD}, not $value",
                value=brief(threshold),
            )
        self._rules = rules
        self._threshold = threshold
        self.forgotten = 0
        self.floor: int
        self._reset(NEVER)

    def __len__(self) -> int:
        return len(self._entries)

    def judge(
        self, group: bytes, text_signature: int, time: int, horizon: int = NEVER, label: Any = None
    ) -> tuple[Verdict, Match | None]:
        """Returns UNIQUE, LATE, or DUPLICATES with the match. Only a unique record's label is kept."""
        if is_late(time, horizon, self.floor):
            return LATE, None
        self.forget(horizon)
        for distance, held in self._neighbours(group, text_signature):
            entry = self._entries[group, held]
            at = bisect_left(entry.marks, (time,))
            _, emitted = min(entry.marks[max(at - 1, 0) : at + 1], key=lambda mark: abs(mark[0] - time))
            verdict, marks = self._rules.decide(entry.marks, time, emitted)
            if verdict is not UNIQUE:
                entry.marks = marks
                return DUPLICATES, Match(entry.labels[emitted], distance)
        if own := self._entries.get((group, text_signature)):
            own.marks = self._rules.decide(own.marks, time, time)[1]
            own.labels[time] = label
        else:
            self._add(group, text_signature, _Entry([(time, time)], {time: label}))
        return UNIQUE, None

    def forget(self, horizon: int) -> int:
        """Forgets the marks whose span the horizon has reached, and returns how many signatures went."""
        size, span = len(self), self._rules.span
        while self._deadlines and self._deadlines[0][0] <= horizon:
            _, group, held = heappop(self._deadlines)
            entry = self._entries[group, held]
            self.floor = self._rules.expire(entry.marks, horizon, self.floor)
            if entry.marks:
                entry.labels = {emitted: entry.labels[emitted] for _, emitted in entry.marks}
                heappush(self._deadlines, (entry.marks[0][0] + span, group, held))
                continue
            del self._entries[group, held]
            self._indexes[group].remove(held)
            if not self._indexes[group]:
                del self._indexes[group]
        self.forgotten += size - len(self)
        return size - len(self)

    def raise_floor(self, floor: int) -> None:
        """Forgets as much as another set had, when its floor was this one."""
        self.forget(floor)
        self.floor = max(self.floor, floor)

    def next_deadline(self) -> int | None:
        """A horizon below which there is nothing to forget."""
        return self._deadlines[0][0] if self._deadlines else None

    def snapshot(self) -> bytes:
        """Raises TypeError for a label that could not be restored."""
        entries = [
            [group.hex(), held, entry.marks, [[at, dump_value(label)] for at, label in entry.labels.items()]]
            for (group, held), entry in self._entries.items()
        ]
        return seal_state(_KIND, _VERSION, self.describe(), {"floor": self.floor, "entries": entries})

    def restore(self, data: bytes) -> None:
        """Raises ValueError, and changes nothing, for damage or for another lifetime or expiry."""
        state, _ = unseal_state(_KIND, _VERSION, self.describe(), data)
        entries = {
            (bytes.fromhex(group), held): _Entry(
                [(time, emitted) for time, emitted in marks], {at: load_value(label) for at, label in labels}
            )
            for group, held, marks, labels in state["entries"]
        }
        self._reset(state["floor"])
        for (group, held), entry in entries.items():
            self._add(group, held, entry)

    def describe(self) -> dict[str, str]:
        """The settings that give stored signatures their meaning. The threshold may change freely."""
        return {**self._rules.describe(), "signature version": str(SIGNATURE_VERSION)}

    def _reset(self, floor: int) -> None:
        self.floor = floor
        self._entries: dict[tuple[bytes, int], _Entry] = {}
        self._indexes: dict[bytes, HammingIndex] = {}
        self._deadlines: list[tuple[int, bytes, int]] = []

    def _neighbours(self, group: bytes, text_signature: int) -> Iterator[tuple[int, int]]:
        if (group, text_signature) in self._entries:  # most lines of a log end here, with no search
            yield 0, text_signature
        if group in self._indexes:
            yield from self._indexes[group].near(text_signature)

    def _add(self, group: bytes, text_signature: int, entry: _Entry) -> None:
        self._entries[group, text_signature] = entry
        if group not in self._indexes:
            self._indexes[group] = HammingIndex(self._threshold)
        self._indexes[group].add(text_signature)
        heappush(self._deadlines, (entry.marks[0][0] + self._rules.span, group, text_signature))


class TextReader:
    """Reads a record's encoded group and its text's signature. With no `text`, the record is the text.

    The methods raise BadRecord for a record that they can't read.
    """

    def __init__(
        self,
        text: Field | Function | None = None,
        within: Selector | None = None,
        label: Field | Function | None = None,
    ) -> None:
        for setting, source in (("text", text), ("label", label)):
            if not (source is None or callable(source) or is_field(source)):
                raise SettingTypeError(
                    f"${setting} must be a field name or a function, not $value", value=brief(source)
                )
        wrong = SettingTypeError(
            "$within must be a field name, a list of them or a function, not $value", value=brief(within)
        )
        if within is CONTENT:
            raise wrong
        try:
            self._groups = None if within is None else KeyReader(within, of_groups=True)
        except TypeError:
            raise wrong from None
        self._text = text
        self._label = text if label is None else label

    def read(self, record: Any) -> tuple[bytes, int]:
        return b"" if self._groups is None else self._groups.read_key(record), signature(self.text(record))

    def text(self, record: Any) -> str:
        try:
            value = _select(record, self._text)
            text = None if value is None else read_text(value)
        except Exception as error:
            raise as_bad_record(error, "bad_key", "the text can't be read") from error
        if not text:
            named = f" field {self._text!r}" if isinstance(self._text, str | int) else ""
            raise BadRecord("missing_key", f"the text{named} is missing, null or empty")
        return text

    def read_label(self, record: Any) -> Any:
        """The label in the form that snapshots hold."""
        try:
            return dump_value(_select(record, self._label))
        except Exception as error:
            raise as_bad_record(error, "bad_payload", "the label can't be read") from error

    def describe(self) -> dict[str, str]:
        return {
            "text": "a function" if callable(self._text) else repr(self._text),
            "within": "None" if self._groups is None else self._groups.describe()["key"],
        }


def _select(record: Any, source: Field | Function | None) -> Any:
    if source is None:
        return record
    value = call(source, record) if callable(source) else get_field(record, source)
    return None if value is MISSING else value


def read_text(value: object) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        return str(value, "utf-8", "surrogateescape")
    if not isinstance(value, str):
        raise TypeError(f"a text must be str or UTF-8 bytes, not {type(value).__qualname__}")
    return value

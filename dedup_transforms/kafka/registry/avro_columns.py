"""Some fields of many Avro values, found by walking their schema once, in all the values at a time.

Any value that is not plainly right is left to fastavro, so this only repeats its answer faster. Tests hold it
to that.
"""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Final

import fastavro
import numpy as np
from fastavro.read import LOGICAL_READERS
from numpy.typing import NDArray

from dedup_transforms.core.records.parsed import Column
from dedup_transforms.core.records.spans import Spans

Numbers = NDArray[np.int64]

_SIZES: Final = {"null": 0, "boolean": 1, "float": 4, "double": 8}
_NANOS: Final = {"lenient-timestamp-millis": 10**6, "lenient-timestamp-micros": 10**3}
_DEEPEST: Final = 12
_FEWEST: Final = 16
"""A step costs as much as fastavro takes for so many items of a list."""


class Skim:
    """`rows` are positions among the values. A path is a dotted name, or None inside a list or a map."""

    def __init__(
        self, kind: Any, named: Mapping[str, Any], values: Sequence[bytes], start: int, wanted: Sequence[str]
    ) -> None:
        whole = Spans.of_bytes(list(values))
        self._codes, self._at, self._ends = whole.codes, whole.starts + start, whole.ends
        self._named, self._wanted = named, wanted
        self._is_sure = np.ones(len(values), np.bool_)
        self._found: dict[str | None, list[tuple[Any, Numbers, Numbers, Numbers]]] = defaultdict(list)
        self._walk(kind, np.arange(len(values)), "", _DEEPEST)
        self._is_sure &= self._at == self._ends

    def column(self, name: str) -> Column:
        values = np.full(len(self._at), None)
        times = np.full(len(self._at), "NaT", "M8[ns]")
        for kind, *parts in self._found[name]:
            rows, starts, numbers = (part[self._is_sure[parts[0]]] for part in parts)
            logical = kind.get("logicalType")
            if kind["type"] == "long" and (nanos := _NANOS.get(logical)):
                fits = (numbers >= 0) & (numbers < 2**63 // nanos)
                times[rows[fits]] = (numbers[fits] * nanos).view("M8[ns]")
            elif kind["type"] in _SIZES or kind["type"] == "fixed":
                raws = Spans(self._codes, starts, starts + numbers).encoded()
                read = {raw: fastavro.schemaless_reader(io.BytesIO(raw), kind, None) for raw in set(raws)}
                values[rows] = np.fromiter(map(read.__getitem__, raws), object)
            else:
                values[rows] = np.fromiter(self._read(kind, starts, numbers), object)
        return values.tolist() if np.isnat(times).all() else times

    def _read(self, kind: Any, starts: Numbers, numbers: Numbers) -> list[Any]:
        found: list[Any] = numbers.tolist()
        if kind["type"] == "enum":
            return list(map(kind["symbols"].__getitem__, found))
        if kind["type"] in ("string", "bytes"):
            found = Spans(self._codes, starts, starts + numbers).encoded()
        if kind["type"] == "string":
            found = [raw.decode("utf-8", "surrogateescape") for raw in found]
        convert: Any = LOGICAL_READERS.get(f"{kind['type']}-{kind.get('logicalType')}")
        return [convert(value, kind, None) for value in found] if convert else found

    def _walk(self, kind: Any, rows: Numbers, path: str | None, depth: int) -> None:
        if isinstance(kind, str):
            kind = self._named.get(kind) or {"type": kind}
        if not (len(rows) and depth):
            self._is_sure[rows] = False
        elif isinstance(kind, list):
            choices = self._number(rows, len(kind))
            for choice, branch in enumerate(kind):
                self._walk(branch, rows[choices == choice], path, depth)
        elif "fields" in kind:
            for field in kind["fields"]:
                own = None if path is None else f"{path}.{field['name']}".removeprefix(".")
                self._walk(field["type"], rows, own, depth - 1)
        elif kind["type"] in ("array", "map"):
            self._walk_items(kind, rows, depth - 1)
        else:
            numbers = self._scalar(kind, rows)
            if path in self._wanted:
                self._found[path].append((kind, rows, self._at[rows] - numbers, numbers))

    def _scalar(self, kind: Any, rows: Numbers) -> Numbers:
        """Passes it, and returns its number, or else its length."""
        if kind["type"] in ("int", "long", "enum"):
            return self._number(rows, len(kind["symbols"]) if kind["type"] == "enum" else None)
        if kind["type"] in ("string", "bytes"):
            lengths = self._number(rows, len(self._codes))
        else:
            lengths = np.full(len(rows), kind["size"] if kind["type"] == "fixed" else _SIZES[kind["type"]])
        self._at[rows] += lengths
        return lengths

    def _walk_items(self, kind: Any, rows: Numbers, depth: int) -> None:
        left = np.zeros(len(rows), np.int64)
        while len(rows):
            ended = left == 0
            left[ended] = self._number(rows[ended], len(self._codes))
            self._is_sure[rows[left > self._ends[rows] - self._at[rows]]] = False
            going = (left > 0) & self._is_sure[rows]
            rows, left = rows[going], left[going] - 1
            if len(rows) < _FEWEST:
                self._is_sure[rows] = False
                return
            if kind["type"] == "map":
                self._walk("string", rows, None, depth)
            self._walk(kind["values" if kind["type"] == "map" else "items"], rows, None, depth)

    def _number(self, rows: Numbers, limit: int | None) -> Numbers:
        """A zigzag varint. With a `limit`, one that is negative or not below it is 0, and a doubt."""
        at = self._at[rows] + 1
        last = self._codes.take(at - 1, mode="clip")
        bits, going = (last & 127).astype(np.uint64), np.flatnonzero(last > 127)
        for shift in range(7, 64, 7):
            if len(going):
                last = self._codes.take(at[going], mode="clip")
                at[going] += 1
                bits[going] |= (last & 127).astype(np.uint64) << np.uint64(shift)
                going = going[last > (127 if shift < 63 else 1)]
        self._at[rows], self._is_sure[rows[going]] = at, False
        numbers: Numbers = (bits >> np.uint64(1)).view(np.int64) ^ -(bits & np.uint64(1)).view(np.int64)
        if limit is not None:
            wrong = np.flatnonzero((numbers < 0) | (numbers >= limit))
            numbers[wrong], self._is_sure[rows[wrong]] = 0, False
        return numbers

"""Finding all the cells of a block of CSV at once, where every line is a plain row.

Any other block goes to the reader in delimited.py, so this only ever repeats its answer faster. Tests hold it
to that.
"""

import csv
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.parsed import Column
from dedup_transforms.core.records.spans import Spans
from dedup_transforms.formats.header import CsvHeader
from dedup_transforms.formats.lines import Lines, is_utf8
from dedup_transforms.formats.streams import MAX_RECORD_BYTES
from dedup_transforms.formats.tables import Cells

_QUOTE: Final = ord('"')
_Places = NDArray[np.int64]


class Grid(Cells):
    """`marks` has a row of the separators' places for each line. `escapes` are those of doubled quotes."""

    def __init__(self, lines: Lines, header: CsvHeader, marks: _Places, escapes: _Places) -> None:
        self.lines = lines
        self._names, self._dialect = header.names, header.dialect
        self._marks, self._escapes = marks, escapes

    @cached_property
    def values(self) -> Sequence[Any]:  # type: ignore[override]
        return list(csv.reader(map(bytes.decode, self.lines), **self._dialect))

    def __len__(self) -> int:
        return len(self.lines)

    def has_row(self, pick: Callable[[int, Spans], NDArray[np.intp]]) -> bool:
        """Whether some row has all its cells picked. `pick` is given a column's number, and cells of it."""
        rows = pick(0, self._cells(0))
        for at in range(1, len(self._names)):
            if not len(rows):
                break
            rows = rows[pick(at, self._cells(at).take(rows))]
        return bool(len(rows))

    def column(self, name: Field) -> Column | None:
        cells, escapes = self._cells(self._names.index(str(name))), self._escapes
        if len(escapes) and (escapes.searchsorted(cells.starts) != escapes.searchsorted(cells.ends)).any():
            return super().column(name)
        return cells

    def _cells(self, at: int) -> Spans:
        """A column, less the quotes around its cells. Those inside them are still doubled."""
        lines = self.lines
        starts = self._marks[:, at - 1] + 1 if at else lines.starts
        ends = self._marks[:, at] if at < len(self._names) - 1 else lines.text_ends()
        is_quoted = lines.codes.take(starts) == _QUOTE
        return Spans(lines.codes, starts + is_quoted, ends - is_quoted)


def find_grid(data: bytes, header: CsvHeader, titles: Sequence[str] | None) -> Grid | None:
    """None unless each line is valid text with a cell for each column, and neither blank nor the titles."""
    delimiter = header.dialect["delimiter"]
    if header.dialect["skipinitialspace"] or not delimiter.isascii() or delimiter in '"\r\n':
        return None
    if len(data) > MAX_RECORD_BYTES or b"\0" in data or not is_utf8(data) or not (lines := Lines.split(data)):
        return None
    codes = lines.codes
    if b"\r" in data and np.count_nonzero(codes == ord("\r")) != (lines.ends - 1 - lines.text_ends()).sum():
        return None
    marks: _Places = np.flatnonzero(codes == ord(delimiter))
    escapes = marks[:0]
    if b'"' in data:
        if not header.dialect["quotechar"]:
            return None
        quotes = np.flatnonzero(codes == _QUOTE)
        if not _enclose_cells(quotes, lines, ord(delimiter)):
            return None
        marks = marks[quotes.searchsorted(marks) & 1 == 0]
        escapes = quotes[1::2][codes[quotes[1::2] + 1] == _QUOTE]
    if len(marks) != len(lines) * (len(header.names) - 1):
        return None
    marks = marks.reshape(len(lines), len(header.names) - 1)
    if marks.size and not ((lines.starts <= marks[:, 0]) & (marks[:, -1] < lines.ends)).all():
        return None
    grid = Grid(lines, header, marks, escapes)
    spelled = [title.replace('"', '""').encode(errors="surrogateescape") for title in titles or ()]
    if spelled and grid.has_row(lambda at, cells: cells.equal_to(spelled[at])):
        return None
    return None if grid.has_row(lambda _, cells: cells.blanks()) else grid


def _enclose_cells(quotes: _Places, lines: Lines, delimiter: int) -> bool:
    """Whether the quotes pair up within lines, and each is at the edge of a cell or is doubled."""
    if (quotes.searchsorted(lines.ends) & 1).any():
        return False
    is_edge = np.zeros(256, np.bool_)
    is_edge[[delimiter, *b'"\r\n']] = True
    before, after = lines.codes[quotes[::2] - 1], lines.codes[quotes[1::2] + 1]  # at -1 is a line feed
    return bool(is_edge.take(before).all() and is_edge.take(after).all())

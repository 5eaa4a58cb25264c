"""Finding a table's separator, its header and the columns that the flags name."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Final, NamedTuple

from dedup_transforms.core.errors import brief
from dedup_transforms.formats.blocks import ReadOptions
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.streams import extension_of

SEARCHED_LINES: Final = 100
_DELIMITERS: Final = "\t;|,"  # where two fit as well, the rarer in text is the separator
_BY_EXTENSION: Final = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_ONE_COLUMN: Final = (0, 1)
_GAPS: Final = re.compile(r"[\s_\ufeff\u200b]+")


class CsvRow(NamedTuple):
    start: int
    end: int
    cells: list[str]


class CsvHeader(NamedTuple):
    row: CsvRow
    """With no header, this is the first record, and it takes up no lines."""
    dialect: dict[str, Any]
    names: list[str]
    """A column that a flag names goes by that spelling, and the others by their plain one."""


def plain(name: str) -> str:
    """A column's name, less what people and spreadsheets change without meaning to."""
    return _GAPS.sub(" ", unicodedata.normalize("NFKC", name)).strip().casefold()


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(name: str, lines: Sequence[str], options: ReadOptions) -> CsvHeader | None:
    """None if the lines are all blank."""
    quote = None if options.quotes is False else '"'
    tables = {mark: list(_rows(lines, mark, quote)) for mark in options.delimiter or _DELIMITERS}
    delimiter = options.delimiter or _choose_delimiter(name, tables, options.header)
    if not tables[delimiter]:
        return None
    row = _first_full_row(tables[delimiter]) if options.header else tables[delimiter][0]
    if options.header and not options.fields:
        _refuse_records_above(name, row, tables[delimiter])
    if options.header and options.fields:
        wanted = set(map(plain, options.fields))
        found = [
            (candidate, mark)
            for mark, rows in tables.items()
            for candidate in rows
            # A row of one cell is a title, or a whole line, if the table has several columns.
            if wanted <= set(map(plain, candidate.cells)) and len(candidate.cells) >= min(2, len(row.cells))
            if _could_be_header(candidate, rows)
        ]
        row, delimiter = min(
            found, key=lambda pair: (pair[0].start, pair[1] != delimiter), default=(row, delimiter)
        )
    padded = options.header and len(row.cells) > 1 and all(cell[:1] == " " for cell in row.cells[1:] if cell)
    padded = padded and any(row.cells[1:])
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded, "quotechar": quote}
    if options.header:
        row = row._replace(cells=next(csv.reader(lines[row.start :], **dialect)))
        return CsvHeader(row, dialect, _name_columns(name, row.cells, options.fields))
    width = max(_usual([len(each.cells) for each in tables[delimiter]])[0], len(row.cells))
    numbers = [str(number) for number in range(1, width + 1)]
    for field in options.fields:
        if field not in numbers:
            raise FileError(f"{name} has no column {brief(field)}: with --no-header they are 1 to {width}")
    return CsvHeader(CsvRow(0, 0, row.cells), dialect, numbers)


def _choose_delimiter(name: str, tables: dict[str, list[CsvRow]], has_header: bool) -> str:
    fits = {mark: fit for mark, rows in tables.items() if (fit := _regularity(rows)) != _ONE_COLUMN}
    if (named := _BY_EXTENSION.get(extension_of(name).lower())) in fits:
        return str(named)
    best = max(fits, key=fits.__getitem__, default=",")
    rivals = [mark for mark, (count, _) in fits.items() if count == fits[best][0]]
    if len(rivals) > 1 and not has_header:
        raise FileError(f"{name} could be split at {' or '.join(map(repr, rivals))}: give --delimiter")
    return best


def _refuse_records_above(name: str, header: CsvRow, rows: Sequence[CsvRow]) -> None:
    """With no column's name to go by, a row of several cells that touches the header may be the real one."""
    above = [row for row in rows if row.start < header.start]
    if above and above[-1].end == header.start and sum(map(bool, above[-1].cells)) > 1:
        raise FileError(
            f"{name}: the header could be line {header.start + 1}, or a shorter row above it. If those are"
            " titles, remove them or put an empty line after them; if not, give every column a name"
        )


def _rows(lines: Sequence[str], delimiter: str, quote: str | None) -> Iterator[CsvRow]:
    """The first rows that are not blank, less the quotes that a space before them would leave in a cell."""
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote)
    start = 0
    try:
        for cells in islice(reader, SEARCHED_LINES):
            cells = [cell.replace('"', "") if quote and cell.startswith(" ") else cell for cell in cells]
            if not is_blank(cells):
                yield CsvRow(start, reader.line_num, cells)
            start = reader.line_num
    except csv.Error:
        return


def _usual(widths: Sequence[int]) -> tuple[int, int]:
    """The most common width, and how common it is."""
    return max(Counter(widths).items(), key=lambda pair: pair[::-1], default=(1, 0))


def _regularity(rows: Sequence[CsvRow]) -> tuple[int, int]:
    width, count = _usual([len(row.cells) for row in rows if len(row.cells) > 1])
    # A separator that only a few rows have is a character in a table of one column.
    return (count, width) if 2 * sum(len(row.cells) > 1 for row in rows) > len(rows) else _ONE_COLUMN


def _could_be_header(candidate: CsvRow, rows: Sequence[CsvRow]) -> bool:
    """A cell of data may happen to equal a flag's value. The rows above it must not be lost as titles."""
    above = [row for row in rows if row.start < candidate.start]
    width = len(candidate.cells)
    least = max(width - 1, min(width, 2))
    full = [row for row in above if len(row.cells) >= width and sum(map(bool, row.cells)) >= least]
    is_set_apart = bool(above) and above[-1].end < candidate.start
    return not full or (is_set_apart and not any(cell.strip().isdigit() for cell in candidate.cells))


def _first_full_row(rows: Sequence[CsvRow]) -> CsvRow:
    """Skips titles, which fill fewer cells than the table below them."""
    filled = [[at for at, cell in enumerate(row.cells, 1) if cell.strip()] for row in rows]
    width = _usual([places[-1] for places in filled])[0]
    full = (row for row, at in zip(rows, filled, strict=True) if at[-1] >= width and 2 * len(at) >= width)
    return next(full, rows[0])


def _name_columns(name: str, cells: Sequence[str], fields: Sequence[str]) -> list[str]:
    plains = list(map(plain, cells))
    counts = Counter(plains)
    names = [each if counts[each] == 1 else f"{each}\n{at}" for at, each in enumerate(plains)]
    taken: dict[int, str] = {}
    for field in fields:
        places = [at for at, cell in enumerate(cells) if cell == field]
        places = places or [at for at, each in enumerate(plains) if each == plain(field)]
        if not places:
            raise FileError(
                f"{name} has no column {brief(field)}; its columns are {show_names(cells)}"
                + ("" if len(cells) > 1 else ". If that is wrong, see --format, --delimiter and --pattern")
                + (". To go by number, give --no-header" if field.isdigit() else "")
            )
        if len(places) > 1:
            raise FileError(f"{name} has {len(places)} columns named {brief(field)}: rename all but one")
        if taken.setdefault(places[0], field) != field:
            raise FileError(f"{brief(taken[places[0]])} and {brief(field)} are one column: spell it one way")
        names[places[0]] = field
    return names


def show_names(names: Sequence[Any]) -> str:
    return ", ".join(map(brief, names[:30])) + (f" and {len(names) - 30} more" if len(names) > 30 else "")

"""CSV and its kin. Cells are text."""

import codecs
import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from dedup_transforms.formats.blocks import (
    Block,
    Reader,
    ReadOptions,
    terminated,
    text_block,
    unparseable,
    whole_block,
)
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.grid import find_grid
from dedup_transforms.formats.header import SEARCHED_LINES, CsvHeader, find_header, is_blank, plain
from dedup_transforms.formats.streams import MAX_RECORD_BYTES, STDIN, TOO_LONG, Overlong, Text, split_lines
from dedup_transforms.formats.tables import Cells, TableLayout

_decode = partial(bytes.decode, errors="surrogateescape")


def read_table(text: Text, options: ReadOptions) -> Reader:
    csv.field_size_limit(MAX_RECORD_BYTES)
    spellings = {plain(field): field for field in options.fields}
    in_path = {plain(name): (name, value or "") for name, value in options.folders}
    options = replace(options, fields=tuple(field for field in options.fields if plain(field) not in in_path))
    stretches = text.stretches(bare_returns=True)
    top: list[list[bytes]] = []
    for stretch in stretches:
        top.append(split_lines(stretch, bare_returns=True))
        if sum(map(len, top)) >= SEARCHED_LINES or sum(map(len, chain(*top))) > MAX_RECORD_BYTES:
            break
        with suppress(FileError):  # a live stream can't wait for more lines than it needs
            if text.name == STDIN and find_header(text.name, list(map(_decode, chain(*top))), options):
                break
    lines = list(chain(*top))
    if lines and type(lines[0]) is Overlong:
        raise FileError(f"{text.name} line 1: {TOO_LONG}")
    header = find_header(text.name, list(map(_decode, lines)), options)
    if header is None:
        if len(lines) >= SEARCHED_LINES:
            raise FileError(f"{text.name} has no table in its first {SEARCHED_LINES} lines")
        return Reader(None, iter(()))

    start, end, cells = header.row
    head = terminated(b"".join(lines[start:end])) if options.header else b""
    delimiter = header.dialect["delimiter"]
    names = [spellings.get(name, name) if name in in_path else name for name in header.names]
    header = header._replace(names=names)
    added = {spellings.get(name, name): pair for name, pair in in_path.items()}
    added = {name: pair for name, pair in added.items() if name not in names}  # the file's own column wins
    layout = TableLayout(
        ".tsv" if delimiter == "\t" else ".csv",
        f"a table with the separator {delimiter!r}"
        + ("" if options.header else f" and {len(names)} columns"),
        head=codecs.BOM_UTF8 * text.marked + head,
        columns=(*names, *added),
        titles=(*cells, *(title for title, _ in added.values())) if options.header else (),
        delimiter=delimiter,
        quote=header.dialect["quotechar"],
        from_folders=tuple(value for _, value in added.values()),
    )
    titled = any(line.strip(b' \t\r\n"' + delimiter.encode()) for line in lines[:start])
    note = f"{text.name}: the header is on line {start + 1}, and the lines above it were left out"
    blocks = _Rows(text.name, header, options).blocks(lines[end:], stretches)
    return Reader(layout, blocks, [note] if titled else [])


def _run_out() -> str:
    """Follows the last line, so that a quote that is still open can be told from a malformed row."""
    raise EOFError


class _Rows:
    """Groups lines into records. A bad record is its first line alone, so a stray quote costs one line."""

    def __init__(self, name: str, header: CsvHeader, options: ReadOptions) -> None:
        self._name, self._header, self._options = name, header, options
        self._width = len(header.names)
        self._titles = header.row.cells if options.header else None
        self._named = [header.names.index(field) for field in options.fields] or [0]
        self._fewest = max(max(self._named), self._width // 2) + 1
        self._may_lack_quotes = header.dialect["delimiter"] == "\t" and options.quotes is None
        self._hint = "; if a quote is only a character, give --no-quotes" * self._may_lack_quotes
        self._line = header.row.end + 1

    def blocks(self, first: list[bytes], stretches: Iterator[bytes]) -> Iterator[Block]:
        held: list[bytes] = []
        held_bytes = 0
        for batch in chain([first if Overlong in map(type, first) else b"".join(first)], stretches, [None]):
            if isinstance(batch, bytes):
                if not held and (block := self._plain_block(batch)):
                    yield block
                    continue
                batch = split_lines(batch, bare_returns=True)
            held += batch or ()
            held_bytes += sum(map(len, batch or ()))
            waiting = batch and len(held) > len(batch) and held_bytes <= MAX_RECORD_BYTES
            if waiting and not any(b'"' in line for line in batch or ()):
                continue
            records = list(self._take_records(held, more=batch is not None))
            held_bytes = sum(map(len, held))
            if records:
                raws, lines, rows = map(list, zip(*records, strict=True))
                yield text_block(raws, lines, partial(Cells, rows, self._header.names))

    def _plain_block(self, stretch: bytes) -> Block | None:
        if (grid := find_grid(stretch, self._header, self._titles)) is None:
            return None
        first, self._line = self._line, self._line + len(grid)
        return whole_block(grid.lines, first, lambda: grid)

    def _take_records(self, lines: list[bytes], more: bool) -> Iterator[tuple[bytes, int, Any]]:
        """Leaves in `lines` those of a record whose quoted cell is still open."""
        texts = list(map(_decode, lines))
        at = base = 0
        reader = None
        while at < len(lines):
            if reader is None:
                base = at
                following = chain(map(texts.__getitem__, range(at, len(texts))), iter(_run_out, None))
                reader = csv.reader(following, strict=True, **self._header.dialect)
            try:
                cells: Any = next(reader)
            except EOFError:
                if more and sum(map(len, lines[at:])) <= MAX_RECORD_BYTES:
                    break
                cells = None
            except csv.Error:
                cells = None
            end = base + reader.line_num
            plain_row = cells and end == at + 1 and len(cells) == self._width and cells != self._titles
            if not plain_row or type(lines[at]) is Overlong:
                cells = None if cells is None else self._fit(cells, lines[at:end])
            if cells is not None and end > at + 1 and self._are_rows(texts[at:end], self._line + at):
                cells = None
            if cells is None:
                cells, end, reader = self._salvage(texts[at], lines[at]), at + 1, None
            if type(cells) is not list or not is_blank(cells):
                yield terminated(b"".join(lines[at:end])), self._line + at, cells
            at = end
        self._line += at
        del lines[:at]

    def _fit(self, cells: list[str], lines: list[bytes]) -> list[str] | None:
        """Some writers add empty cells at the end of a row, and some leave them out. A cut-off row is bad."""
        if Overlong in map(type, lines) or sum(map(len, lines)) > MAX_RECORD_BYTES or cells == self._titles:
            return None
        if len(cells) >= self._width:
            return cells[: self._width] if is_blank(cells[self._width :]) else None
        if is_blank(cells) or (len(cells) >= self._fewest and lines[-1].endswith((b"\n", b"\r"))):
            return cells + [""] * (self._width - len(cells))
        return None

    def _are_rows(self, texts: list[str], line: int) -> bool:
        """TSV is often written without quoting, and two stray quotes then enclose whole rows."""
        if not self._may_lack_quotes:
            return False
        rows = [text.split("\t") for text in texts]
        if self._options.splits_doubts:
            return all(len(row) == self._width for row in rows)
        # The lines of a stack trace have tabs too, but start with them.
        filled = (row for row in rows if not is_blank(row))
        whole = [len(row) == self._width and not is_blank([row[at] for at in self._named]) for row in filled]
        if len(rows[0]) == self._width and 2 * sum(whole[1:]) > len(whole[1:]):
            raise FileError(
                f"{self._name}: lines {line} to {line + len(rows) - 1} could be one row with a quoted cell,"
                " or a row each. Give --no-quotes if a quote is only a character, or else --quotes"
            )
        return False

    def _salvage(self, text: str, line: bytes) -> Any:
        """Reads one line as a spreadsheet does, where text may follow a closing quote."""
        if type(line) is Overlong:
            return unparseable(TOO_LONG)
        try:
            cells = next(csv.reader([text.rstrip("\r\n") + "\n"], **self._header.dialect))
        except csv.Error as error:
            return unparseable(f"the row can't be read: {error}")
        if cells[-1].endswith("\n"):
            return unparseable(
                "the row opens a quote that is not closed where a row of this table could end" + self._hint
            )
        if cells == self._titles:
            return unparseable("the row repeats the header")
        fitted = self._fit(cells, [line])
        return fitted or unparseable(
            f"the row has {len(cells)} cells, and the table has {self._width} columns"
            + self._hint * ('"' in text)
        )

"""JSON Lines, and JSON in any other shape, read a record at a time."""

import json
from functools import partial
from typing import Any

from dedup_transforms.core.records.fields import MISSING, Field
from dedup_transforms.core.records.json_reader import LONGEST_SHALLOW, JsonReader
from dedup_transforms.formats.blocks import Fields, Layout, Reader, ReadOptions, line_blocks, text_block
from dedup_transforms.formats.json_values import Splitter
from dedup_transforms.formats.lines import Lines
from dedup_transforms.formats.streams import Text


def read_lines(text: Text, options: ReadOptions) -> Reader:
    # A return may be white space inside a record, so it ends lines only in a file that has no line feeds.
    bare_returns = b"\n" not in text.start and b"}\r{" in text.start
    return Reader(
        Layout(".jsonl", "JSON Lines"),
        line_blocks(text, partial(_JsonFields, _reader(options)), bare_returns),
    )


def read_values(text: Text, options: ReadOptions) -> Reader:
    layout = Layout(".json", "a JSON array", head=b"[\n", separator=b",\n", tail=b"\n]\n")
    parse = partial(_JsonFields, _reader(options))
    return Reader(
        layout, (text_block(raws, at, partial(parse, raws)) for raws, at in Splitter(text, options))
    )


class _JsonFields(Fields):
    def __init__(self, reader: JsonReader, raws: list[bytes] | Lines) -> None:
        records = None
        if isinstance(raws, Lines) and _are_in_braces(raws):
            records = reader.read_lines(raws.data, len(raws), raws[raws.ends - raws.starts > LONGEST_SHALLOW])
        self._records = records or reader.read(list(raws))
        self._reader, self._first = reader, raws[0]

    def __len__(self) -> int:
        return len(self._records)

    def record(self, position: int) -> Any:
        return self._records.record(position)

    def column(self, name: Field) -> list[Any]:
        return self._records.column(name)

    def has(self, name: Field) -> bool:
        return any(value is not MISSING for value in self.column(name))

    def first_record(self) -> Any:
        return self._reader.parse(self._first)


def _reader(options: ReadOptions) -> JsonReader:
    otherwise = "" if options.fields or options.format else "; for plain lines, give --format log"
    return JsonReader(None if options.whole else options.fields, partial(_advise, otherwise))


def _advise(otherwise: str, raw: bytes, error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return ": give the file's --encoding, such as cp1252" * isinstance(error, UnicodeDecodeError)
    if error.msg == "Extra data" and error.doc[: error.pos].rstrip().endswith(("}", "]")):
        return "; for several values on a line, give --format json"
    if error.pos == len(error.doc) and error.doc.rstrip().endswith((",", "[", "{")):
        return "; for records that span lines, give --format json"
    return otherwise


def _are_in_braces(lines: Lines) -> bool:
    """msgspec lets a value span lines, but none can hold "}" and then "{". So such lines have one or more."""
    firsts, lasts = lines.codes.take(lines.starts), lines.codes.take(lines.text_ends() - 1)
    return bool(((firsts == ord("{")) & (lasts == ord("}"))).all())

"""Choosing an input's format: by the flags, then by its name, then by how it starts."""

import io
import re
from typing import Final

from dedup_transforms.formats.blocks import Reader, ReadOptions
from dedup_transforms.formats.delimited import read_table
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.json_records import read_array, read_lines
from dedup_transforms.formats.logs import WHOLE_LINE, read_log
from dedup_transforms.formats.streams import Text, extension_of

_TEXT_READERS: Final = {
    "csv": read_table,
    "tsv": read_table,
    "jsonl": read_lines,
    "json": read_array,
    "log": read_log,
}
FORMATS: Final = (*_TEXT_READERS, "parquet")
_BY_EXTENSION: Final = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_ARRAY_OF_RECORDS: Final = re.compile(rb'\s*\[\s*(\{\s*("|$)|\]\s*$|$)')
_OBJECT: Final = re.compile(rb'\s*\{\s*("|\}|$)')


def open_reader(name: str, raw: io.BufferedReader, options: ReadOptions, chunk_bytes: int) -> Reader:
    extension = extension_of(name).lower()
    chosen = options.format or ("log" if options.pattern else _BY_EXTENSION.get(extension))
    if chosen == "parquet" or (chosen is None and raw.peek(5)[:5] == b"PAR1\x15"):
        from dedup_transforms.formats.parquet import read_parquet  # Arrow is slow to import

        return read_parquet(name, raw, options, chunk_bytes)
    text = Text(name, raw, options.encoding, chunk_bytes)
    if chosen is None and not text.start.strip() and extension != ".json":
        return Reader(None, iter(()))
    if chosen == "jsonl" and not options.format and _ARRAY_OF_RECORDS.match(text.start):
        chosen = "json"
    chosen = chosen or _guess(text.start, extension, options)
    if chosen == "jsonl" and not options.format and text.start.lstrip().startswith((b"{\n", b"{\r")):
        raise FileError(
            f"{name} is JSON that spans lines, and neither an array of records nor a record a line:"
            " reshape it first, as with jq -c '.data[]'"
        )
    if (options.delimiter or not options.header) and _TEXT_READERS[chosen] is not read_table:
        raise FileError(f"--delimiter and --no-header are for tables, and {name} is read as {chosen}")
    return _TEXT_READERS[chosen](text, options)


def _guess(start: bytes, extension: str, options: ReadOptions) -> str:
    if extension == ".json":
        return "json" if start.lstrip()[:1] in (b"[", b"") else "jsonl"
    if options.delimiter or not options.header:
        return "csv"
    needs_fields = set(options.fields) - {WHOLE_LINE}
    if extension == ".log" and not needs_fields:
        return "log"
    if _OBJECT.match(start):
        return "jsonl"
    if _ARRAY_OF_RECORDS.match(start):
        return "json"
    return "csv" if needs_fields and extension != ".log" else "log"

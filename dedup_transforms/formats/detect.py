"""Choosing an input's format: by the flags, then by its name, then by how it starts."""

import io
import re
from typing import Final

from dedup_transforms.formats.blocks import Reader, ReadOptions
from dedup_transforms.formats.delimited import read_table
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.json_records import read_lines, read_values
from dedup_transforms.formats.logs import WHOLE_LINE, read_log
from dedup_transforms.formats.streams import Text, extension_of

_TEXT_READERS: Final = {
    "csv": read_table,
    "tsv": read_table,
    "jsonl": read_lines,
    "json": read_values,
    "log": read_log,
}
FORMATS: Final = (*_TEXT_READERS, "parquet", "avro")
_BY_EXTENSION: Final = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".avro": "avro",
}
_ARRAY_OF_RECORDS: Final = re.compile(rb'\s*\[\s*(\{\s*("|$)|\]\s*$|$)')
_OBJECT: Final = re.compile(rb'\s*\{\s*("|\}|$)')
_BY_SIGNATURE: Final = {b"PAR1\x15": "parquet", b"Obj\x01": "avro"}


def open_reader(name: str, raw: io.BufferedReader, options: ReadOptions, chunk_bytes: int) -> Reader:
    reader = _choose_reader(name, raw, options, chunk_bytes)
    if options.folders and reader.layout and reader.layout.extension not in (".parquet", ".csv", ".tsv"):
        raise FileError(
            f"{name} is in name=value folders, which become columns only of Parquet and of tables."
            " To read the files without them, name the files, as with a glob"
        )
    return reader


def _choose_reader(name: str, raw: io.BufferedReader, options: ReadOptions, chunk_bytes: int) -> Reader:
    extension = extension_of(name).lower()
    start = raw.peek(32)[:32]
    signed = next((kind for magic, kind in _BY_SIGNATURE.items() if start.startswith(magic)), None)
    implied = "json" if options.records else "log" if options.pattern else None
    chosen = options.format or implied or signed or _BY_EXTENSION.get(extension)
    if chosen == "parquet":
        from dedup_transforms.formats.parquet import read_parquet  # Arrow is slow to import

        return read_parquet(name, raw, options, chunk_bytes)
    if chosen == "avro":
        from dedup_transforms.formats.avro import read_avro

        return read_avro(name, raw, options)
    text = Text(name, raw, options.encoding, chunk_bytes, has_format=bool(options.format))
    if chosen is None and not text.start.strip() and extension != ".json":
        return Reader(None, iter(()))
    if chosen == "jsonl" and not options.format and _ARRAY_OF_RECORDS.match(text.start):
        chosen = "json"
    chosen = chosen or _guess(text.start, extension, options)
    if chosen == "jsonl" and not options.format and text.start.lstrip().startswith((b"{\n", b"{\r")):
        raise FileError(
            f"{name} is JSON that spans lines, and neither an array of records nor a record a line:"
            " give --format json, or --records FIELD if the records are in an array inside it"
        )
    if _has_table_flags(options) and _TEXT_READERS[chosen] is not read_table:
        raise FileError(f"--delimiter, --no-header and --no-quotes are for tables, and {name} is {chosen}")
    return _TEXT_READERS[chosen](text, options)


def _has_table_flags(options: ReadOptions) -> bool:
    return bool(options.delimiter) or not options.header or options.quotes is not None


def _guess(start: bytes, extension: str, options: ReadOptions) -> str:
    if extension == ".json":
        return "json" if start.lstrip()[:1] in (b"[", b"") else "jsonl"
    if _has_table_flags(options):
        return "csv"
    needs_fields = set(options.fields) - {WHOLE_LINE}
    if extension == ".log" and not needs_fields:
        return "log"
    if _OBJECT.match(start):
        return "jsonl"
    if _ARRAY_OF_RECORDS.match(start):
        return "json"
    return "csv" if needs_fields and extension != ".log" else "log"

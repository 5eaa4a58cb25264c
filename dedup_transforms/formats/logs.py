"""Plain logs: a record a line, whose fields are the named groups of a pattern."""

import re
from functools import partial
from typing import Any, Final

from dedup_transforms.core.errors import brief
from dedup_transforms.formats.blocks import (
    Fields,
    Layout,
    Reader,
    ReadOptions,
    line_blocks,
    line_text,
    unparseable,
)
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.lines import Lines
from dedup_transforms.formats.streams import Text

WHOLE_LINE: Final = "line"
_PRETTY_JSON: Final = re.compile(rb'\{ *\r?\n[ \t]*"[^"\n]*" *:')


class _Line(str):
    """Its content is the text, and its fields are its attributes."""


def read_log(text: Text, options: ReadOptions) -> Reader:
    pattern = re.compile(options.pattern or "")
    for name in options.fields:
        if name not in pattern.groupindex and (name != WHOLE_LINE or name in options.ignore):
            raise FileError(
                f"{text.name} is read as a plain log, and has no field {brief(name)}:"
                f" give a --pattern with the group (?P<{name}>...), or another --format"
            )
    ignore = tuple(name for name in options.ignore if name in options.fields)  # the others are folders
    parse = partial(_parse_line, pattern, ignore) if options.pattern or options.fields else line_text

    def refuse_pretty_json(data: bytes) -> None:
        """Its lines repeat from one record to the next, and would be dropped from all but the first."""
        if not options.format and not options.pattern and _PRETTY_JSON.search(data):
            raise FileError(
                f"{text.name} holds JSON that spans lines, which would be cut up: give --format json if it"
                " is all JSON, or --format log to judge each line by itself"
            )

    def parse_block(raws: list[bytes] | Lines) -> Fields:
        refuse_pretty_json(raws.data if isinstance(raws, Lines) else b"".join(raws))
        return Fields(list(map(parse, raws)))

    refuse_pretty_json(text.start)
    return Reader(Layout(".log", "a plain log"), line_blocks(text, parse_block))


def _parse_line(pattern: re.Pattern[str], ignore: tuple[str, ...], raw: bytes) -> Any:
    content = text = line_text(raw)
    match = pattern.search(text)
    if match is None:
        return unparseable("the line does not match --pattern")
    if ignore:
        kept, at = [], 0
        for start, end in sorted(match.span(name) for name in ignore):
            kept.append(text[at : max(start, at)])
            at = max(at, end)
        content = "\n".join([*kept, text[at:]])
    line = _Line(content)
    line.__dict__ = {WHOLE_LINE: text, **match.groupdict()}
    return line

"""What every format gives: blocks of records, their fields, and the layout that writes them back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, ClassVar, Final, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.fields import MISSING, Field, get_field
from dedup_transforms.core.records.parsed import Column, Parsed, Values
from dedup_transforms.core.settings import Settings
from dedup_transforms.formats.lines import Lines
from dedup_transforms.formats.streams import TOO_LONG, Overlong, Text, split_lines

Records = Any
"""Records as they are stored: `Lines`, a NumPy array of bytes, or an Arrow batch. All have slices."""
Folders = tuple[tuple[str, str | None], ...]
"""The name and the value of each name=value folder that a file is in."""
INTEGERS: Final = "integers"
FRACTIONS: Final = ("floats", "short floats", "decimals")
"""Kinds of column whose 0.1 differ."""


@dataclass(frozen=True)
class ReadOptions:
    fields: tuple[str, ...] = ()
    """Every field that a flag names."""
    whole: bool = False
    """Whether the other fields are needed too."""
    ignore: tuple[str, ...] = ()
    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    header: bool = True
    quotes: bool | None = None
    """Whether a table's cells may be in quotes. If None they may, but tabs that leave a doubt stop a run."""
    splits_doubts: bool = False
    """For state that was written so: in such a doubt the first line is invalid, and the others are rows."""
    pattern: str | None = None
    records: str | None = None
    folders: Folders = ()


class Fields(Values):
    """A block's records as values to read fields from."""

    def column(self, name: Field) -> Column | None:
        return [MISSING if type(value) is BadRecord else get_field(value, name) for value in self.values]

    def has(self, name: Field) -> bool:
        """True for a format that has checked the names against its header, schema or pattern."""
        return True

    def first_record(self) -> Any:
        """With all of its fields, for a message that lists them."""
        return self.record(0)

    def parsed(self, settings: Settings) -> Parsed:
        """For the extractor."""
        return self


class Block(NamedTuple):
    records: Records
    lines: NDArray[np.int64]
    """Where each record starts, from 1."""
    size: int
    parse: Callable[[], Fields]
    """Not called for a block that a resumed run skips."""


class Converter(Protocol):
    """Makes the same file as `Layout.convert`, from one rendering at a time."""

    def add(self, rendered: bytes) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None:
        """Stops using the target, whether or not it is finished."""


@dataclass(frozen=True)
class Layout:
    """How an output is written. Inputs can share outputs only if their `shape` is equal."""

    extension: str
    shape: str
    head: bytes = b""
    separator: bytes = b""
    tail: bytes = b""
    columns: tuple[str, ...] = ()
    """As the records name them, where a header or a schema tells."""
    is_text: ClassVar[bool] = True
    is_final: ClassVar[bool] = True
    """Whether what is rendered is the file itself."""

    def nested_columns(self) -> dict[str, list[str]]:
        """The members of each record inside a column, by its dotted path."""
        return {}

    def column_kinds(self) -> dict[str, str]:
        """By dotted path, where a schema tells. Equal values of two kinds are different content."""
        return {}

    def widened(self, other: "Layout") -> "Layout":
        """A layout with room for another's columns too. Raises ValueError if there is none."""
        return self

    def keeps(self, other: "Layout") -> bool:
        """Whether another's records can be written as they are."""
        return True

    def adopt(self, block: Block, source: "Layout") -> Block:
        """Gives this layout's columns to records that it can't keep as they are."""
        raise NotImplementedError

    def join(self, parts: Sequence[Records]) -> Records:
        return np.concatenate(parts)

    def take(self, records: Records, positions: NDArray[np.intp]) -> Records:
        return records.take(positions)

    def render(self, records: Records) -> bytes:
        return records.joined() if isinstance(records, Lines) else self.separator.join(records.tolist())

    def show(self, records: Records, position: int) -> str:
        return line_text(records[position])

    def convert(self, rendered: IO[bytes], target: IO[bytes]) -> None:
        """For a layout that is not final: makes the finished file from all that was rendered."""
        raise NotImplementedError

    def converter(self) -> Callable[[IO[bytes]], Converter] | None:
        """What starts a converter on a target, for a layout that can convert while the run goes on."""
        return None


class Reader(NamedTuple):
    layout: Layout | None
    """None for an empty input, which goes with any other."""
    blocks: Iterator[Block]
    notes: Sequence[str] = ()


def text_block(
    raws: list[bytes], lines: Sequence[int] | NDArray[np.int64], parse: Callable[[], Fields]
) -> Block:
    return Block(np.fromiter(raws, object, len(raws)), np.asarray(lines), sum(map(len, raws)), parse)


def whole_block(lines: Lines, first: int, parse: Callable[[], Fields]) -> Block:
    """Every line is a record."""
    return Block(lines, np.arange(first, first + len(lines)), len(lines.data), parse)


def line_blocks(
    text: Text, parse: Callable[[list[bytes] | Lines], Fields], bare_returns: bool = False
) -> Iterator[Block]:
    """A record a line. Blank lines are no records, but they count in line numbers."""
    first = 1
    for stretch in text.stretches(bare_returns):
        lines = None if bare_returns else Lines.split(stretch)
        if lines and lines.codes.take(lines.starts).min() > ord(" "):  # so none is blank
            yield whole_block(lines, first, partial(parse, lines))
            first += len(lines)
            continue
        raws = split_lines(stretch, bare_returns)
        numbers = np.arange(first, first + len(raws))
        first += len(raws)
        if type(raws[0]) is Overlong:
            yield text_block(raws, numbers, lambda: Fields([unparseable(TOO_LONG)]))
            continue
        raws[-1] = terminated(raws[-1])
        if any(map(bytes.isspace, raws)):
            numbers = numbers[[not raw.isspace() for raw in raws]]
            raws = [raw for raw in raws if not raw.isspace()]
        if raws:
            yield text_block(raws, numbers, partial(parse, raws))


def terminated(raw: bytes) -> bytes:
    """A file's last line may have no ending, and another record may follow it in the output."""
    return raw if raw.endswith((b"\n", b"\r")) else raw + b"\n"


def line_text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape").removesuffix("\n").removesuffix("\r")


def plain_text(value: object) -> str:
    """For a report: a value that JSON has no type for."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def unparseable(message: str) -> BadRecord:
    return BadRecord("unparseable", message)

"""A table's cells, and the outputs of tables whose columns differ."""

import codecs
import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dedup_transforms.core.errors import brief
from dedup_transforms.core.records.fields import MISSING, Field
from dedup_transforms.core.records.parsed import Column
from dedup_transforms.formats.blocks import Block, Fields, Layout, text_block
from dedup_transforms.formats.errors import FileError


class Cells(Fields):
    def __init__(self, rows: list[Any], names: Sequence[str]) -> None:
        super().__init__(rows)
        self._names = names

    def record(self, position: int) -> Any:
        return dict(zip(self._names, super().record(position), strict=True))

    def column(self, name: Field) -> Column | None:
        at = self._names.index(str(name))
        return [cells[at] if type(cells) is list else MISSING for cells in self.values]


@dataclass(frozen=True)
class TableLayout(Layout):
    titles: tuple[str, ...] = ()
    """The columns as the header spells them, or none with --no-header."""
    delimiter: str = ","
    quote: str | None = '"'
    from_folders: tuple[str, ...] = ()
    """The values of an input's last columns, which are not in the file."""

    def widened(self, other: Layout) -> Layout:
        assert isinstance(other, TableLayout)
        ours, theirs = self._namesakes(), other._namesakes()
        for title in ours:
            if title.strip() and theirs.get(title, ours[title]) != ours[title]:
                raise ValueError(
                    f"several columns are named like {brief(title)}, and they have moved: rename all but one"
                )
        added = [at for at, name in enumerate(other.columns) if name not in self.columns]
        if not added and not self.from_folders:
            return self
        titles = self.titles and (*self.titles, *(other.titles[at] for at in added))
        mark = codecs.BOM_UTF8 * self.head.startswith(codecs.BOM_UTF8)
        columns = (*self.columns, *(other.columns[at] for at in added))
        head = mark + (self._spell([titles])[0] if titles else b"")
        return replace(self, columns=columns, titles=titles, head=head, from_folders=())

    def keeps(self, other: Layout) -> bool:
        return isinstance(other, TableLayout) and other.columns == self.columns and not other.from_folders

    def adopt(self, block: Block, source: Layout) -> Block:
        assert isinstance(source, TableLayout)
        places = [source.columns.index(name) if name in source.columns else -1 for name in self.columns]
        rows, raws = list(block.parse().values), block.records.tolist()
        valid = [at for at, cells in enumerate(rows) if type(cells) is list]
        for at in valid:
            cells = [*rows[at], *source.from_folders, ""]
            rows[at] = [cells[place] for place in places]
        for at, raw in zip(valid, self._spell([rows[at] for at in valid]), strict=True):
            raws[at] = raw
        return text_block(raws, block.lines, partial(Cells, rows, self.columns))

    def _namesakes(self) -> dict[str, list[int]]:
        """The places of the columns whose names repeat, by title. Only its place tells such a column."""
        places: dict[str, list[int]] = {}
        for at, (title, name) in enumerate(zip(self.titles, self.columns, strict=False)):
            if "\n" in name:
                places.setdefault(title, []).append(at)
        return places

    def _spell(self, rows: Sequence[Sequence[str]]) -> list[bytes]:
        ending = "\r\n" if self.head.endswith(b"\r\n") else "\n"
        text = io.StringIO()
        # Its own ending makes it quote either character.
        writer = csv.writer(text, delimiter=self.delimiter, quotechar=self.quote)
        try:
            lengths = [writer.writerow(row) for row in rows]
        except csv.Error as error:
            raise FileError("a folder's name can't be written as a cell under --no-quotes") from error
        text.seek(0)
        return [(text.read(length)[:-2] + ending).encode(errors="surrogateescape") for length in lengths]

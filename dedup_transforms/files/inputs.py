"""The one sequential reader: from a job's inputs to packs of records in the order that they are judged."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from typing import Final

from dedup_transforms.core.errors import BadRecord, brief
from dedup_transforms.core.records.expression import Expression
from dedup_transforms.core.records.fields import MISSING, get_field
from dedup_transforms.files.drift import KeyForm
from dedup_transforms.files.job import Job
from dedup_transforms.files.merging import merge_by_rank, with_ranks
from dedup_transforms.files.packer import Packer
from dedup_transforms.files.packs import FilePack
from dedup_transforms.formats.background import read_ahead
from dedup_transforms.formats.blocks import Block, Fields, Layout, Reader
from dedup_transforms.formats.detect import open_reader
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.finding import differing_folders
from dedup_transforms.formats.header import show_names
from dedup_transforms.formats.streams import open_raw, size_of

CHUNK_BYTES = 2 << 20
_FEWEST_CHUNK_BYTES: Final = 64 << 10
_LARGE_CHUNK_BYTES: Final = 256 << 10  # with many inputs they are smaller, and get no thread each
_MOST_OPEN_FILES: Final = 64
_ALL_TEXT: Final = (".csv", ".tsv", ".log")


class Inputs:
    """`positions` says how many records of each input have been judged already."""

    def __init__(
        self,
        job: Job,
        names: Sequence[str],
        positions: Sequence[int],
        absent: Sequence[str],
        now: int,
        seeds: bool = False,
    ) -> None:
        self.notes: list[str] = []
        self.layout = Layout(".jsonl", "empty")
        self._job, self._names, self._positions = job, names, list(positions)
        self.packer = Packer(job, names, absent, now, seeds)
        self._merges = job.has_horizon and len(names) > 1
        self._chunk_bytes = min(CHUNK_BYTES, max(CHUNK_BYTES // max(len(names), 1), _FEWEST_CHUNK_BYTES))
        self._sizes = [size_of(name) for name in names]
        self._total_bytes = None if None in self._sizes else sum(filter(None, self._sizes))
        self._bytes_read = 0
        self._kept: dict[int, tuple[io.BufferedReader, Reader]] = {}
        self._layouts: dict[str, Layout] = {}

    def open(self, stack: ExitStack) -> Layout:
        """Checks every input's header or schema before any record is judged. Returns the outputs' layout."""
        self._stack = stack
        for source, name in enumerate(self._names or self._job.inputs):
            file, reader = self._open(name)
            self.notes += reader.notes
            if reader.layout is not None:
                self._share_outputs(name, reader.layout)
            if self._names and (self._sizes[source] is None or len(self._names) == 1):
                self._kept[source] = file, reader  # a pipe can't be opened again
            else:
                file.close()
            if not self._names and self._layouts:
                break
        for reading in (*self._job.settings.selectors, self._job.delete_when):
            if isinstance(reading, Expression) and reading.needs_types and self.layout.extension in _ALL_TEXT:
                raise FileError(
                    f"the fields of {self.layout.shape} are text, and {brief(reading.text)} compares one with"
                    " another kind of value: write it as text, such as '1', or '' for an empty cell"
                )
        if any(not self.layout.keeps(layout) for layout in self._layouts.values()):
            self.notes.append(
                "the inputs' columns differ, or come from folders, so the outputs are not the inputs byte for"
                f" byte. They have every column, matched by name: {show_names(self.layout.columns)}"
            )
        return self.layout

    def check(self, form: KeyForm | None) -> None:
        """Refuses inputs whose keys would be wrong, or unlike those of `form`, and teaches it the rest."""
        job = self._job
        unread = differing_folders(job.inputs, job.folders) if job.is_by_content else []
        unread = [column for column in unread if column not in job.options.ignore]
        if not self._names or not self._layouts or not (form or unread):
            return
        if form:
            odd = (name for name, one in self._layouts.items() if sorted(one.columns) != form.columns)
            form.admit_columns(job, next(odd, self._names[0]), self.layout)
        for source, name in enumerate(self._names):
            file, reader = self._kept.get(source) or self._open(name)
            if first := next(reader.blocks, None):
                fields = self._adopt(reader, first).parse()
                _refuse_unread(
                    name, fields, [column for column in unread if column not in self.layout.columns]
                )
                if form:
                    form.admit_kinds(job, name, self.layout, fields)
            if source not in self._kept:
                file.close()
            elif first:
                self._kept[source] = file, reader._replace(blocks=chain([first], reader.blocks))

    def __iter__(self) -> Iterator[FilePack]:
        each = [self._packs(source) for source in range(len(self._names))]
        if not self._merges:
            return chain(*each)
        return merge_by_rank([with_ranks(packs, self._job.rules.lateness) for packs in each], self.layout)

    def share_read(self) -> float | None:
        if self._total_bytes is None:
            return None
        return min(self._bytes_read / self._total_bytes, 1.0) if self._total_bytes else 1.0

    def _open(self, name: str) -> tuple[io.BufferedReader, Reader]:
        at_once = self._merges and len(self._names) > _MOST_OPEN_FILES
        file = self._stack.enter_context(open_raw(name, holds_descriptor=not at_once))
        options = replace(self._job.options, folders=self._job.folders.get(name, ()))
        return file, open_reader(name, file, options, self._chunk_bytes)

    def _share_outputs(self, name: str, layout: Layout) -> None:
        first = next(iter(self._layouts), None)
        if first is not None and layout.shape != self.layout.shape:
            raise FileError(
                f"the inputs can't share an output: {first} is {self.layout.shape},"
                f" and {name} is {layout.shape}"
            )
        try:
            self.layout = (layout if first is None else self.layout).widened(layout)
        except ValueError as error:
            raise FileError(f"{name} can't share an output with the inputs before it: {error}") from error
        self._layouts[name] = layout

    def _adopt(self, reader: Reader, block: Block) -> Block:
        assert reader.layout is not None
        return block if self.layout.keeps(reader.layout) else self.layout.adopt(block, reader.layout)

    def _packs(self, source: int) -> Iterator[FilePack]:
        name = self._names[source]
        file, reader = self._kept.pop(source) if source in self._kept else self._open(name)
        if reader.layout != self._layouts.get(name):
            raise FileError(f"{name} has changed since the run started")
        skip, counted = self._positions[source], 0
        blocks: Iterator[tuple[Block, int]] = (
            (b, file.tell() if self._total_bytes else 0) for b in reader.blocks
        )
        if _LARGE_CHUNK_BYTES <= self._chunk_bytes < (self._sizes[source] or 0):
            blocks = read_ahead(blocks)
        for block, reached in blocks:
            self._bytes_read, counted = self._bytes_read + reached - counted, reached
            if skip < len(block.lines):
                yield self.packer.read(source, self._adopt(reader, block)).part(skip)
            skip = max(skip - len(block.lines), 0)
        self._bytes_read += (self._sizes[source] or 0) - counted
        file.close()


def _refuse_unread(name: str, fields: Fields, columns: Sequence[str]) -> None:
    for column in columns:
        with suppress(BadRecord):
            if get_field(fields.first_record(), column) is not MISSING:
                continue
        raise FileError(
            f"the inputs are in folders with different values of {brief(column)}, which {name} lacks, so"
            " --content would take different records for the same. For Parquet and tables, give the folder"
            f" above them as the input. If it tells no records apart, give --ignore {column}"
        )

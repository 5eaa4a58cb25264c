"""Noticing that old records have come in a new form, which would give them new keys and let them through."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

import msgspec

from dedup_transforms.core.errors import BadRecord, brief
from dedup_transforms.core.records.fields import members
from dedup_transforms.files.job import Job
from dedup_transforms.formats.blocks import FRACTIONS, INTEGERS, Fields, Layout
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.header import show_names

_SAMPLE_RECORDS: Final = 1000
_TEXT: Final = "text"
_OTHER: Final = "not text"
_LINES: Final = "lines of a log"


class KeyForm(msgspec.Struct):
    """What the keys that are held were made of. Each member is learned from the first input that tells."""

    columns: list[str] | None = None
    """With --content, those of a table or a schema, or of JSON whose members are all text."""
    kinds: list[list[str]] = []
    """For each part of the key, the kinds of value that it has had."""
    nested: dict[str, list[str]] = {}
    """With --content, the members of each record inside a schema's columns, by its dotted path."""
    types: dict[str, str] = {}
    """With --content, the kind of each value in a schema, by its dotted path."""

    def admit_columns(self, job: Job, name: str, layout: Layout) -> None:
        if not layout.columns or not job.is_by_content:
            return
        columns = _compared(job, layout.columns)
        _refuse_change(name, columns if self.columns is None else self.columns, columns)
        self.columns = columns
        for path, names in layout.nested_columns().items():
            columns = _compared(job, [f"{path}.{member}" for member in names])
            _refuse_change(name, self.nested.setdefault(path, columns), columns)
        kinds = layout.column_kinds()
        for path in _compared(job, list(kinds)):
            known, found = self.types.setdefault(path, kinds[path]), kinds[path]
            if known == INTEGERS and found in FRACTIONS:  # 7 and 7.0 are the same
                self.types[path] = found
            elif found != known and not (found == INTEGERS and known in FRACTIONS):
                raise FileError(
                    f"the column {brief(path)} of {name} holds {found}, and held {known} in the records that"
                    " are remembered. With --content, old rows would be emitted again. Give it the same"
                    " type, or start anew with --key, and the earlier outputs as --seen"
                )

    def admit_kinds(self, job: Job, name: str, layout: Layout, fields: Fields) -> None:
        """Goes by an input's first records, so a stray value among them is no move."""
        if job.settings.keys is None:
            return
        key_of, by_content, rows = job.settings.key_of, job.is_by_content, []
        for position in range(min(len(fields), _SAMPLE_RECORDS)):
            with suppress(BadRecord):
                job.settings.keys.read_key(record := fields.record(position))
                rows.append(
                    [self._content_kinds(job, layout, record)] if by_content else _kinds(key_of(record))
                )
        for part, found in enumerate(zip(*rows, strict=False)):
            kinds = set().union(*found)
            if part == len(self.kinds):
                self.kinds.append([])
            if self.kinds[part] and kinds.isdisjoint(self.kinds[part]):
                names_too = ", as do other names under --content" * by_content
                raise FileError(
                    f"the keys of {name} are {min(kinds)}, and those that are remembered are"
                    f" {self.kinds[part][0]}. The number 7 and the text '7' differ{names_too}, so old"
                    " records would be emitted again. Keep to one format and one type of key"
                )
            self.kinds[part] = sorted(kinds.union(self.kinds[part]))

    def _content_kinds(self, job: Job, layout: Layout, record: Any) -> set[str]:
        if layout.extension == ".log":
            return {_LINES}
        if layout.extension in (".csv", ".tsv"):
            return {_TEXT}
        named = members(record)
        if not named or not all(isinstance(value, str) for value in named.values()):
            return {_OTHER}
        # It matches a table's row only under the same names.
        columns = _compared(job, list(map(str, named)))
        self.columns = self.columns or columns
        return {_OTHER, _TEXT} if columns == self.columns else {_OTHER}


def _kinds(key: Any) -> list[set[str]]:
    if isinstance(key, list | tuple):
        return [kinds for part in key for kinds in _kinds(part)]
    return [{_TEXT if isinstance(key, str | bytes) else _OTHER}]


def _compared(job: Job, paths: Sequence[str]) -> list[str]:
    """Less those that --ignore names, or that are inside one."""
    ignored = tuple(f"{name}." for name in job.options.ignore)
    return sorted({path for path in paths if not f"{path}.".startswith(ignored)})


def _refuse_change(name: str, known: list[str], found: list[str]) -> None:
    added = [column for column in found if column not in known]
    lost = [column for column in known if column not in found]
    if changes := [
        f"{verb} {show_names(names)}" for verb, names in (("adds", added), ("lacks", lost)) if names
    ]:
        raise FileError(
            f"{name} has other columns than the records that are remembered: it {' and '.join(changes)}."
            " With --content, old rows would be emitted again. Give it the same columns, or start anew"
            " with --key, and the earlier outputs as --seen"
        )

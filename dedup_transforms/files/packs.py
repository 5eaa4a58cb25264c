"""Records that have been read and wait to be judged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.rules.ledger import Times
from dedup_transforms.core.rules.table import TIME, Rows
from dedup_transforms.formats.blocks import Records


class FilePack(NamedTuple):
    """Each field has one entry a record."""

    records: Records
    sources: NDArray[np.int64]
    """The number of the input."""
    lines: NDArray[np.int64]
    sizes: NDArray[np.float64]
    """The mean of the record's block."""
    rows: Rows
    """An invalid record's time is NEVER."""
    earliest: Times
    """The time that it may move the watermark to."""
    ranks: Times
    """What several inputs are merged by."""
    details: NDArray[np.object_]
    """An invalid record's BadRecord; with --similar, a valid one's group and signature; with --explain,
    its key."""
    versions: NDArray[np.object_]
    """With --keep latest, a valid record's encoded version."""
    deletes: NDArray[np.bool_]

    @property
    def times(self) -> Times:
        return self.rows[:, TIME]

    def part(self, start: int, stop: int | None = None) -> "FilePack":
        columns: Sequence[Any] = self
        return FilePack._make(column[start:stop] for column in columns)

    def place(self, at: int, names: Sequence[str]) -> str:
        return f"{names[self.sources[at]]} line {self.lines[at]}"

"""Rows that wait on disk, so that memory doesn't grow with a topic."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.rules.table import DIGEST, HIGH, LOW, TIME
from dedup_transforms.core.settings import Settings
from dedup_transforms.files.disk import writing
from dedup_transforms.formats.background import Background

Table = NDArray[Any]
"""Rows with named fields."""
_HELD_ROWS: Final = 1 << 18
_COLUMNS: Final = {"high": HIGH, "low": LOW, "time": TIME, "digest": DIGEST}


def row_type(settings: Settings, *names: str) -> np.dtype[Any]:
    """These fields, and those that `fill` gives."""
    numbers = [*names, *list(_COLUMNS)[: DIGEST + settings.rules.compares]]
    return np.dtype([(name, np.int64) for name in numbers] + [("version", object)] * settings.keeps_latest)


def fill(table: Table, reading: Reading) -> None:
    """The rows of invalid records stay as they are."""
    for name, column in zip(_COLUMNS, reading.rows.T, strict=False):
        table[name][reading.valid] = column
    if len(reading.versions):
        table["version"][reading.valid] = np.fromiter(reading.versions, object)


class Spool:
    """Sorts rows into numbered piles, each of which keeps their order. Its file has no name."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._held: list[tuple[Table, NDArray[np.uint16]]] = []
        self._count = 0
        self._parts: dict[int, list[int]] = defaultdict(list)
        self._background = Background()

    def add(self, rows: Table, piles: NDArray[np.int64]) -> None:
        self._held.append((rows, piles.astype(np.uint16)))
        self._count += len(rows)
        if self._count >= _HELD_ROWS:
            self._flush()

    def parts(self, pile: int) -> Iterator[Table]:
        self._flush()
        self._background.wait()
        for offset in self._parts[pile]:
            self._file.seek(offset)
            yield pickle.load(self._file)

    def pile(self, pile: int) -> Table:
        return join([np.empty(0, self.dtype), *self.parts(pile)])

    def close(self) -> None:
        self._background.close()
        self._file.close()

    def _flush(self) -> None:
        if self._count:
            self._background.start(partial(self._store, self._held))
            self._held, self._count = [], 0

    def _store(self, held: list[tuple[Table, NDArray[np.uint16]]]) -> None:
        rows, piles = join([rows for rows, _ in held]), np.concatenate([own for _, own in held])
        parts = np.split(rows.take(piles.argsort(kind="stable")), np.bincount(piles).cumsum()[:-1])
        with writing(f"a temporary file in {tempfile.gettempdir()}"):
            for pile, part in enumerate(parts):
                if len(part):
                    self._parts[pile].append(self._file.seek(0, 2))
                    pickle.dump(part, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()


def join(tables: list[Table]) -> Table:
    """As plain bytes where it can, since NumPy copies named fields one by one."""
    dtype = tables[0].dtype
    plain = dtype if dtype.hasobject else np.dtype((np.void, dtype.itemsize))
    return np.concatenate([table if dtype.hasobject else table.view(plain) for table in tables]).view(dtype)

"""What a ledger is: the keys that are remembered, judged a batch of fingerprinted records at a time.

Judging gives verdicts and *changes*: the marks that it added, encoded. Applying changes takes those marks in,
in any order and any number of times. So one format is a shard's log, the Kafka job's changelog, a state file
and seeds. Forgetting is no change, since the floor says which marks it took.

There are two kinds, first.py and latest.py, and only `ledgers.new_ledger` tells them apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.rules.table import DIGEST, LOW, TIME, MarkTable, Rows

Verdicts = NDArray[np.uint8]
Times = NDArray[np.int64]


class Judgement(NamedTuple):
    verdicts: Verdicts
    changes: bytes
    held_times: Times | None = None
    """If asked for: for each record that met a mark, that mark's time."""


class Ledger(ABC):
    """`floor` and `parts()` are all of its state. `forgotten` counts marks, the `evicted` ones too."""

    def __init__(self, rules: Rules, table: MarkTable) -> None:
        self.rules = rules
        self.floor = NEVER
        self.forgotten = self.evicted = 0
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    @property
    @abstractmethod
    def most_encoded_bytes(self) -> int:
        """Of all `parts()`."""

    @abstractmethod
    def judge(
        self, rows: Rows, horizons: int | Times, versions: Sequence[bytes] = (), explains: bool = False
    ) -> Judgement:
        """Judges records in order, by one horizon or by one each. Horizons must not fall within a batch."""

    @abstractmethod
    def apply(self, changes: Iterable[bytes], floor: int = NEVER) -> None:
        """Raises the floor, and takes in the marks that outlast it."""

    @abstractmethod
    def parts(self) -> Iterator[bytes]:
        """All that is held, as changes. The ledger must not be used until the last has been taken."""

    @abstractmethod
    def encode(self, rows: Rows, versions: Sequence[bytes] = ()) -> bytes:
        """Records that were emitted elsewhere, as changes."""

    @abstractmethod
    def decode(self, changes: bytes) -> tuple[Rows, Sequence[bytes]]:
        """The rows and versions of changes."""

    def expect(self, marks: int) -> None:
        """Makes applying faster, if it is known how many marks there will be. Zero ends that."""
        self._table.expected = marks

    def next_deadline(self) -> int | None:
        """The lowest horizon at which there is something to forget."""
        return self._table.oldest_time() + self.rules.span if len(self) else None

    def forget(self, horizon: int) -> int:
        """Forgets the marks whose span the horizon has reached, and returns how many there were."""
        gone = self._table.take_until(max(horizon - self.rules.span, NEVER))
        self._note_forgotten(gone[:, TIME])
        self._release(gone)
        return len(gone)

    def _note_forgotten(self, times: Times) -> None:
        if len(times):
            self.floor = self.rules.floor_above(int(times.max()), self.floor)
            self.forgotten += len(times)

    def _release(self, rows: Rows) -> None:
        """Told of rows that have left the table."""
        return


def row_width(rules: Rules) -> int:
    return DIGEST + rules.compares


def make_rows(fingerprints: bytes, times: ArrayLike, digests: ArrayLike | None = None) -> Rows:
    """Builds rows from fingerprints laid end to end. Give `digests` only when payloads are compared."""
    halves = np.frombuffer(fingerprints, "<i8").reshape(-1, 2)
    rows = np.empty((len(halves), DIGEST + (digests is not None)), np.int64)
    rows[:, :TIME] = halves
    rows[:, TIME] = times
    if digests is not None:
        rows[:, DIGEST] = digests
    return rows


def rows_to_bytes(rows: Rows) -> bytes:
    return rows.astype("<i8", copy=False).tobytes()


def rows_from_bytes(data: bytes, rules: Rules) -> Rows:
    return np.frombuffer(data, "<i8").reshape(-1, row_width(rules)).astype(np.int64, copy=False)


def split_by_shard(rows: Rows, shards: int) -> list[tuple[int, NDArray[np.intp]]]:
    """Each shard that has rows, with their positions in order. Stored state depends on this choice."""
    owners = rows[:, LOW] % shards
    order = owners.astype(np.uint16).argsort(kind="stable")
    parts = np.split(order, np.bincount(owners).cumsum()[:-1])
    return [(shard, positions) for shard, positions in enumerate(parts) if len(positions)]

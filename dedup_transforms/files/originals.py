"""How long after its original each retry came, which the rules don't need and the summary does."""

import io
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Final

import numpy as np

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.first import running_maximum
from dedup_transforms.core.rules.ledger import Ledger, Times, Verdicts, rows_to_bytes
from dedup_transforms.core.rules.rules import LATE, UNIQUE
from dedup_transforms.core.rules.table import HIGH, TIME, Rows, firsts
from dedup_transforms.files.advice import Retries
from dedup_transforms.files.disk import writing

_EMITTED: Final = 1
_WIDTH: Final = 3
_PART_ROWS: Final = 1 << 15
_MEMORY_BYTES: Final = 16 << 20


class Originals:
    """A row is half of a fingerprint, the time of the key's last emitted record, and its latest time.

    There is no index: records are matched up once a segment, in one pass over all that is held. So the rows
    can wait in a temporary file.
    """

    def __init__(self, stored: Iterable[bytes] = ()) -> None:
        self._file = _Spool()
        for part in stored:
            self._file.add(np.frombuffer(part, "<i8").reshape(-1, _WIDTH))
        self._repeats: list[Times] = []

    def parts(self) -> Iterator[bytes]:
        return iter(self._file)

    def add(self, judged: Rows, verdicts: Verdicts, watermarks: Times) -> None:
        on_time = verdicts != LATE
        repeats = on_time & (verdicts != UNIQUE)
        rows = judged[:, :_WIDTH].copy()
        rows[:, _EMITTED] = np.where(repeats, NEVER, rows[:, TIME])
        self._file.add(rows.compress(on_time, axis=0))
        times = rows[repeats, TIME]
        self._repeats.append(np.stack([rows[repeats, HIGH], times, np.maximum(watermarks[repeats], times)]))

    def take_retries(self, ledger: Ledger) -> Retries:
        """Those added since the last call. It lets go of the keys that the ledger has."""
        halves, times, arrivals = np.concatenate([np.empty((3, 0), np.int64), *self._repeats], axis=1)
        # Hash buckets pick out the repeated keys, and a few others that do no harm.
        buckets = np.zeros(1 << (16 * len(arrivals)).bit_length(), np.bool_)
        buckets[halves & (len(buckets) - 1)] = True
        self._repeats = []
        oldest_held = max(ledger.floor - ledger.rules.span + 1, NEVER)
        parts, self._file = self._file, _Spool()
        involved = []
        for part in parts:
            rows = np.frombuffer(part, "<i8").reshape(-1, _WIDTH)
            chosen = buckets[rows[:, HIGH] & (len(buckets) - 1)]
            involved.append(rows.compress(chosen, axis=0))
            self._file.add(rows.compress(~chosen & (rows[:, TIME] >= oldest_held), axis=0))
        if not len(times):
            return Retries(times, times, ledger.floor != NEVER)
        merged, emitted = _match_up(np.concatenate(involved))
        self._file.add(merged.compress(merged[:, TIME] >= oldest_held, axis=0))
        return Retries(arrivals - emitted, times - emitted, ledger.floor != NEVER)


class _Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, rows: Rows) -> None:
        with writing(f"a temporary file in {tempfile.gettempdir()}"):
            self._file.seek(0, io.SEEK_END)
            for start in range(0, len(rows), _PART_ROWS):
                self._file.write(rows_to_bytes(rows[start : start + _PART_ROWS]))

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        while part := self._file.read(_PART_ROWS * _WIDTH * 8):
            yield part


def _match_up(rows: Rows) -> tuple[Rows, Times]:
    """Returns one row a key, and for each repeat in turn the time of its key's last emitted record."""
    order = rows[:, HIGH].argsort(kind="stable")
    by_key = rows.take(order, axis=0)
    is_first, own = firsts(by_key[:, HIGH]), by_key[:, _EMITTED]
    lowest = own.min(where=own != NEVER, initial=rows[:, TIME].min())  # as NEVER would make the span too wide
    emitted = np.empty(len(rows), np.int64)
    emitted[order] = running_maximum(np.maximum(own, lowest), is_first)
    return np.maximum.reduceat(by_key, np.flatnonzero(is_first)), emitted.compress(rows[:, _EMITTED] == NEVER)

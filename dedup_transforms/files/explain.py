"""For --explain: the record that each duplicate, conflict or superseded record lost to."""

from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.rules.ledger import Ledger, Verdicts, rows_to_bytes
from dedup_transforms.core.rules.rules import DUPLICATES, LATE, UNIQUE, Mark
from dedup_transforms.core.rules.table import DIGEST, MarkTable, Rows, prefixes

_WIDTH: Final = DIGEST + 2
_LINES: Final = 2**40
_PLACES: Final = 2**63
_EARLIER_RUN: Final = 0  # lines start at 1


class Original(NamedTuple):
    source: int
    line: int
    """0 for an earlier run's."""
    held_time: int


class Places:
    """The ledger's marks once more, each with a digest and the place of the record that was emitted."""

    def __init__(self, ledger: Ledger, stored: Iterable[bytes]) -> None:
        self._rules = ledger.rules
        self._table = MarkTable(_WIDTH, ledger.rules.lifetime)
        self._table.add(np.frombuffer(b"".join(stored), "<i8").reshape(-1, _WIDTH))
        for part in () if len(self._table) else ledger.parts():
            self._table.add(_widened(ledger.decode(part)[0], _EARLIER_RUN))

    def parts(self) -> Iterator[bytes]:
        return map(rows_to_bytes, self._table.parts())

    def forget(self, floor: int) -> None:
        self._table.take_until(max(floor - self._rules.span, -_PLACES))

    def trace(
        self, rows: Rows, verdicts: Verdicts, sources: NDArray[np.int64], lines: NDArray[np.int64]
    ) -> list[Original]:
        """Takes in records that were judged, and returns the original of each repeat."""
        on_time = verdicts != LATE
        rows, verdicts = _widened(rows, sources * _LINES + lines)[on_time], verdicts[on_time]
        wanted, group, counts = np.unique(prefixes(rows), return_inverse=True, return_counts=True)
        borrowed = self._table.take_matching(
            self._table.labels_near(rows) if self._rules.lifetime else wanted
        )
        contested = ((counts > 1) | np.isin(wanted, prefixes(borrowed)))[group]

        # The rules take the digest and the place together for a digest, and so keep them with the mark.
        held: dict[tuple[int, int], list[Mark]] = {}
        for high, low, time, digest, place in sorted(borrowed.tolist()):
            held.setdefault((high, low), []).append((time, digest * _PLACES + place))
        originals = []
        turns = zip(rows[contested].tolist(), verdicts[contested].tolist(), strict=True)
        for (high, low, time, digest, place), verdict in turns:
            marks, label = held.get((high, low), []), digest * _PLACES + place
            if verdict != UNIQUE:
                held_time, label = self._matched(marks, time, digest if verdict == DUPLICATES else None)
                originals.append(Original(*divmod(label % _PLACES, _LINES), held_time))
            elif self._rules.lifetime is None:  # a newer version may have an earlier time
                marks, time = [], max([time, *(mark[0] for mark in marks)])
            held[high, low] = self._rules.decide(marks, time, label, in_place=True)[1]
        kept = [(*key, time, *divmod(label, _PLACES)) for key, marks in held.items() for time, label in marks]
        self._table.add(np.concatenate([rows[~contested], np.array(kept, np.int64).reshape(-1, _WIDTH)]))
        return originals

    def _matched(self, marks: list[Mark], time: int, digest: int | None) -> Mark:
        """The nearest mark that the record matches, and if it can, one with the same payload."""
        matching = self._rules.matching(marks, time) or [(time, _EARLIER_RUN)]
        return min(matching, key=lambda mark: (mark[1] // _PLACES != digest, abs(mark[0] - time)))


def _widened(rows: Rows, places: int | NDArray[np.int64]) -> Rows:
    wide = np.zeros((len(rows), _WIDTH), np.int64)
    wide[:, : rows.shape[1]] = rows
    wide[:, -1] = places
    return wide

"""When the original of each retry was, which the rules don't need and the summary does."""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.ledger import Verdicts
from dedup_transforms.core.rules import LATE, UNIQUE
from dedup_transforms.core.table import HIGH, TIME, MarkTable, Rows, prefixes
from dedup_transforms.core.times import NEVER

_EMITTED: Final = 1
WIDTH: Final = 3


class Originals:
    """A row is half of a fingerprint, the time of the key's last emitted record, and its latest time."""

    def __init__(self, rows: Rows | None = None) -> None:
        self.table = MarkTable(WIDTH)
        if rows is not None:
            self.table.add(rows)

    def follow(self, judged: Rows, verdicts: Verdicts) -> NDArray[np.int64]:
        """Returns, for each duplicate or conflict in turn, the time of its key's last emitted record."""
        on_time = verdicts != LATE
        rows, repeats = judged[on_time, :WIDTH], verdicts[on_time] != UNIQUE
        rows[:, _EMITTED] = np.where(repeats, NEVER, rows[:, TIME])
        if not repeats.any():
            self.table.add(rows)
            return np.empty(0, np.int64)
        wanted = np.unique(prefixes(rows[repeats]))
        involved = wanted.take(wanted.searchsorted(prefixes(rows)), mode="clip") == prefixes(rows)
        earlier = self.table.take_matching(wanted)
        turns = np.concatenate([earlier, rows[involved]])

        order = turns[:, HIGH].argsort(kind="stable")
        turns = turns[order]
        is_first = np.r_[True, turns[1:, HIGH] != turns[:-1, HIGH]]
        # Ranks stand in for times, so that one running maximum can start afresh with each key.
        times, ranks = np.unique(turns[:, _EMITTED], return_inverse=True)
        offsets = is_first.cumsum() * len(times)
        turns[:, _EMITTED] = times[np.maximum.accumulate(ranks + offsets) - offsets]
        kept = np.maximum.reduceat(turns, np.flatnonzero(is_first))
        self.table.add(np.concatenate([rows[~involved], kept]))

        emitted = np.empty(len(turns), np.int64)
        emitted[order] = turns[:, _EMITTED]
        return emitted[len(earlier) :].compress(repeats[involved])

    def forget_below(self, time: int) -> None:
        self.table.take_until(max(time, NEVER + 1) - 1)

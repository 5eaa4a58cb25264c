"""The ledger that keeps each key's first record. Its changes are rows, laid end to end.

A record whose key is neither held nor repeated in its batch is unique, and most records are such. The others
go one by one through a `SeenSet` that borrows their marks. Only the default rules, with no lifetime, cap or
comparison, have a second form here, on arrays; property tests hold the two to the same answers.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.ledger import (
    Judgement,
    Ledger,
    Times,
    Verdicts,
    row_width,
    rows_from_bytes,
    rows_to_bytes,
)
from dedup_transforms.core.rules.rules import DUPLICATES, LATE, UNIQUE, Rules, is_late
from dedup_transforms.core.rules.seen import SeenSet
from dedup_transforms.core.rules.table import DIGEST, HIGH, LOW, TIME, MarkTable, Rows, firsts, prefixes

_Outcome = tuple[Verdicts, Rows, Rows, ArrayLike]
"""The verdicts of some records, the marks to hold afterwards, the new ones, and the times that they met."""

_APPLIED_AT_ONCE: Final = 24 << 20  # fewer at once would have the table grow, and so be copied, more often
_CACHED_AT_ONCE: Final = 2 << 20  # for a table that needn't grow: these stay in the processor's cache


def running_maximum(times: NDArray[np.int64], is_first: NDArray[np.bool_]) -> NDArray[np.int64]:
    """It starts afresh at each first time, since each run of times is lifted above all earlier ones."""
    lowest, runs = int(times.min()), is_first.cumsum()
    span = int(times.max()) - lowest + 1
    if span * (len(times) + 1) >= 2**63:  # then ranks stand in for the times
        distinct, ranks = np.unique(times, return_inverse=True)
        return distinct.take(running_maximum(ranks, is_first))
    lift = runs * span - lowest
    highest: NDArray[np.int64] = np.maximum.accumulate(times + lift) - lift
    return highest


def _order_by_key(rows: Rows) -> NDArray[np.int64]:
    """Brings each key's rows together, in their order. One sort does it, unless two keys start alike."""
    bits = len(rows).bit_length()
    labels = np.sort(rows[:, HIGH] >> bits << bits | np.arange(len(rows)))
    order = labels & (1 << bits) - 1
    starts = firsts(rows[:, HIGH].take(order)) | firsts(rows[:, LOW].take(order))
    return order if np.array_equal(starts, firsts(labels >> bits)) else np.lexsort(rows.T[[LOW, HIGH]])


def _sorted(own: NDArray[np.int64]) -> NDArray[np.int64]:
    """Of prefixes. 32 bits sort much faster."""
    return np.sort((own >> 32).astype(np.int32)).astype(np.int64) << 32


def _may_be_among(own: NDArray[np.int64], *others: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Hash buckets pick out the prefixes that are among the others, and a few more that do no harm."""
    buckets = np.zeros(1 << (32 * len(own)).bit_length(), np.bool_)
    for each in others:
        buckets[each >> 32 & len(buckets) - 1] = True
    return buckets.take(own >> 32 & len(buckets) - 1)


class FirstLedger(Ledger):
    def __init__(self, rules: Rules) -> None:
        super().__init__(rules, MarkTable(row_width(rules), rules.lifetime))

    @property
    def most_encoded_bytes(self) -> int:
        return len(self) * 8 * row_width(self.rules)

    def rows(self) -> Rows:
        return self._table.rows()

    def parts(self) -> Iterator[bytes]:
        return map(rows_to_bytes, self._table.parts())

    def encode(self, rows: Rows, versions: Sequence[bytes] = ()) -> bytes:
        return rows_to_bytes(rows)

    def decode(self, changes: bytes) -> tuple[Rows, Sequence[bytes]]:
        return rows_from_bytes(changes, self.rules), ()

    def judge(
        self, rows: Rows, horizons: int | Times, versions: Sequence[bytes] = (), explains: bool = False
    ) -> Judgement:
        held_times = np.zeros(len(rows), np.int64) if explains else None
        if not len(rows):
            return Judgement(np.empty(0, np.uint8), b"", held_times)
        horizons = np.broadcast_to(np.asarray(horizons, np.int64), len(rows))
        self.forget(int(horizons[0]))
        self._evict_down_to_cap()
        verdicts, changes = self._take_in(rows, horizons, held_times)
        self.forget(int(horizons[-1]))
        return Judgement(verdicts, rows_to_bytes(changes), held_times)

    def apply(self, changes: Iterable[bytes], floor: int = NEVER) -> None:
        self.forget(floor)
        self.floor = max(self.floor, floor)
        gathered = bytearray()
        for part in changes:
            gathered += part
            if len(gathered) >= (_CACHED_AT_ONCE if self._table.expected else _APPLIED_AT_ONCE):
                self._add_marks(rows_from_bytes(bytes(gathered), self.rules))
                gathered.clear()
        self._add_marks(rows_from_bytes(bytes(gathered), self.rules))

    def judge_against(self, marks: Rows, rows: Rows) -> Verdicts:
        """For marks that are held elsewhere: judges by them alone, with no horizon, and keeps nothing."""
        own, verdicts = prefixes(rows), np.full(len(rows), UNIQUE, np.uint8)
        ordered = _sorted(own)
        turns = np.flatnonzero(_may_be_among(own, ordered.compress(~firsts(ordered)), prefixes(marks)))
        if len(turns):
            verdicts[turns] = self._judge_contested(rows[turns], np.full(len(turns), NEVER), marks)[0]
        return verdicts

    def _add_marks(self, marks: Rows) -> None:
        """With a lifetime, a mark below the floor still counts. So none is late here, and the cap waits."""
        rules, floor = self.rules, self.floor
        if len(marks := marks.compress(rules.outlasts(marks[:, TIME], floor), axis=0)):
            self.rules, self.floor = replace(rules, max_keys=None), NEVER
            self._take_in(marks, np.broadcast_to(NEVER, len(marks)), None, are_marks=True)
            self.rules, self.floor = rules, floor
            self._evict_down_to_cap()

    def _take_in(
        self, rows: Rows, horizons: Times, held_times: Times | None, are_marks: bool = False
    ) -> tuple[Verdicts, Rows]:
        late = is_late(rows[:, TIME], horizons, self.floor)
        verdicts = np.where(late, np.uint8(LATE), np.uint8(UNIQUE))
        on_time = np.flatnonzero(~late)

        cap = self.rules.max_keys
        excess = 0 if cap is None else len(self) + len(on_time) - cap
        own = prefixes(rows).take(on_time)
        ordered = _sorted(own)
        is_first = firsts(ordered)
        # The oldest marks are borrowed too if the cap could be reached, and then no record is a plain case.
        oldest = (
            self._table.take_until(self._table.oldest_time(excess)) if excess > 0 and len(self) else rows[:0]
        )
        labels = self._table.labels_near(rows[on_time]) if self.rules.lifetime else ordered.compress(is_first)
        matching = self._table.take_matching(labels)
        contested = _may_be_among(own, ordered.compress(~is_first), prefixes(matching)) | (excess > 0)
        # Another key's mark may share a label. Any record will do to have it judged, and so put back.
        contested[:1] |= len(matching) > 0

        kept = changes = rows.take(on_time[~contested], axis=0)
        if contested.any():
            turns = on_time[contested]
            own_rows, borrowed = rows.take(turns, axis=0), np.concatenate([oldest, matching])
            verdicts[turns], returned, added, met = self._judge_contested(
                own_rows, horizons[turns], borrowed, held_times is not None, are_marks
            )
            if held_times is not None:
                held_times[turns] = met
            kept, changes = np.concatenate([kept, returned]), np.concatenate([changes, added])
        self._table.add(kept)
        return verdicts, changes

    def _evict_down_to_cap(self) -> None:
        """Matters only when the cap was lowered since the marks were stored."""
        if self.rules.max_keys is not None and (excess := len(self) - self.rules.max_keys) > 0:
            self.evicted += self.forget(self._table.oldest_time(excess) + self.rules.span)

    def _judge_contested(
        self,
        rows: Rows,
        horizons: NDArray[np.int64],
        borrowed: Rows,
        explains: bool = False,
        are_marks: bool = False,
    ) -> _Outcome:
        """The new marks include each emitted record's own, even if a repeat has moved it on at once. A job
        that moves to the layout by time knows a record only by that."""
        if self.rules.is_default:
            return self._judge_at_once(rows, horizons, borrowed)
        return self._judge_in_turn(rows, horizons, borrowed, explains, are_marks)

    def _judge_at_once(self, rows: Rows, horizons: NDArray[np.int64], borrowed: Rows) -> _Outcome:
        """Sorts by key, so that a key's mark before each record is a running maximum of times."""
        merged = np.concatenate([borrowed, rows])
        order = _order_by_key(merged)
        merged, positions = merged.take(order, axis=0), order - len(borrowed)  # negative for a borrowed mark
        first = np.ones(len(merged), np.bool_)
        first[1:] = (merged[1:, HIGH] != merged[:-1, HIGH]) | (merged[1:, LOW] != merged[:-1, LOW])
        latest = running_maximum(merged[:, TIME], first)

        repeats = np.flatnonzero(~first)
        marks = latest[repeats - 1]
        remembered = marks >= horizons[positions[repeats]]
        verdicts = np.full(len(rows), UNIQUE, np.uint8)
        verdicts[positions[repeats[remembered]]] = DUPLICATES
        self._note_forgotten(marks[~remembered])
        met = np.full(len(rows), NEVER)
        met[positions[repeats]] = marks

        after = merged[first]
        after[:, TIME] = latest[np.roll(first, -1)]
        moved = after[:, TIME] != merged[first, TIME]
        return verdicts, after, np.concatenate([rows[verdicts == UNIQUE], after[moved]]), met

    def _judge_in_turn(
        self, rows: Rows, horizons: NDArray[np.int64], borrowed: Rows, explains: bool, are_marks: bool
    ) -> _Outcome:
        before = set(zip(*self._keys_and_marks(borrowed), strict=True))
        room = None if self.rules.max_keys is None else self.rules.max_keys - len(self)
        seen = SeenSet(self.rules, self.floor, before, room)
        keys, marks = self._keys_and_marks(rows)
        verdicts, met = bytearray(), []
        for key, (time, digest), horizon in zip(keys, marks, horizons.tolist(), strict=True):
            if explains:
                met.append(seen.held_time(key, time, digest))
            verdicts.append(
                seen.take_in(key, time, digest, True) if are_marks else seen.judge(key, time, horizon, digest)
            )
        self.floor = seen.floor
        self.forgotten += seen.forgotten
        self.evicted += seen.evicted
        after = set(seen)
        emitted = {(key, mark) for key, mark, own in zip(keys, marks, verdicts, strict=True) if own == UNIQUE}
        added = self._to_rows(emitted | (after - before))
        return np.frombuffer(verdicts, np.uint8), self._to_rows(after), added, met

    def _keys_and_marks(self, rows: Rows) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        columns = rows.T.tolist()
        digests = columns[DIGEST] if self.rules.compares else [0] * len(rows)
        keys = list(zip(columns[HIGH], columns[LOW], strict=True))
        return keys, list(zip(columns[TIME], digests, strict=True))

    def _to_rows(self, marks: set[tuple[tuple[int, int], tuple[int, int]]]) -> Rows:
        flat = [number for key, mark in marks for number in (*key, *mark)]
        return np.array(flat, np.int64).reshape(-1, DIGEST + 1)[:, : row_width(self.rules)]

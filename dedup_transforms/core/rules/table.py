"""Marks in NumPy arrays, at 32 to 48 bytes each, found by fingerprint and forgotten by time.

A row is a fingerprint's two halves, a time and, when payloads are compared, a digest. Rows sit in the slots
of a hash table with chaining, and each block of slots knows its oldest time. So the work for a pack hardly
depends on the rows held, and no step copies more than one column of them.
"""

from collections.abc import Iterator
from typing import Final

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
_Numbers = NDArray[np.int64]

HIGH: Final = 0
LOW: Final = 1
TIME: Final = 2
DIGEST: Final = 3

_LOW_BITS: Final = 2**32 - 1
_PREFIX_BITS: Final = ~_LOW_BITS
SCATTER: Final = 0x61C8864680B583EB  # odd, and spreads consecutive numbers evenly
_VACANT: Final = 2**63 - 1
"""The time of a free slot."""
_END: Final = -1
"""Of a chain."""
_BLOCK: Final = 32
_CHUNK: Final = 1 << 16
_FEW_CHAINS: Final = 32
_HEADROOM: Final = 1.2
_MOST_HEADROOM: Final = 1.35  # which keeps the memory under 48 bytes a row
_MOST_LOAD: Final = 1.25
"""Rows for each chain."""


def prefixes(rows: Rows) -> _Numbers:
    """The 32 bits of each fingerprint that a table looks rows up by."""
    return rows[:, HIGH] & _PREFIX_BITS


class MarkTable:
    """A row is filed under a *label*: its prefix, which with a `lifetime` is mixed with its stretch of time.

    A key can then have any number of marks, and a record still meets only the few that are near it.
    """

    def __init__(self, width: int, lifetime: int | None = None) -> None:
        self._lifetime = lifetime
        self._columns = [np.empty(0, np.int64) for _ in range(width)]
        self._size = self._capacity = self._buckets = 0
        self.expected = 0
        """It keeps room for so many rows. Growing copies them all."""
        self._links = np.empty(0, np.int32)
        """The slot after each slot, and then the first slot of each chain."""
        self._free = bytearray()
        """A queue of slots. They are used in the order freed, so rows of about one time stay together."""
        self._fit(0)

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        index: int = self._links.nbytes + self._oldest.nbytes + len(self._free)
        return index + sum(column.nbytes for column in self._columns)

    def rows(self) -> Rows:
        rows, filled = np.empty((self._size, len(self._columns)), np.int64), 0
        for part in self.parts():
            rows[filled : filled + len(part)] = part
            filled += len(part)
        return rows

    def parts(self) -> Iterator[Rows]:
        """The rows, some at a time, which spares a copy of them all. The table must not change meanwhile."""
        for chunk in _chunks(self._capacity):
            if len(slots := np.flatnonzero(self._columns[TIME][chunk] != _VACANT)):
                yield self._read(chunk.start + slots)

    def add(self, rows: Rows) -> None:
        size = max(self._size + len(rows), self.expected)
        if not size <= self._capacity <= _MOST_HEADROOM * size + _BLOCK:
            self._fit(size)
        self._size += len(rows)
        for chunk in _chunks(len(rows)):
            part = rows[chunk]
            slots = np.frombuffer(self._free[: 4 * len(part)], np.int32).astype(np.int64)
            del self._free[: 4 * len(part)]
            for column, values in zip(self._columns, part.T, strict=True):
                column[slots] = values
            np.minimum.at(self._oldest, slots // _BLOCK, part[:, TIME])
            self._link(slots)

    def labels_near(self, rows: Rows) -> _Numbers:
        """With a lifetime: the labels of these records' keys, for two lifetimes before and after them."""
        assert self._lifetime is not None
        earlier = (rows[:, TIME] // self._lifetime - 2) >> 2
        labels = np.sort(np.r_[_mix(rows[:, HIGH], earlier), _mix(rows[:, HIGH], earlier + 1)])
        return labels[firsts(labels)]

    def take_matching(self, wanted: _Numbers) -> Rows:
        """Removes and returns the rows with one of these labels, which are distinct."""
        slots, before, chains = self._walk(self._heads(wanted))
        hits = (self._labels(slots) == wanted.take(chains)).nonzero()[0]
        taken = self._read(slots := slots.take(hits))
        if len(slots):
            self._columns[TIME][slots] = _VACANT
            self._release(slots, before.take(hits))
        return taken

    def take_until(self, time: int) -> Rows:
        """Removes and returns the rows at or before a time."""
        due = self._slots_until(time)
        taken, times = self._read(due), self._columns[TIME]
        for chunk in _chunks(len(due)):
            heads = _sort_places(self._heads(self._labels(due[chunk])))
            slots, before, _ = self._walk(heads.compress(firsts(heads)))
            times[due[chunk]] = _VACANT
            self._release(due[chunk], before.compress(times.take(slots) == _VACANT))
        if len(due) and self._capacity > 2 * self._size + _BLOCK:
            self._fit(self._size)
        return taken

    def oldest_time(self, rank: int = 1) -> int:
        """The time of the `rank`-th oldest row, or of the newest if there are fewer. There must be one."""
        if rank == 1:
            return int(self._oldest.min())
        rank = min(rank, self._size)
        # Each of the oldest blocks has a row that is as old as the block, so the row sought is among theirs.
        blocks = self._oldest.argpartition(min(rank, len(self._oldest)) - 1)[:rank]
        return int(np.partition(self._block_times(blocks).ravel(), rank - 1)[rank - 1])

    def _read(self, slots: _Numbers) -> Rows:
        return np.stack([column.take(slots) for column in self._columns], axis=1)

    def _block_times(self, blocks: _Numbers) -> _Numbers:
        return self._columns[TIME].reshape(-1, _BLOCK).take(blocks, axis=0)

    def _slots_until(self, time: int) -> _Numbers:
        time = min(time, _VACANT - 1)
        blocks = np.flatnonzero(self._oldest <= time)
        found = np.flatnonzero(self._block_times(blocks) <= time)
        return blocks[found // _BLOCK] * _BLOCK + found % _BLOCK

    def _labels(self, slots: _Numbers) -> _Numbers:
        if self._lifetime is None:
            return self._columns[HIGH].take(slots) & _PREFIX_BITS
        return _mix(self._columns[HIGH][slots], self._columns[TIME][slots] // self._lifetime >> 2)

    def _heads(self, labels: _Numbers) -> _Numbers:
        """Where in `_links` the chains of these labels start."""
        return ((labels >> 32 & _LOW_BITS) * self._buckets >> 32) + self._capacity

    def _walk(self, heads: _Numbers) -> tuple[_Numbers, _Numbers, _Numbers]:
        """The slots in these chains, the links that lead to them, and the positions of their heads."""
        before, chains, steps = heads, np.arange(len(heads), dtype=np.int64), []
        while len(before) > _FEW_CHAINS:
            slots = self._links.take(before).astype(np.int64)
            going = (slots != _END).nonzero()[0]
            steps.append((slots.take(going), before.take(going), chains.take(going)))
            before, _, chains = steps[-1]
        # A round of array calls for each step of one long chain would cost a hundred times as much.
        links, rest = self._links.data, []
        for start, chain in zip(before.tolist(), chains.tolist(), strict=True):
            link = start
            while (slot := links[link]) != _END:
                rest += [slot, link, chain]
                link = slot
        slots, before, chains = map(
            np.concatenate, zip(*steps, np.array(rest, np.int64).reshape(-1, 3).T, strict=True)
        )
        return slots, before, chains

    def _link(self, slots: _Numbers) -> None:
        """Puts each slot at the head of its chain."""
        heads = self._heads(self._labels(slots))
        self._links[slots] = self._links.take(heads)
        self._links[heads] = slots
        # Of slots that share a chain only one has got in, and only the others need sorting.
        pairs = np.sort((heads << 32 | slots).compress(self._links.take(heads) != slots))
        heads, slots = pairs >> 32, pairs & _LOW_BITS
        following = self._links.take(heads)
        shared = (heads[1:] == heads[:-1]).nonzero()[0]
        following[shared] = slots[shared + 1]
        self._links[slots] = following
        leading = firsts(heads).nonzero()[0]
        self._links[heads.take(leading)] = slots.take(leading)

    def _release(self, slots: _Numbers, before: _Numbers) -> None:
        """Frees slots that have been marked vacant, given the links that lead to them."""
        while len(before):  # each round halves the stretches of vacant slots
            self._links[before] = after = self._links.take(self._links.take(before))
            before = before.compress((after != _END) & (self._columns[TIME].take(after) == _VACANT))
        slots = _sort_places(slots)
        blocks = slots // _BLOCK
        blocks = blocks.compress(firsts(blocks))
        self._oldest[blocks] = self._block_times(blocks).min(axis=1)
        self._free += slots.astype(np.int32).tobytes()
        self._size -= len(slots)

    def _fit(self, size: int) -> None:
        """Makes room for this many rows. To shrink, it moves those held to the first slots."""
        capacity = (int(size * _HEADROOM) // _BLOCK + 1) * _BLOCK
        keeps_chains = self._capacity < capacity and size < _MOST_LOAD * self._buckets
        if keeps_chains:
            spare = np.empty(capacity - self._capacity, np.int32)
            self._links = np.concatenate(
                [self._links[: self._capacity], spare, self._links[self._capacity :]]
            )
            used, kept = self._capacity, np.ones(self._capacity, np.bool_)
        else:
            self._links, self._free = np.empty(0, np.int32), bytearray()  # freed before a column is copied
            used, kept = self._size, self._columns[TIME] != _VACANT
        for at, column in enumerate(self._columns):
            self._columns[at] = _copy(column, kept, capacity)
        del column, kept
        self._capacity = capacity
        self._columns[TIME][used:] = _VACANT
        self._oldest = self._columns[TIME].reshape(-1, _BLOCK).min(axis=1)
        self._free += np.arange(used, capacity, dtype=np.int32).data
        if not keeps_chains:
            self._buckets = int(2 * size / _MOST_LOAD) + 1
            self._links = np.empty(capacity + self._buckets, np.int32)
            self._links[capacity:] = _END
            for chunk in _chunks(used):
                self._link(np.arange(chunk.start, chunk.stop))


def _copy(column: _Numbers, kept: NDArray[np.bool_], capacity: int) -> _Numbers:
    copy, filled = np.empty(capacity, np.int64), 0
    for chunk in _chunks(len(column)):
        values = column[chunk][kept[chunk]]
        copy[filled : filled + len(values)] = values
        filled += len(values)
    return copy


def _chunks(count: int) -> Iterator[slice]:
    """Working on so many at a time keeps the temporary arrays small."""
    return (slice(start, min(start + _CHUNK, count)) for start in range(0, count, _CHUNK))


def firsts(ordered: _Numbers) -> NDArray[np.bool_]:
    """Whether each number differs from the one before."""
    is_first = np.ones(len(ordered), np.bool_)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return is_first


def _sort_places(places: _Numbers) -> _Numbers:
    """Places in `_links` fit in 32 bits, which sort much faster."""
    return np.sort(places.astype(np.uint32)).astype(np.int64)


def _mix(highs: _Numbers, stretches: _Numbers) -> _Numbers:
    """A stretch is four lifetimes long."""
    return (highs + stretches * SCATTER) & _PREFIX_BITS

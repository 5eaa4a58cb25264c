"""The second half of the layout by time: one shard's keys of one bucket of event time. See gate.py.

A bucket is a small directory, and a bag for each of its *pages*. A page holds a range of *places*: times,
and within one time, hashes. So a record needs one page, of a bounded size, however the times are spread.
Traffic in order of time fills a page and starts the next, and no row is written twice. Any other page that
gets too full is cut in half.
"""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER, show_duration
from dedup_transforms.core.rules.first import FirstLedger
from dedup_transforms.core.rules.ledger import row_width, rows_from_bytes, rows_to_bytes
from dedup_transforms.core.rules.rules import LATE, UNIQUE, Rules, is_late
from dedup_transforms.core.rules.table import HIGH, LOW, SCATTER, TIME, Rows
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.by_time.page_cache import PageCache
from dedup_transforms.core.shard.effects import Append, Clear, Count, Effect, Emit, SetTimers, Warn
from dedup_transforms.core.shard.messages import BucketPack, Reports, encode

_FORMAT: Final = 1
_HASH_BITS: Final = 32
_COLUMNS: Final = [("high", "<i8"), ("low", "<i8"), ("offset", "<u4"), ("digest", "<i8")]
# Small pages make an old retry cheap. Once a bucket has used this many bags, pages grow up to 16 MB instead.
_SMALL_PAGES: Final = 20
_LARGE_PAGE_ROWS: Final = 500_000
_NEARLY_FULL: Final = 0.9


class _Page(msgspec.Struct, array_like=True):
    first_place: int
    bag: int
    size: int = 0
    token: int = 0
    """Names its present content, for the cache."""


class _Directory(msgspec.Struct, array_like=True):
    """It is stored: see docs/internals/formats.md. The gate has checked the settings and the span."""

    format: int
    pages: list[_Page]
    """In order of place."""
    is_released: bool = False


_decode_directory: Final = msgspec.msgpack.Decoder(_Directory).decode
_decode_key: Final = msgspec.msgpack.Decoder(tuple[int, int]).decode


@dataclass(frozen=True)
class BucketState:
    """A bucket as its runner holds it."""

    key: bytes
    directory: bytes | None
    read_bag: Callable[[str], Iterable[bytes]]
    cache: PageCache


@dataclass(frozen=True)
class BucketKeeper:
    rules: Rules
    reports: Reports = Reports()
    small_page_rows: int = 66_000

    def receive(self, state: BucketState, pack: BucketPack) -> list[Effect]:
        directory = _decode_directory(state.directory) if state.directory else None
        if pack.drop_at is not None:
            if directory is None:
                return []
            directory.is_released = True
            return [*_save(directory), SetTimers({names.RELEASE_TAG: pack.drop_at})]

        pages = _Pages(self, state, directory or _Directory(_FORMAT, [_Page(0, 0)]))
        rows = rows_from_bytes(pack.rows, self.rules)
        verdicts = np.full(len(rows), LATE, np.uint8)
        on_time = np.flatnonzero(~is_late(rows[:, TIME], pack.horizon, NEVER))
        ledger = FirstLedger(Rules(compares=self.rules.compares))
        for page, chosen in pages.split(rows[on_time]):
            own, held = rows[on_time[chosen]], pages.read(page)
            found = ledger.judge_against(_with_time_in_key(_near(held, own)), _with_time_in_key(own))
            verdicts[on_time[chosen]] = found
            if len(added := own[found == UNIQUE]):
                pages.add(page, held, added)
                pages.effects.append(Count("keys_held", len(added)))
        effects = pages.effects + (_save(pages.directory) if pages.effects else [])
        if pack.items:
            held_times = rows[:, TIME].tolist() if self.reports.held_times else None
            changes = rows_to_bytes(rows[verdicts == UNIQUE]) if self.reports.changes else b""
            effects.append(Emit(verdicts.tobytes(), pack.items, held_times, changes))
        return effects

    def drop(self, state: BucketState) -> list[Effect]:
        directory = _decode_directory(state.directory) if state.directory else None
        if directory is None or not directory.is_released:  # FnApiRunner can hand a step another's timers
            return []
        for page in directory.pages:
            state.cache.discard(page.token)
        size = sum(page.size for page in directory.pages)
        bags = [names.DIRECTORY_STATE, *(names.SPARE_BAGS[page.bag] for page in directory.pages)]
        return [*map(Clear, bags), Count("keys_held", -size), Count("keys_forgotten", size)]


@dataclass
class _Pages:
    """A bucket during one step: the directory as it will be saved, and the effects so far."""

    keeper: BucketKeeper
    state: BucketState
    directory: _Directory
    effects: list[Effect] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._shard, self._start = _decode_key(self.state.key)
        self._stored_row = np.dtype(_COLUMNS[: row_width(self.keeper.rules)])

    def split(self, rows: Rows) -> list[tuple[_Page, NDArray[np.intp]]]:
        pages = self.directory.pages
        if len(pages) == 1 and len(rows):
            return [(pages[0], np.arange(len(rows)))]
        owners = np.searchsorted([page.first_place for page in pages], self._places(rows), "right") - 1
        return [(pages[owner], np.flatnonzero(owners == owner)) for owner in np.unique(owners).tolist()]

    def read(self, page: _Page) -> Rows:
        rows = self.state.cache.get(page.token)
        if rows is None:
            parts = self.state.read_bag(names.SPARE_BAGS[page.bag]) if page.size else ()
            stored = np.frombuffer(b"".join(parts), self._stored_row)
            rows = np.column_stack([stored[name] for name in self._stored_row.names or ()])
            rows[:, TIME] += self._start
            if page.size:
                self.state.cache.keep_read(page.token, rows)
        return rows

    def add(self, page: _Page, held: Rows, new: Rows) -> None:
        self.state.cache.discard(page.token)
        rows = np.concatenate([held, new])
        cut = self._cut(page, held, rows)
        if cut is None:
            self._append(page, new)
            page.size, page.token = len(rows), secrets.randbits(63) + 1
            self.state.cache.keep_written(page.token, rows)
            return
        pages = self.directory.pages
        upper = _Page(cut, len(pages))
        pages.insert(pages.index(page) + 1, upper)
        if (self._places(held) >= cut).any():
            self.effects.append(Clear(names.SPARE_BAGS[page.bag]))
            held, new = held[:0], rows
        is_above = self._places(new) >= cut
        self.add(page, held, new[~is_above])
        self.add(upper, held[:0], new[is_above])

    def _cut(self, page: _Page, held: Rows, rows: Rows) -> int | None:
        """The place at which a new page should start, if one should."""
        pages = self.directory.pages
        most = self.keeper.small_page_rows if len(pages) < _SMALL_PAGES else _LARGE_PAGE_ROWS
        if len(rows) < _NEARLY_FULL * most:
            return None
        if len(pages) == len(names.SPARE_BAGS):
            self.effects.append(self._nearly_full())
            return None
        if len(held) and page is pages[-1] and (newest := int(held[:, TIME].max())) < rows[:, TIME].max():
            return (newest + 1 - self._start) << _HASH_BITS
        if len(rows) <= most:
            return None
        places = np.sort(self._places(rows))
        middle = int(places[len(places) // 2])
        return middle if middle > places[0] else None

    def _append(self, page: _Page, rows: Rows) -> None:
        if len(rows):
            stored = np.empty(len(rows), self._stored_row)
            for at, name in enumerate(self._stored_row.names or ()):
                stored[name] = rows[:, at] - self._start * (at == TIME)
            self.effects.append(Append(names.SPARE_BAGS[page.bag], stored.tobytes()))

    def _places(self, rows: Rows) -> NDArray[np.int64]:
        """The hash's lowest bits chose the shard, so its highest are used."""
        hashes = (rows[:, LOW] >> _HASH_BITS) & (2**_HASH_BITS - 1)
        places: NDArray[np.int64] = (rows[:, TIME] - self._start) << _HASH_BITS | hashes
        return places

    def _nearly_full(self) -> Warn:
        return Warn(
            "full",
            f"Shard {self._shard} is near or past the most keys that it can be sure to read back from one"
            f" stretch of {show_duration(self.keeper.rules.bucket)} of event time: 10 to 20 million."
            " Beyond that they come in messages of over 16 MB, which a runner may fail to send. Start the job"
            " with more shards.",
        )


def _save(directory: _Directory) -> list[Effect]:
    return [Clear(names.DIRECTORY_STATE), Append(names.DIRECTORY_STATE, encode(directory))]


def _with_time_in_key(rows: Rows) -> Rows:
    """So that the default rules, which a ledger applies fastest, match only records of one time."""
    rows = rows.copy()
    rows[:, HIGH] ^= rows[:, TIME] * SCATTER
    return rows


def _near(held: Rows, records: Rows) -> Rows:
    """The few of a page's rows that these records could match."""
    times, wanted = held[:, TIME], np.sort(records[:, HIGH])
    held = held[(times >= records[:, TIME].min()) & (times <= records[:, TIME].max())]
    near: Rows = held[wanted.take(wanted.searchsorted(held[:, HIGH]), mode="clip") == held[:, HIGH]]
    return near

"""A worker's copies of the pages of buckets. Its size is fixed, whatever the keys held."""

import threading
from typing import Final

from cachetools import Cache, LRUCache, TTLCache

from dedup_transforms.core.rules.table import Rows

_WRITTEN_BYTES: Final = 128 << 20
_READ_BYTES: Final = 32 << 20
_BYTES_PER_PAGE: Final = 512
_IN_USE_SECONDS: Final = 5


class PageCache:
    """A token names a page's content, and is new at every change, so no copy is ever stale.

    Pages that were only read have their own room, so that a burst of old retries evicts none that is in use.
    A page that is no longer written to leaves, or traffic in order of time would fill the room with them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._written: Cache[int, Rows] = TTLCache(_WRITTEN_BYTES, _IN_USE_SECONDS, getsizeof=_size)
        self._read: Cache[int, Rows] = LRUCache(_READ_BYTES, _size)

    def get(self, token: int) -> Rows | None:
        with self._lock:
            return self._written.get(token, self._read.get(token))

    def keep_written(self, token: int, rows: Rows) -> None:
        self._keep(self._written, token, rows)

    def keep_read(self, token: int, rows: Rows) -> None:
        self._keep(self._read, token, rows)

    def discard(self, token: int) -> None:
        with self._lock:
            self._written.pop(token, None)
            self._read.pop(token, None)

    def _keep(self, room: "Cache[int, Rows]", token: int, rows: Rows) -> None:
        if _size(rows) <= room.maxsize:
            with self._lock:
                room[token] = rows


def _size(rows: Rows) -> int:
    return rows.nbytes + _BYTES_PER_PAGE

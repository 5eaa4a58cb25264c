"""The worker's copies of its shards' bags. A runner fetches a whole bag to read it, so reads are rare."""

import os
import threading
from functools import cache
from typing import Final
from uuid import uuid4

from cachetools import LRUCache

from dedup_transforms.core.shard.state import CachedState
from dedup_transforms.log import warn

SIZE_VARIABLE: Final = "DEDUP_TRANSFORMS_CACHE_MB"
_EMPTY_COPY_BYTES: Final = 4096


class StateCache:
    """Holds copies under the tokens that their shards keep in state.

    A token is a name for the shard and a random part that is new at every change. A copy is taken out
    while it is changed, so a bundle that fails, or a restored checkpoint, finds no copy under its token and
    reloads.
    """

    def __init__(self, megabytes: int) -> None:
        self._lock = threading.Lock()
        self._by_shard: LRUCache[str, tuple[str, CachedState]] = LRUCache(megabytes << 20, _size)

    def take(self, token: str) -> CachedState | None:
        with self._lock:
            held_token, copy = self._by_shard.pop(token.partition("/")[0], ("", None))
        return copy if held_token == token else None

    def put(self, old_token: str, copy: CachedState) -> str:
        """Returns the new token."""
        name = old_token.partition("/")[0] or uuid4().hex
        token, held = f"{name}/{uuid4().hex}", self._by_shard
        with self._lock:
            held.pop(name, None)
            if held.currsize + (size := _size((token, copy))) > held.maxsize:
                warn(
                    "cache",
                    "The remembered keys don't fit in this worker's cache of %d MB, so they are read again"
                    ' from state. Results stay right, but slow. Raise %s, or use layout="by_time".',
                    held.maxsize / 2**20,
                    SIZE_VARIABLE,
                )
            if size <= held.maxsize:
                held[name] = token, copy
        return token


def _size(entry: tuple[str, CachedState]) -> int:
    return entry[1].nbytes + _EMPTY_COPY_BYTES


def worker_cache() -> StateCache:
    return _cache_of(os.environ.get(SIZE_VARIABLE, "1024"))


@cache
def _cache_of(megabytes: str) -> StateCache:
    if not megabytes.isdecimal():
        raise ValueError(f"{SIZE_VARIABLE} must be a whole number of megabytes, not {megabytes!r}")
    return StateCache(int(megabytes))

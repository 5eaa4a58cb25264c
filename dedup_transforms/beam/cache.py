"""The worker's copies of its shards' ledgers. A runner fetches a whole bag to read it, so reads are rare."""

import os
import threading
from collections import OrderedDict
from typing import Final
from uuid import uuid4

from dedup_transforms.beam.reporting import warn
from dedup_transforms.core.ledger import Ledger

SIZE_VARIABLE: Final = "DEDUP_TRANSFORMS_CACHE_MB"
_DEFAULT_MEGABYTES: Final = "1024"
_EMPTY_LEDGER_BYTES: Final = 4096


class LedgerCache:
    """Holds ledgers under the tokens that their shards keep in state.

    A token is a name for the shard and a random part that is new at every change. A ledger is taken out
    while it is changed, so a bundle that fails, or a restored checkpoint, finds no copy under its token and
    reloads.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, tuple[str, Ledger, int]] = OrderedDict()
        self._bytes = 0

    def take(self, token: str) -> Ledger | None:
        with self._lock:
            return self._remove(token)

    def put(self, old_token: str, ledger: Ledger) -> str:
        """Returns the new token."""
        name = _shard_name(old_token) or uuid4().hex
        token = f"{name}/{uuid4().hex}"
        size = ledger.nbytes + _EMPTY_LEDGER_BYTES
        limit = capacity()
        with self._lock:
            self._remove(token)
            self._entries[name] = (token, ledger, size)
            self._bytes += size
            while self._bytes > limit:
                self._bytes -= self._entries.popitem(last=False)[1][2]
                warn(
                    "cache",
                    "The remembered keys don't fit in this worker's cache of %d MB, so they are read again"
                    ' from state. Results stay right, but slow. Raise %s, or use layout="per_key".',
                    limit >> 20,
                    SIZE_VARIABLE,
                )
        return token

    def _remove(self, token: str) -> Ledger | None:
        held_token, ledger, size = self._entries.pop(_shard_name(token), ("", None, 0))
        self._bytes -= size
        return ledger if held_token == token else None


def capacity() -> int:
    megabytes = os.environ.get(SIZE_VARIABLE, _DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise ValueError(f"{SIZE_VARIABLE} must be a whole number of megabytes, not {megabytes!r}")
    return int(megabytes) << 20


def _shard_name(token: str) -> str:
    return token.partition("/")[0]


LEDGERS: Final = LedgerCache()

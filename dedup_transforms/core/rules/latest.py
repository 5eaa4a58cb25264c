"""The rule that keeps each key's latest version, applied a pack of fingerprinted records at a time.

A key that is remembered has one *entry*: the latest time of its on-time records, its highest version, and
the digest of the first payload that had that version. The time is a mark, and is forgotten as one (rules.py).
So an older version that comes after its key was forgotten is late, unless it has a later time.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, islice, repeat
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.ledger import Judgement, Ledger, Times, Verdicts, make_rows
from dedup_transforms.core.rules.rules import CONFLICTS, DUPLICATES, LATE, SUPERSEDED, UNIQUE, Rules, is_late
from dedup_transforms.core.rules.table import DIGEST, TIME, MarkTable, Rows, prefixes

LATEST_FORMAT: Final = 1

Entry = tuple[bytes, int, int, bytes]
"""A key's fingerprint, a time, a digest (0 if payloads aren't compared) and an encoded version."""

encode_entries: Final = msgspec.msgpack.encode
decode_entries: Final = msgspec.msgpack.Decoder(list[Entry]).decode

_ROW: Final = struct.Struct("=16sqq32p")
_ROW_WIDTH: Final = _ROW.size // 8
_LENGTH_AT: Final = 32
_MOST_IN_ROW: Final = 31
_LONG_OVERHEAD_BYTES: Final = 150
_MOST_ENCODED_BYTES: Final = 42
"""Of an entry, besides its version."""
_CHUNK: Final = 1 << 16


def make_entries(rows: Rows, versions: Sequence[bytes]) -> list[Entry]:
    fingerprints = np.ascontiguousarray(rows[:, :TIME], "<i8").view("V16").ravel().tolist()
    digests = rows[:, DIGEST].tolist() if rows.shape[1] > DIGEST else [0] * len(rows)
    return list(zip(fingerprints, rows[:, TIME].tolist(), digests, versions, strict=True))


class LatestLedger(Ledger):
    """Its changes are arrays of entries. UNIQUE stands for latest. There is no lifetime or cap."""

    def __init__(self, rules: Rules) -> None:
        assert (rules.lifetime, rules.max_keys) == (None, None)
        super().__init__(rules, MarkTable(_ROW_WIDTH))
        self._long: dict[bytes, bytes] = {}
        """The versions that a row has no room for."""
        self._long_bytes = self._short_bytes = 0

    @property
    def nbytes(self) -> int:
        return self._table.nbytes + self._long_bytes + _LONG_OVERHEAD_BYTES * len(self._long)

    @property
    def most_encoded_bytes(self) -> int:
        return _MOST_ENCODED_BYTES * len(self) + self._short_bytes + self._long_bytes

    def parts(self) -> Iterator[bytes]:
        return (encode_entries(self._read(rows)) for rows in self._table.parts())

    def encode(self, rows: Rows, versions: Sequence[bytes] = ()) -> bytes:
        return encode_entries(make_entries(rows, versions))

    def decode(self, changes: bytes) -> tuple[Rows, Sequence[bytes]]:
        keys, times, digests, versions = list(zip(*decode_entries(changes), strict=True)) or [()] * 4
        return make_rows(b"".join(keys), times, digests if self.rules.compares else None), versions

    def judge(
        self, rows: Rows, horizons: int | Times, versions: Sequence[bytes] = (), explains: bool = False
    ) -> Judgement:
        verdicts = np.full(len(rows), LATE, np.uint8)
        held_times = np.zeros(len(rows), np.int64) if explains else None
        if not len(rows):
            return Judgement(verdicts, b"", held_times)
        horizons = np.broadcast_to(np.asarray(horizons, np.int64), len(rows))
        self.forget(int(horizons[0]))
        on_time = np.flatnonzero(~is_late(rows[:, TIME], horizons, self.floor))
        if len(on_time) < len(rows):
            rows, versions = rows[on_time], [versions[at] for at in on_time.tolist()]
        # Most keys are neither held nor repeated, and their records need no turn of their own.
        labels, owners, counts = np.unique(prefixes(rows), return_inverse=True, return_counts=True)
        borrowed, lengths = self._table.take_matching(labels), np.fromiter(map(len, versions), np.intp)
        counts[labels.searchsorted(prefixes(borrowed))] += 1
        is_new = (counts[owners] == 1) & (lengths <= _MOST_IN_ROW)
        entries, turns = make_entries(rows, versions), on_time[~is_new]
        self._hold_new(rows[is_new], list(compress(versions, is_new.tolist())), lengths[is_new])
        verdicts[on_time] = UNIQUE
        verdicts[turns], changes, met = self._take_in(
            compress(entries, (~is_new).tolist()), horizons[turns].tolist(), borrowed
        )
        changes += compress(entries, is_new.tolist())
        if held_times is not None:
            held_times[on_time], held_times[turns] = NEVER, met
        if horizons[-1] > horizons[0]:
            self.forget(int(horizons[-1]))
        return Judgement(verdicts, encode_entries(changes) if changes else b"", held_times)

    def apply(self, changes: Iterable[bytes], floor: int = NEVER) -> None:
        """An entry from before its key was forgotten is below the floor. Of the rest, the highest counts."""
        self.forget(floor)
        self.floor = max(self.floor, floor)
        entries = chain.from_iterable(map(decode_entries, filter(None, changes)))
        current = (entry for entry in entries if entry[1] >= self.floor)
        while chunk := list(islice(current, _CHUNK)):
            keys = np.frombuffer(b"".join([entry[0] for entry in chunk]), np.int64).reshape(-1, TIME)
            self._take_in(chunk, repeat(NEVER), self._table.take_matching(np.unique(prefixes(keys))))

    def _take_in(
        self, records: Iterable[Entry], horizons: Iterable[int], borrowed: Rows
    ) -> tuple[Verdicts, list[Entry], list[int]]:
        held = {entry[0]: entry for entry in self._read(borrowed)}
        self._release(borrowed)
        verdicts, changed, met = bytearray(), {}, []
        for record, horizon in zip(records, horizons, strict=False):
            key, time, digest, version = record
            if (entry := held.get(key)) is not None and entry[1] < horizon:
                self.floor = self.rules.floor_above(entry[1], self.floor)
                self.forgotten += 1
                entry = None
            met.append(entry[1] if entry else NEVER)
            if entry is None:
                verdicts.append(UNIQUE)
                held[key] = changed[key] = record
            elif version > entry[3]:
                verdicts.append(UNIQUE)
                held[key] = changed[key] = (key, max(time, entry[1]), digest, version)
            else:
                is_repeat = entry[2] in (digest, 0)  # 0: it was stored when payloads were not compared
                verdicts.append(SUPERSEDED if version < entry[3] else DUPLICATES if is_repeat else CONFLICTS)
                if time > entry[1]:
                    held[key] = changed[key] = (key, time, entry[2], entry[3])
        self._hold(held.values())
        return np.frombuffer(verdicts, np.uint8), list(changed.values()), met

    def _hold_new(self, rows: Rows, versions: list[bytes], lengths: NDArray[np.intp]) -> None:
        """As `_hold`, for short versions."""
        packed = np.zeros((len(rows), _ROW_WIDTH), np.int64)
        packed[:, : rows.shape[1]] = rows
        tails = packed.view(np.uint8)[:, _LENGTH_AT:]
        tails[:, 0] = lengths
        tails[:, 1:] = np.array(versions, f"S{_MOST_IN_ROW}").view(np.uint8).reshape(-1, _MOST_IN_ROW)
        self._short_bytes += int(lengths.sum())
        self._table.add(packed)

    def _hold(self, entries: Iterable[Entry]) -> None:
        rows = bytearray()
        for key, time, digest, version in entries:
            if is_long := len(version) > _MOST_IN_ROW:
                self._long[key] = version
                self._long_bytes += len(version)
            rows += _ROW.pack(key, time, digest, b"" if is_long else version)
        self._short_bytes += sum(rows[_LENGTH_AT :: _ROW.size])
        self._table.add(np.frombuffer(rows, np.int64).reshape(-1, _ROW_WIDTH))

    def _read(self, rows: Rows) -> list[Entry]:
        entries: list[Entry] = list(_ROW.iter_unpack(rows.tobytes()))
        if self._long:
            return [(*entry[:3], self._long.get(entry[0], entry[3])) for entry in entries]
        return entries

    def _release(self, rows: Rows) -> None:
        self._short_bytes -= sum(rows.tobytes()[_LENGTH_AT :: _ROW.size])
        if self._long:
            for key, *_ in _ROW.iter_unpack(rows.tobytes()):
                self._long_bytes -= len(self._long.pop(key, b""))

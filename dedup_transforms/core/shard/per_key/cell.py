"""The per-key layout's second half: each key has one cell, and one timer that empties it. See gate.py."""

from dataclasses import dataclass
from functools import partial
from typing import Final

import msgspec

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.keys import fingerprint
from dedup_transforms.core.rules.ledger import make_rows, rows_to_bytes
from dedup_transforms.core.rules.rules import UNIQUE, Mark, Rules
from dedup_transforms.core.rules.seen import SeenSet
from dedup_transforms.core.shard.effects import Append, Clear, Count, Effect, Emit, SetTimers
from dedup_transforms.core.shard.ladder import Ladder
from dedup_transforms.core.shard.messages import FINGERPRINTED, KeyPack, Reports, encode
from dedup_transforms.core.shard.names import CELL_STATE, RELEASE_TAG

_CELL_FORMAT: Final = 1


class _Cell(msgspec.Struct, array_like=True):
    """A key's state. The gate has checked its format. It is stored: see docs/internals/formats.md."""

    format: int
    floor: int
    marks: list[Mark]
    pinned_until: int = NEVER


_decode_cell: Final = msgspec.msgpack.Decoder(_Cell).decode


@dataclass(frozen=True)
class CellKeeper:
    """`ladder` is None for bounded input, where no key is forgotten."""

    rules: Rules
    ladder: Ladder | None
    reports: Reports = Reports()

    def receive(self, stored: list[bytes], records: KeyPack, key: bytes = b"") -> list[Effect]:
        cell = _open(stored)
        seen = SeenSet(self.rules, cell.floor, [(None, mark) for mark in cell.marks])
        if records.marks:
            seen.forget(records.horizon)
        judge = (
            partial(seen.judge, horizon=records.horizon)
            if records.items
            else partial(seen.take_in, is_mark=True)
        )
        verdicts, held_times = bytearray(), []
        for time, digest in records.marks:
            if self.reports.held_times:
                held_times.append(seen.held_time(None, time, digest))
            verdicts.append(judge(None, time, digest=digest))
        marks = [mark for _, mark in seen]
        pinned_until = max(cell.pinned_until, records.pinned_until)
        if not records.marks and records.horizon >= pinned_until:
            pinned_until = NEVER

        effects: list[Effect] = [Clear(CELL_STATE)] if stored else []
        if (marks, pinned_until) == (cell.marks, cell.pinned_until):
            effects = []
        elif pinned_until != NEVER:
            effects.append(Append(CELL_STATE, encode((_CELL_FORMAT, seen.floor, marks, pinned_until))))
        else:
            effects.append(Append(CELL_STATE, encode((_CELL_FORMAT, seen.floor, marks))))
            if self.ladder:
                effects.append(SetTimers({RELEASE_TAG: self._release_time(marks, self.ladder)}))
        if verdicts:
            effects += _counts(len(marks) - len(cell.marks), seen.forgotten)
        if records.items:
            changes = self._changes(key, records, verdicts, {*marks} - {*cell.marks})
            effects.append(Emit(bytes(verdicts), records.items, held_times or None, changes))
        return effects

    def release(self, stored: list[bytes], fired: int) -> list[Effect]:
        cell = _open(stored)
        if not cell.marks or cell.pinned_until != NEVER or self.ladder is None:
            return []
        due = self._release_time(cell.marks, self.ladder)
        if fired < due:  # allowed_lateness was raised, or the key was seen again as this timer fired
            return [SetTimers({RELEASE_TAG: due})]
        return [Clear(CELL_STATE), *_counts(-len(cell.marks), len(cell.marks))]

    def _changes(self, key: bytes, records: KeyPack, verdicts: bytearray, added: set[Mark]) -> bytes:
        """As a ledger's would be."""
        if not self.reports.changes:
            return b""
        marks = sorted(
            added | {mark for mark, own in zip(records.marks, verdicts, strict=True) if own == UNIQUE}
        )
        digests = [digest for _, digest in marks] if self.rules.compares else None
        own = key[1:] if key.startswith(FINGERPRINTED) else fingerprint(key)
        return rows_to_bytes(make_rows(own * len(marks), [time for time, _ in marks], digests))

    def _release_time(self, marks: list[Mark], ladder: Ladder) -> int:
        return ladder.release_time(marks[-1][0] + self.rules.span, self.rules.lateness)


def _open(stored: list[bytes]) -> _Cell:
    return _decode_cell(stored[0]) if stored else _Cell(_CELL_FORMAT, NEVER, [])


def _counts(held: int, forgotten: int) -> list[Effect]:
    return [Count("keys_held", held), Count("keys_forgotten", forgotten)]

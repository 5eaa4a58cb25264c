"""The statements of a table in which a key's highest version stays.

The side table has each key's stamp, also once its row is deleted: its version, then a zero byte and two
digests, so that a stamp is below a version only if its own version is. Offering a stamp locks the key until
the commit, so writers of one key take turns.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from dedup_transforms.core.errors import brief
from dedup_transforms.core.records.fields import MISSING
from dedup_transforms.core.records.versions import encode_part
from dedup_transforms.sql.database import Values, quoted
from dedup_transforms.sql.inserts import Inserts, Misfit, key_hash, listed
from dedup_transforms.sql.rows import Gap, SinkRow
from dedup_transforms.sql.unavailable import MARK, copy_part

_TEXT_VERSION: Final = encode_part("text")[:1]
_NO_STAMP: Final = bytes(17)
_IS_HIGHER: Final = f"held.version < substr(excluded.version, 1, length(excluded.version) - {len(_NO_STAMP)})"
_AGES: Final = b"a"
"""After a key's hash, it names the side table's row for the ages of that key's gaps."""


class _Undo(Exception):
    pass


@dataclass
class _Held:
    """A stored row, as changes with gaps patch it."""

    stamp: bytes
    ages: dict[Gap, bytes]
    """For each gap of the highest version, the stamp of the change that gave its value."""
    values: dict[str, Any] = field(default_factory=dict)
    """By column, with MISSING for what stays unread as it is. It is empty if there is no row."""
    is_changed: bool = False

    def advance(self, row: SinkRow, values: dict[str, Any]) -> None:
        """Raises LookupError, and changes nothing, if a gap can't be filled."""
        for name, path in row.gaps:
            values[name] = copy_part(self.values[name], values[name], path)
        self.ages = {gap: self.ages.get(gap, self.stamp) for gap in row.gaps}
        self.stamp, self.values, self.is_changed = row.stamp, {} if row.is_delete else values, True

    def catch_up(self, row: SinkRow, values: dict[str, Any]) -> None:
        """A change that was overtaken may still have the newest value for a gap."""
        for (name, path), age in self.ages.items():
            if age < row.version and (name, path) not in row.gaps and not row.is_delete:
                with suppress(LookupError):
                    self.values[name] = copy_part(values[name], self.values[name], path)
                    self.ages[name, path], self.is_changed = row.stamp, True


class Upserts(Inserts):
    def check(self) -> None:
        super().check()
        self.side.put([])
        if self._maker.delete_when is not None:
            self._delete([])
        for name in self._key:
            if name in self._slots and self._slots[name].merges_spellings:
                raise ValueError(
                    f"its key column {brief(name)} takes some different texts as one, so an older row could"
                    " win. Make it plain text, and spell keys one way with fold(), or give it the type UUID"
                )

    def open(self) -> None:
        super().open()
        self._refuse_if_emptied()

    def write(self, rows: Sequence[SinkRow]) -> dict[int, Exception]:
        keys = list(map(key_hash, rows))
        highest: dict[bytes, SinkRow] = {}
        for key, row in zip(keys, rows, strict=True):
            if key not in highest or row.version > highest[key].version:
                highest[key] = row
        # One order for all writers keeps them from deadlocking. A row with gaps only locks its key.
        offers = [
            (key, _NO_STAMP, True) if row.gaps else (key, row.stamp, row.is_delete)
            for key, row in sorted(highest.items())
        ]
        with self._transaction():
            won = {key: highest[key] for key in self.side.put(offers, _IS_HIGHER) if not highest[key].gaps}
            others = {n: (key, rows[n]) for n, key in enumerate(keys) if won.get(key) is not rows[n]}
            failed, patched = self._settle(others, won) if others else ({}, {})
            # Deletes go first, to free what a user's other unique columns may need.
            deleted = [self._values(key, row) for key, row in won.items() if row.is_delete]
            deleted += [
                self._values(key, row)
                for key, row in highest.items()
                if key in patched and not patched[key].values
            ]
            if deleted:
                self._delete(deleted)
            self._patch(patched)
            if kept := [self._values(key, row) for key, row in won.items() if not row.is_delete]:
                self._insert(kept, self._on_conflict())
            if not won:
                self.database.confirm()
        return failed

    def is_unavoidable(self, refusal: Exception, row: SinkRow) -> bool:
        """What stops an update or a delete may lie in the row that is there, so only an insert is judged."""
        if row.is_delete or row.gaps:
            return False
        try:
            with self.database.transaction():
                self._insert([self._values(key_hash(row), row)])
                raise _Undo
        except Exception as error:
            if isinstance(error, _Undo | ValueError):
                return False
            if not self.database.is_refusal(error):
                raise
            return super().is_unavoidable(error, row)

    def _on_conflict(self) -> str:
        updates = [f"{quoted(n)} = excluded.{quoted(n)}" for n in self._filled if n not in self._key]
        return f"UPDATE SET {', '.join(updates)}" if updates else "NOTHING"

    def _refuse_if_emptied(self, new_rows: int = 0) -> None:
        live = f"SELECT 1 FROM {quoted(self.side.name)} WHERE NOT deleted LIMIT 1 OFFSET {new_rows:d}"
        is_emptied = (
            f"CASE WHEN EXISTS (SELECT 1 FROM {quoted(self.name)}) THEN 1 = 0 ELSE EXISTS ({live}) END"
        )
        if not self._has_policies and self.database.execute(f"SELECT 1 WHERE {is_emptied}"):
            raise ValueError(
                "it was emptied or dropped, and its versions would keep its rows from being written again."
                f" Restore it, or forget them: DELETE FROM {quoted(self.side.name)} WHERE NOT deleted"
            )

    def _settle(
        self, others: Mapping[int, tuple[bytes, SinkRow]], won: Mapping[bytes, SinkRow]
    ) -> tuple[dict[int, Exception], dict[bytes, _Held]]:
        """Judges the rows that haven't simply won. Returns those that fail, and the stored rows to patch."""
        held = self._read([(key, row) for key, row in others.values() if key not in won], won)
        failed: dict[int, Exception] = {}
        for index, (key, row) in sorted(others.items(), key=lambda item: item[1][1].version):
            stamp = won[key].stamp if key in won else held[key].stamp
            if stamp < row.version:
                try:
                    held[key].advance(row, self._named(key, row))
                except LookupError:
                    failed[index] = Misfit(
                        f"{brief(row.gaps[0][0])} has {MARK}, and the table has no earlier value to keep:"
                        " send the whole row first, or give the source table REPLICA IDENTITY FULL",
                        "unavailable_value",
                    )
            elif stamp.startswith(_TEXT_VERSION) and not self._maker.allows_text:
                failed[index] = Misfit(
                    "the key's stored version is text, which no number or time can replace. Give"
                    " text_versions=True (--text-versions), or delete the versions that start with the byte"
                    f" {_TEXT_VERSION[0]} from {brief(self.side.name)}",
                    "bad_version",
                )
            elif row.conflicts_with(stamp):
                failed[index] = Misfit(
                    "the table has this version of the key with other content: order by something that each"
                    " change raises, or ignore the fields that a resend changes",
                    "conflict",
                )
            elif key in held and held[key].ages:
                held[key].catch_up(row, self._named(key, row))
        return failed, {key: each for key, each in held.items() if each.is_changed}

    def _read(
        self, rows: Sequence[tuple[bytes, SinkRow]], won: Mapping[bytes, SinkRow]
    ) -> dict[bytes, _Held]:
        """What is stored for these rows' keys. Of the table itself, only what a gap could need is read."""
        if not (by_key := dict(rows)):
            return {}
        self._refuse_if_emptied(sum(not row.is_delete for row in won.values()))
        found = self.side.get([*by_key, *(key + _AGES for key in by_key)])
        held = {key: _Held(found[key], {}) for key in by_key}
        for key, each in held.items():
            if found.get(key + _AGES, b"").startswith(each.stamp):  # Otherwise a whole row has come since.
                ages = found[key + _AGES].removeprefix(each.stamp)
                each.ages = dict(msgspec.msgpack.decode(ages, type=list[tuple[Gap, bytes]]))
        if gaps := [(key, gap) for key, row in rows for gap in (*row.gaps, *held[key].ages)]:
            opened = list({name for _, (name, path) in gaps if path})
            named = {key: self._named(key, by_key[key]) for key, _ in gaps}
            own_keys = {key: {name: named[key][name] for name in self._key} for key in named}
            types = ["TEXT" if self._filled[n] is not bytes else self.database.TYPES[bytes] for n in opened]
            texts = "".join(map(", CAST(held.{} AS {})".format, map(quoted, opened), types))
            spare = min(set(map(str, range(len(self._key) + 1))) - set(self._key))  # A name for the hash
            start = f"SELECT given.{quoted(spare)}{texts} FROM {quoted(self.name)} AS held,"
            columns = {spare: bytes} | {name: self._filled[name] for name in self._key}
            asked = [(key, *own.values()) for key, own in own_keys.items()]
            for key, *values in self.database.fetch(start, f"WHERE {self._same_key()}", columns, asked):
                unread = dict.fromkeys(self._filled, MISSING)
                held[key].values = unread | own_keys[key] | dict(zip(opened, values, strict=True))
        return held

    def _patch(self, patched: Mapping[bytes, _Held]) -> None:
        by_columns: defaultdict[tuple[str, ...], list[Values]] = defaultdict(list)
        stamps = []
        for key, held in patched.items():
            known = {name: value for name, value in held.values.items() if value is not MISSING}
            by_columns[tuple(known)].append(tuple(known.values()))
            ages = held.stamp + msgspec.msgpack.encode(list(held.ages.items()))
            stamps += [(key, held.stamp, not held.values), (key + _AGES, ages, True)]
        for names, rows in by_columns.items():
            if len(names) == len(self._filled):
                self._insert(rows, self._on_conflict())
            elif updates := [f"{quoted(n)} = {self._selected([n])}" for n in names if n not in self._key]:
                self._check_fit(names, rows)
                start = f"UPDATE {quoted(self.name)} AS held SET {', '.join(updates)} FROM"
                columns = {name: self._filled[name] for name in names}
                changed = self.database.write(start, f"WHERE {self._same_key()}", columns, rows)
                if changed < len(rows) and self._has_policies:
                    raise Misfit("a row policy keeps the row from being updated")
        if stamps:
            self.side.put(stamps)

    def _named(self, key: bytes, row: SinkRow) -> dict[str, Any]:
        return dict(zip(self._filled, self._values(key, row), strict=True))

    def _same_key(self) -> str:
        return " AND ".join(f"held.{quoted(name)} = {self._selected([name])}" for name in self._key)

    def _delete(self, rows: Sequence[Values]) -> None:
        key, wanted = listed(self._key), self._selected(self._key)
        start = f"FROM {quoted(self.name)} WHERE ({key}) IN (SELECT {wanted} FROM"
        given = (")", self._filled, rows)
        removed = self.database.write(f"DELETE {start}", *given)
        # A policy that forbids a delete raises nothing, and the version would say that the row is gone.
        if removed < len(rows) and self._has_policies and self.database.fetch(f"SELECT 1 {start}", *given):
            raise Misfit("a row policy keeps the row from being deleted")

"""One key's story: an audit of its records alone."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from dedup_transforms.core.micros import LATEST, NEVER
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.client.batch import Offsets
from dedup_transforms.kafka.protocol import headers
from dedup_transforms.kafka.protocol.reading import read_records
from dedup_transforms.kafka.prove.audit.audit import FROM_OUTPUT, NO_KEY, RECOVERED, Audit, Mask
from dedup_transforms.kafka.prove.audit.checks import Way
from dedup_transforms.kafka.prove.audit.topics import Topics
from dedup_transforms.kafka.prove.scanner import NOWHERE, Chunk, Numbers
from dedup_transforms.kafka.prove.spool import Table


class Copy(NamedTuple):
    stamp: int
    spot: int
    time: int
    output: str
    out: int
    why: str


class Trace(Audit):
    """`keys` are all that the user's words can mean, encoded."""

    def __init__(self, topics: Topics, since: int, until: int, keys: Collection[bytes]) -> None:
        super().__init__(topics, since, until, is_whole=True)
        self._keys, self._piles = keys, 1
        self._headers: dict[int, dict[str, str]] = {}
        self.copies: list[Copy] = []

    def _read(self, starts: Offsets, ends: Offsets) -> Iterator[Chunk]:
        own = self._settings
        keys_alone = Settings(
            own.keys, parse=own.parse, edition=own.edition
        )  # a bad time mustn't hide a copy
        for chunk in super()._read(starts, ends):
            reading, chosen = (
                read_records(keys_alone, chunk.records, LATEST),
                np.zeros(len(chunk.spots), np.bool_),
            )
            chosen[reading.valid] = np.fromiter(map(self._keys.__contains__, reading.keys), np.bool_)
            if chosen.any():
                yield (chunk := chunk.take(chosen))
                for spot, found in zip(chunk.spots.tolist(), chunk.records.headers, strict=True):
                    self._headers[spot] = {
                        name: (text or b"").decode(errors="replace") for name, text in found or ()
                    }

    def _note(self, rows: Table, taken: Numbers, originals: Numbers, is_reached: Mask) -> None:
        paired = set(rows["out"][rows["ways"] & FROM_OUTPUT == 0].tolist())
        for at in np.flatnonzero(self._in_period(rows["stamp"])).tolist():
            stamp, spot, time, out, ways = (
                int(rows[name][at]) for name in ("stamp", "spot", "time", "out", "ways")
            )
            if ways & FROM_OUTPUT and out in paired:
                continue
            output, why = (
                str(Way(int(taken[at])).name).lower(),
                self._why(int(taken[at]), out, int(originals[at])),
            )
            if not is_reached[at] and (out == NOWHERE or not taken[at]):
                output, why = "pending", "the job has yet to reach it"
            elif not taken[at]:
                output = "none"
            elif ways & RECOVERED:
                why = f"recovered from {self._headers[out][headers.RECOVERED]}: {why}"
            self.copies.append(
                Copy(stamp, max(spot, NOWHERE), NEVER if ways & NO_KEY else time, output, out, why)
            )

    def _why(self, way: int, out: int, original: int) -> str:
        said, at = self._headers.get(out, {}), self._scanner.show(max(original, 0))
        horizon = f" of {said[headers.HORIZON]}" if headers.HORIZON in said else ""
        reasons: dict[int, str] = {
            Way.UNIQUE: "it was emitted",
            Way.DUPLICATES: f"it repeats {at}",
            Way.CONFLICTS: f"it differs from {at}",
            Way.SUPERSEDED: f"{at} has a higher version",
            Way.LATE: f"it missed the horizon{horizon}"
            if said
            else "it could have been late, and so discarded",
            Way.INVALID: said.get(headers.MESSAGE, "it can't be read, and was discarded"),
        }
        return reasons.get(way, "nothing accounts for it")

"""The per-key layout's first half: a gate decides what is late, and sends the rest to their keys (cell.py).

A key's state is gone after its timer, so the gate must call all its retries late by then. While the ladder
holds back the watermark that fires those timers (see `Ladder.release_time`), the floor need only follow it.

Otherwise that watermark could be anywhere, and a new timer might fire at once. So the gate *pins* the keys
that it lets through: they set no timer, and it logs them. When its floor has passed them, it unpins them.

A key goes by the settings of the run in which its timer fires, and the gate may take no step in that run. So
in each new run the gate first covers every timer that was free to fire, by the settings it was set under.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import compress
from typing import ClassVar, Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER, show_time
from dedup_transforms.core.rules.ledger import rows_from_bytes
from dedup_transforms.core.rules.rules import LATE, Rules
from dedup_transforms.core.rules.table import DIGEST, TIME
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.effects import Emit, Warn
from dedup_transforms.core.shard.log import append, borrow
from dedup_transforms.core.shard.messages import KeyPack, Pack, encode
from dedup_transforms.core.shard.state import ShardHeader, StepContext
from dedup_transforms.core.shard.stores import KeyStore, find_late, send_on

_decode_pin: Final = msgspec.msgpack.Decoder(tuple[int, list[bytes]]).decode
"""The newest time of some keys, and those keys."""
_BELOW_FLOOR: Final = (
    "Records from before {floor} go to the late output whatever the watermark says, because their keys may be"
    " gone. This follows a final watermark before a savepoint (flink stop), a raised allowed_lateness, a"
    ' lowered resolution or seeds. With layout="per_key", take a savepoint and cancel; do not stop.'
)
_PROCESS: Final = secrets.token_hex(4)
"""Tells apart the runs of a pipeline that is built once and started again."""


@dataclass
class _Pins:
    rules: Rules
    parts: list[tuple[int, bytes]] = field(default_factory=list)
    """A heap of the log's parts, by their times."""
    nbytes: int = 0

    def add(self, newest: int, part: bytes) -> None:
        heappush(self.parts, (newest, part))
        self.nbytes += len(part)

    def pop(self) -> tuple[int, list[bytes]]:
        _, part = heappop(self.parts)
        self.nbytes -= len(part)
        return _decode_pin(part)

    def next_deadline(self) -> int | None:
        return self.parts[0][0] + self.rules.span if self.parts else None


@dataclass(frozen=True)
class Gate(KeyStore):
    has_keys_downstream: ClassVar[bool] = True
    rules: Rules
    always_pins: bool = False
    """For a runner whose timers don't hold the watermark back."""
    build: str = field(default_factory=lambda: secrets.token_hex(4))
    label: str = names.JUDGE_BY_GATE

    def judge(self, step: StepContext, pack: Pack) -> None:
        self._cover_missed_runs(step)
        times = rows_from_bytes(pack.rows, self.rules)[:, TIME]
        if (late := find_late(step, times)).any():
            if times[late].max() >= step.horizon:
                step.do(Warn("floor", _BELOW_FLOOR.format(floor=show_time(step.header.floor))))
            items = list(compress(pack.items, late))
            step.do(Emit(bytes([LATE]) * len(items), items))
        self._pass_on(step, pack, np.flatnonzero(~late), step.on_time_from)

    def seed(self, step: StepContext, floor: int, pack: Pack) -> None:
        self._cover_missed_runs(step)
        floor = step.header.floor = max(step.header.floor, floor)
        times = rows_from_bytes(pack.rows, self.rules)[:, TIME]
        self._pass_on(step, pack, np.flatnonzero(self.rules.outlasts(times, floor)), floor)

    def forget(self, step: StepContext) -> None:
        """Unpins. A part that is met again after a reload does no harm."""
        header = step.header
        with borrow(step, self) as pins:
            while (deadline := pins.next_deadline()) is not None and deadline <= step.horizon:
                newest, keys = pins.pop()
                header.floor = self.rules.floor_above(newest, header.floor)
                for key in keys:
                    send_on(step, key, KeyPack(header.floor, [], []))

    def cover(self, step: StepContext, horizon: int) -> None:
        self._cover_missed_runs(step)
        header = step.header
        self._raise_floor(header, horizon, header.newest)
        timed = header.newest_by_margin | {self.rules.lateness + header.progress.resolution: header.newest}
        header.newest_by_margin = {
            margin: newest
            for margin, newest in timed.items()
            if newest != NEVER and self.rules.outlasts(newest, header.floor)
        }

    def load(self, parts: Iterable[bytes], floor: int) -> _Pins:
        pins = _Pins(self.rules)
        for part in parts:
            pins.add(_decode_pin(part)[0], part)
        return pins

    def is_bloated(self, copy: _Pins, log_bytes: int) -> bool:
        return log_bytes > 2 * copy.nbytes

    def write(self, step: StepContext, copy: _Pins) -> None:
        for _, part in copy.parts:
            append(step, part)

    def _cover_missed_runs(self, step: StepContext) -> None:
        header, run = step.header, self.build + _PROCESS
        if header.run != run and step.state.header:
            saved = msgspec.json.decode(step.state.header, type=ShardHeader)
            learned, resolution = saved.progress.learned, saved.progress.resolution
            if not saved.run:  # the first release kept no margins, but its floor followed the horizon
                header.newest_by_margin = {max(learned - saved.floor, 0) + resolution: saved.newest}
            if learned != NEVER:
                for margin, newest in header.newest_by_margin.items():
                    self._raise_floor(header, learned + resolution - margin, newest)
        header.run = run

    def _raise_floor(self, header: ShardHeader, horizon: int, newest: int) -> None:
        """Past the keys, no newer than `newest`, that this horizon has passed."""
        if newest != NEVER and horizon != NEVER:
            header.floor = self.rules.floor_above(min(horizon - self.rules.span, newest), header.floor)

    def _pass_on(self, step: StepContext, pack: Pack, chosen: NDArray[np.intp], horizon: int) -> None:
        if not len(chosen):
            return
        rows = rows_from_bytes(pack.rows, self.rules)[chosen]
        by_key: dict[bytes, KeyPack] = {}
        for at, row in zip(chosen.tolist(), rows.tolist(), strict=True):
            key = pack.keys[at]
            records = by_key.get(key) or by_key.setdefault(key, KeyPack(horizon, [], []))
            records.marks.append((row[TIME], row[DIGEST] if self.rules.compares else 0))
            records.items += pack.items[at : at + 1]
        newest = max(step.header.newest, int(rows[:, TIME].max()))
        if self.always_pins or step.header.rounds_to_catch_up:
            self._pin(step, by_key, newest)
        else:
            step.header.newest = newest
        for key, records in by_key.items():
            send_on(step, key, records)

    def _pin(self, step: StepContext, by_key: dict[bytes, KeyPack], newest: int) -> None:
        part = encode((newest, list(by_key)))
        with borrow(step, self) as pins:
            pins.add(newest, part)
            append(step, part)
        for records in by_key.values():
            records.pinned_until = newest + self.rules.span

"""What holds a shard's keys and judges its records. See also the layouts' gates, and similar/store.py."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Final, Protocol

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import show_time
from dedup_transforms.core.rules.ledger import Ledger, rows_from_bytes
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import LATE, UNIQUE, Rules, is_late
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.shard import bags, names
from dedup_transforms.core.shard.effects import Count, Emit, EmitAside, ReportLate, Warn
from dedup_transforms.core.shard.ladder import START_OF_TIME, TIMER_STEP
from dedup_transforms.core.shard.log import append, borrow, report_keys
from dedup_transforms.core.shard.messages import BucketPack, KeyPack, Pack, Reports, encode
from dedup_transforms.core.shard.state import StepContext

_MOST_BAG_GROWTH: Final = 2.5
_MANY_KEYS: Final = 16_000_000
# A large log is rewritten sooner, so that the bags have room for 20 million keys with digests.
_LARGE_LOG_BYTES: Final = 800_000_000
_MOST_LARGE_GROWTH: Final = 1.25


class KeyStore(Protocol):
    has_keys_downstream: ClassVar[bool] = False
    """Whether keys are in a later step, whose timers forget them."""
    rules: Rules
    label: str
    """Of the step in which it runs."""

    def judge(self, step: StepContext, pack: Pack) -> None:
        """Sends each record of the pack on, once."""

    def seed(self, step: StepContext, floor: int, pack: Pack) -> None:
        """Remembers the pack's records, raises the floor, and sends nothing on."""
        raise ValueError("this transform takes no seeds")

    def forget(self, step: StepContext) -> None:
        """Called when the horizon has reached the header's `next_deadline`."""
        return

    def cover(self, step: StepContext, horizon: int) -> None:
        """Told that timers downstream may have forgotten the keys that this horizon has passed."""
        return


@dataclass(frozen=True)
class NoKeys(KeyStore):
    """Every record that is on time is unique."""

    rules: Rules
    label: str = names.JUDGE_LATENESS

    def judge(self, step: StepContext, pack: Pack) -> None:
        late = find_late(step, rows_from_bytes(pack.rows, self.rules)[:, TIME])
        step.do(Emit(np.where(late, LATE, UNIQUE).astype(np.uint8).tobytes(), pack.items))


@dataclass(frozen=True)
class LedgerStore(KeyStore):
    """The sharded layout: a ledger, whose log is its changes. `rules.max_keys` is the cap of each shard."""

    rules: Rules
    reports: Reports = Reports()
    label: str = names.JUDGE_BY_LEDGER

    def judge(self, step: StepContext, pack: Pack) -> None:
        rows = rows_from_bytes(pack.rows, self.rules)
        with self._ledger(step) as ledger:
            verdicts, changes, held = ledger.judge(rows, step.horizon, pack.versions, self.reports.held_times)
            _log(step, changes)
        report_late(step, rows[verdicts == LATE, TIME])
        held_times = None if held is None else held.tolist()
        step.do(Emit(verdicts.tobytes(), pack.items, held_times, changes if self.reports.changes else b""))

    def seed(self, step: StepContext, floor: int, pack: Pack) -> None:
        with self._ledger(step) as ledger:
            rows = rows_from_bytes(pack.rows, self.rules)
            changes = ledger.encode(rows, pack.versions) if pack.rows else b""
            ledger.apply([changes], floor)
            _log(step, changes)

    def forget(self, step: StepContext) -> None:
        with self._ledger(step) as ledger:
            ledger.forget(step.horizon)

    def load(self, parts: Iterable[bytes], floor: int) -> Ledger:
        ledger = new_ledger(self.rules)
        ledger.apply(parts, floor)
        return ledger

    def is_bloated(self, copy: Ledger, log_bytes: int) -> bool:
        growth = _MOST_LARGE_GROWTH if log_bytes > _LARGE_LOG_BYTES else _MOST_BAG_GROWTH
        return log_bytes > growth * copy.most_encoded_bytes

    def write(self, step: StepContext, copy: Ledger) -> None:
        for part in copy.parts():
            _log(step, part)

    @contextmanager
    def _ledger(self, step: StepContext) -> Iterator[Ledger]:
        with borrow(step, self) as ledger:
            held = len(ledger) + ledger.forgotten  # loading under a lower cap evicts
            yield ledger
        forgotten, evicted, ledger.forgotten, ledger.evicted = ledger.forgotten, ledger.evicted, 0, 0
        step.header.floor = ledger.floor
        report_keys(step, held, len(ledger), forgotten)
        if len(ledger) > _MANY_KEYS:
            step.do(bags.nearly_full(step))
        if evicted:
            message = (
                "max_keys was reached, so the oldest keys were forgotten early, and records from before"
                f" {show_time(ledger.floor)} go to the late output. Raise max_keys, or lower"
                " allowed_lateness."
            )
            step.do(Count("keys_evicted", evicted), Warn("evicted", message))


def find_late(step: StepContext, times: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Also reports them."""
    late: NDArray[np.bool_] = is_late(times, step.horizon, step.header.floor)
    report_late(step, times[late])
    return late


def report_late(step: StepContext, times: NDArray[np.int64]) -> None:
    if len(times):
        step.do(ReportLate(times, step.on_time_from))


def send_on(step: StepContext, key: bytes, records: KeyPack | BucketPack) -> None:
    # Some runners deliver by timestamp, and these must reach their keys before any later timer does.
    earliest = START_OF_TIME + TIMER_STEP * bool(records.items)  # and records after their seeds
    step.do(EmitAside((key, encode(records)), max(step.header.progress.learned, earliest)))


def _log(step: StepContext, changes: bytes) -> None:
    if changes:
        append(step, changes, bags.PART_OVERHEAD)

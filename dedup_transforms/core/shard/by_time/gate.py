"""The first half of the layout by time: a gate decides what is late, and sends each pack to its bucket.

A retry keeps its time, so it can only match a key in its own bucket of event time (bucket.py). The gate logs
which buckets there are. Once its floor has passed one, it *releases* it, and only then does the bucket set
the timer that drops it. So a false end of time, which fires every timer, takes no key that still matters.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

import msgspec

from dedup_transforms.core.rules.ledger import rows_from_bytes
from dedup_transforms.core.rules.rules import LATE, Rules
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.effects import Emit
from dedup_transforms.core.shard.ladder import TIMER_STEP
from dedup_transforms.core.shard.log import append, borrow
from dedup_transforms.core.shard.messages import BucketPack, Pack, encode
from dedup_transforms.core.shard.state import StepContext
from dedup_transforms.core.shard.stores import KeyStore, find_late, send_on

_decode_start: Final = msgspec.msgpack.Decoder(int).decode
_START_BYTES: Final = 9


@dataclass
class _Buckets:
    rules: Rules
    starts: set[int]

    @property
    def nbytes(self) -> int:
        return 64 * len(self.starts)

    def next_deadline(self) -> int | None:
        return min(self.starts) + self.rules.bucket if self.starts else None


@dataclass(frozen=True)
class BucketGate(KeyStore):
    rules: Rules
    label: str = names.JUDGE_BY_BUCKET_GATE

    def judge(self, step: StepContext, pack: Pack) -> None:
        times = rows_from_bytes(pack.rows, self.rules)[:, TIME]
        if find_late(step, times).all():
            step.do(Emit(bytes([LATE]) * len(times), pack.items))
        else:
            self._pass_on(step, int(times[0]), pack, step.on_time_from)

    def seed(self, step: StepContext, floor: int, pack: Pack) -> None:
        floor = step.header.floor = max(step.header.floor, floor)
        times = rows_from_bytes(pack.rows, self.rules)[:, TIME]
        if self.rules.outlasts(times, floor).any():
            self._pass_on(step, int(times[0]), pack, floor)

    def forget(self, step: StepContext) -> None:
        header, span = step.header, self.rules.bucket
        # The lowest rung holds the watermark below this, so it comes after all that was sent to a bucket.
        after_all_sent = header.progress.learned + header.progress.resolution + TIMER_STEP
        with borrow(step, self) as buckets:
            for start in sorted(start for start in buckets.starts if start + span <= step.horizon):
                buckets.starts.remove(start)
                header.floor = self.rules.floor_above(start + span - 1, header.floor)
                _send(step, start, BucketPack(header.floor, b"", [], after_all_sent))

    def load(self, parts: Iterable[bytes], floor: int) -> _Buckets:
        """Releasing a bucket twice does no harm, and seeds can put the floor past one that never was."""
        return _Buckets(self.rules, set(map(_decode_start, parts)))

    def is_bloated(self, copy: _Buckets, log_bytes: int) -> bool:
        return log_bytes > 2 * _START_BYTES * len(copy.starts)

    def write(self, step: StepContext, copy: _Buckets) -> None:
        for start in copy.starts:
            append(step, encode(start))

    def _pass_on(self, step: StepContext, time: int, pack: Pack, horizon: int) -> None:
        start = time - time % self.rules.bucket
        with borrow(step, self) as buckets:
            if start not in buckets.starts:
                buckets.starts.add(start)
                append(step, encode(start))
        _send(step, start, BucketPack(horizon, pack.rows, pack.items))


def _send(step: StepContext, start: int, pack: BucketPack) -> None:
    send_on(step, encode((step.state.number, start)), pack)

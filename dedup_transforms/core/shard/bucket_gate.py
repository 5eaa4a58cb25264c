"""The first half of the layout by time: a gate decides what is late, and sends each pack to its bucket.

A retry keeps its time, so it can only match a key in its own bucket of event time (bucket.py). The gate logs
which buckets there are. Once its floor has passed one, it *releases* it, and only then does the bucket set
the timer that drops it. So a false end of time, which fires every timer, takes no key that still matters.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.rules.ledger import rows_from_bytes, split_by_shard
from dedup_transforms.core.rules.rules import LATE, Rules, is_late
from dedup_transforms.core.rules.table import TIME, Rows
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.effects import Emit
from dedup_transforms.core.shard.gate import send_on
from dedup_transforms.core.shard.holders import Holder, report_late
from dedup_transforms.core.shard.ladder import TIMER_STEP
from dedup_transforms.core.shard.log import append, borrow
from dedup_transforms.core.shard.messages import BucketPack, Pack, encode
from dedup_transforms.core.shard.state import Turn

_decode_start: Final = msgspec.msgpack.Decoder(int).decode
_START_BYTES: Final = 9


def split_into_packs(rows: Rows, shards: int, rules: Rules) -> list[tuple[int, NDArray[np.intp]]]:
    """As `split_by_shard`, but where keys are kept by time, each part is of one bucket too."""
    by_shard = split_by_shard(rows, shards)
    if not rules.bucket:
        return by_shard
    buckets, parts = rows[:, TIME] // rules.bucket, []
    for shard, positions in by_shard:
        in_order = positions[buckets[positions].argsort(kind="stable")]
        parts += [(shard, own) for own in np.split(in_order, np.flatnonzero(np.diff(buckets[in_order])) + 1)]
    return parts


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
class BucketGate(Holder):
    rules: Rules
    label: str = names.JUDGE_BY_BUCKET_GATE

    def judge(self, turn: Turn, pack: Pack) -> None:
        times = rows_from_bytes(pack.rows, self.rules)[:, TIME]
        late = is_late(times, turn.horizon, turn.header.floor)
        report_late(turn, times[late])
        if late.all():
            turn.do(Emit(bytes([LATE]) * len(times), pack.items))
        else:
            self._pass_on(turn, int(times[0]), pack, max(turn.horizon, turn.header.floor))

    def seed(self, turn: Turn, floor: int, pack: Pack) -> None:
        floor = turn.header.floor = max(turn.header.floor, floor)
        times = rows_from_bytes(pack.rows, self.rules)[:, TIME]
        if self.rules.outlasts(times, floor).any():
            self._pass_on(turn, int(times[0]), pack, floor)

    def forget(self, turn: Turn) -> None:
        header, span = turn.header, self.rules.bucket
        # The lowest rung holds the watermark below this, so it comes after all that was sent to a bucket.
        after_all_sent = header.progress.learned + header.progress.resolution + TIMER_STEP
        with borrow(turn, self) as buckets:
            for start in sorted(start for start in buckets.starts if start + span <= turn.horizon):
                buckets.starts.remove(start)
                header.floor = self.rules.floor_above(start + span - 1, header.floor)
                _send(turn, start, BucketPack(header.floor, b"", [], after_all_sent))

    def load(self, parts: Iterable[bytes], floor: int) -> _Buckets:
        """Releasing a bucket twice does no harm, and seeds can put the floor past one that never was."""
        return _Buckets(self.rules, set(map(_decode_start, parts)))

    def is_bloated(self, copy: _Buckets, log_bytes: int) -> bool:
        return log_bytes > 2 * _START_BYTES * len(copy.starts)

    def write(self, turn: Turn, copy: _Buckets) -> None:
        for start in copy.starts:
            append(turn, encode(start))

    def _pass_on(self, turn: Turn, time: int, pack: Pack, horizon: int) -> None:
        start = time - time % self.rules.bucket
        with borrow(turn, self) as buckets:
            if start not in buckets.starts:
                buckets.starts.add(start)
                append(turn, encode(start))
        _send(turn, start, BucketPack(horizon, pack.rows, pack.items))


def _send(turn: Turn, start: int, pack: BucketPack) -> None:
    send_on(turn, encode((turn.state.number, start)), pack)

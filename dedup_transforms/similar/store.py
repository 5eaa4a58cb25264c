"""A shard's store for near-duplicates. Its log is a snapshot, and then the records since."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

import msgspec
import numpy as np

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.reading import KeyReader
from dedup_transforms.core.rules.ledger import rows_from_bytes
from dedup_transforms.core.rules.rules import LATE, UNIQUE, Rules, Verdict
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.effects import Emit, EmitAside
from dedup_transforms.core.shard.log import append, borrow, report_keys
from dedup_transforms.core.shard.messages import Pack, encode
from dedup_transforms.core.shard.state import StepContext
from dedup_transforms.core.shard.stores import KeyStore, report_late
from dedup_transforms.similar.simhash import SIGNATURE_BITS
from dedup_transforms.similar.texts import Match, SimilarSet, TextReader

_ENTRY_BYTES: Final = 1500
_LOG_SLACK_BYTES: Final = 16_384
_OFFSET_BYTES: Final = 8

_decode_text: Final = msgspec.msgpack.Decoder(tuple[bytes, bytes, str]).decode
_decode_log: Final = msgspec.msgpack.Decoder(tuple[int, list[tuple[int, bytes]]]).decode
"""The floor when a pack was judged, and the times and keys of its records that changed something."""


def encode_text(group: bytes, signature: int, label: Any) -> bytes:
    """A text as the key of a pack. The label is in the form that snapshots hold."""
    return encode((group, signature.to_bytes(SIGNATURE_BITS // 8, "big"), json.dumps(label)))


def group_of(key: bytes) -> bytes:
    return _decode_text(key)[0]


class TextKeys(KeyReader):
    """Gives the extractor a text in place of a key."""

    def __init__(self, texts: TextReader) -> None:
        super().__init__(texts.read)
        self._texts = texts

    def read_key(self, record: Any) -> bytes:
        return encode_text(*self._texts.read(record), self._texts.read_label(record))


@dataclass
class _Copy:
    rules: Rules
    texts: SimilarSet
    snapshot_bytes: int = 0
    most_held: int = 0
    log_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES * len(self.texts) + self.log_bytes

    def next_deadline(self) -> int | None:
        return self.texts.next_deadline()

    def judge(self, key: bytes, time: int, horizon: int = NEVER) -> tuple[Verdict, Match | None]:
        group, signature, label = _decode_text(key)
        return self.texts.judge(group, int.from_bytes(signature, "big"), time, horizon, label)


@dataclass(frozen=True)
class TextStore(KeyStore):
    """Its second output has, for a pack, each duplicate's item with its match's label and distance."""

    rules: Rules
    threshold: int
    label: str = names.JUDGE_TEXTS

    def judge(self, step: StepContext, pack: Pack) -> None:
        times = rows_from_bytes(pack.rows, self.rules)[:, TIME]
        horizon = step.horizon
        verdicts, log, matches = bytearray(), [], []
        with self._copy(step) as copy:
            for time, key, item in zip(times.tolist(), pack.keys, pack.items, strict=True):
                verdict, match = copy.judge(key, time, horizon)
                verdicts.append(verdict)
                if match:
                    matches.append((item, *match))
                if verdict is UNIQUE or (match and (self.rules.sliding or not self.rules.lifetime)):
                    log.append((time, key))
            if log:
                _append(step, copy, encode((copy.texts.floor, log)))
        report_late(step, times[np.frombuffer(verdicts, np.uint8) == LATE])
        step.do(Emit(bytes(verdicts), pack.items))
        if matches:
            step.do(EmitAside(matches))

    def forget(self, step: StepContext) -> None:
        with self._copy(step) as copy:
            copy.texts.forget(step.horizon)

    def load(self, parts: Iterable[bytes], floor: int) -> _Copy:
        copy = _Copy(self.rules, SimilarSet(self.rules, self.threshold))
        for part in sorted(parts):
            copy.log_bytes += len(part)
            if part[_OFFSET_BYTES]:
                copy.texts.restore(part[_OFFSET_BYTES + 1 :])
                copy.snapshot_bytes = len(part)
                continue
            logged_floor, log = _decode_log(part[_OFFSET_BYTES + 1 :])
            copy.texts.raise_floor(logged_floor)
            for time, key in log:
                copy.judge(key, time)
        copy.most_held = len(copy.texts)
        copy.texts.raise_floor(floor)
        return copy

    def is_bloated(self, copy: _Copy, log_bytes: int) -> bool:
        return log_bytes > 2 * copy.snapshot_bytes + _LOG_SLACK_BYTES or 2 * len(copy.texts) < copy.most_held

    def write(self, step: StepContext, copy: _Copy) -> None:
        if len(copy.texts):
            _append(step, copy, copy.texts.snapshot(), is_snapshot=True)
        copy.snapshot_bytes = copy.log_bytes = step.header.bag_bytes
        copy.most_held = len(copy.texts)

    @contextmanager
    def _copy(self, step: StepContext) -> Iterator[_Copy]:
        with borrow(step, self) as copy:
            held = len(copy.texts)
            forgotten = copy.texts.forgotten
            copy.texts.forget(step.horizon)  # before the floor is logged, and even if every record is late
            yield copy
            copy.most_held = max(copy.most_held, held, len(copy.texts))
        step.header.floor = copy.texts.floor
        report_keys(step, held, len(copy.texts), copy.texts.forgotten - forgotten)


def _append(step: StepContext, copy: _Copy, content: bytes, is_snapshot: bool = False) -> None:
    """A part starts with its offset, so that parts sort in the order written."""
    append(step, step.header.bag_bytes.to_bytes(_OFFSET_BYTES, "big") + bytes([is_snapshot]) + content)
    copy.log_bytes = step.header.bag_bytes

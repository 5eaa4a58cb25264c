"""A lane's last step on a runner. It matches batches with their verdicts, and commits them in order.

What waits is only in memory. That is safe because no checkpoint finds anything waiting, which `check` shows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

import msgspec
import numpy as np

from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol.lane import JudgedBatch
from dedup_transforms.kafka.protocol.reading import Batch
from dedup_transforms.kafka.protocol.writer import Writer
from dedup_transforms.kafka.runner.messages import BatchId, Order, PendingBatch, ShardVerdicts, Topology
from dedup_transforms.kafka.runner.sequencer import LOST_MEMORY

_FORMAT: Final = 1


class CommitterState(msgspec.Struct, frozen=True, array_like=True):
    """Enough to tell that a committer's memory is current. It is stored: see docs/internals/formats.md."""

    format: int = _FORMAT
    attempt: str = ""
    done: int = 0
    """The sequence of the last batch that was whole."""
    held: int = 0
    """How many messages wait for the rest of their batch."""


@dataclass
class _Turn:
    order: Order | None = None
    verdicts: list[ShardVerdicts] = field(default_factory=list)
    judged: int = 0


class Committer:
    def __init__(
        self, broker: Broker, topology: Topology, key: int, attempt: str, clock: Callable[[], int]
    ) -> None:
        self._broker, self._plan, self._clock = broker, topology.plan, clock
        self._lane, self._attempt = topology.lane_keys.index(key), attempt
        self._done = self._held = 0
        self._turns: dict[int, _Turn] = {}
        self._batches: dict[BatchId, Batch] = {}
        self._handed_over: dict[BatchId, Batch] = {}
        self._whole: list[JudgedBatch] = []
        self._writer: Writer | None = None
        self.committed = 0
        """The sequence of the last batch that has left."""

    @property
    def state(self) -> CommitterState:
        return CommitterState(_FORMAT, self._attempt, self._done, self._held)

    @property
    def records_to_commit(self) -> int:
        return sum(len(whole.verdicts) for whole in self._whole)

    def check(self, stored: CommitterState) -> None:
        if stored.attempt != self._attempt and (stored.held or stored.format != _FORMAT):
            raise JobError(
                "the saved state was taken with records in flight, as an unaligned checkpoint is. Restore"
                " another, or start without one"
            )
        if stored != self.state and (stored.attempt == self._attempt or self._done or self._held):
            raise Interrupted(LOST_MEMORY)

    def hand_over(self, pending: PendingBatch) -> PendingBatch:
        """For the reader's thread. Returns what it must still send through the runner."""
        assert pending.batch
        self._handed_over[pending.id] = pending.batch
        return PendingBatch(pending.attempt, pending.id, None)

    def add(self, message: PendingBatch | Order | ShardVerdicts) -> None:
        self._held += 1
        if isinstance(message, PendingBatch):
            if (batch := message.batch or self._handed_over.pop(message.id, None)) is None:
                raise Interrupted(LOST_MEMORY)
            self._batches[message.id] = batch
        elif isinstance(message, Order):
            self._turns.setdefault(message.sequence, _Turn()).order = message
        else:
            turn = self._turns.setdefault(message.sequence, _Turn())
            turn.verdicts.append(message)
            turn.judged += len(message.verdicts)
        while (turn := self._turns.get(self._done + 1, _Turn())).order and turn.judged == turn.order.judged:
            if turn.order.batch and turn.order.batch not in self._batches:
                break
            self._whole.append(self._put_together(turn.order, turn.verdicts))
            self._held -= 1 + bool(turn.order.batch) + len(turn.verdicts)
            self._done += 1
            del self._turns[self._done]

    def commit(self) -> list[JudgedBatch]:
        """Those that are whole, in one transaction. Call it before each checkpoint."""
        whole, self._whole = self._whole, []
        if whole and self._writer:
            self._writer.write(whole)
        self.committed = self._done
        return whole

    def _put_together(self, order: Order, parts: list[ShardVerdicts]) -> JudgedBatch:
        if order.opening:
            self._writer = Writer(self._broker, self._plan, self._lane, order.opening, self._clock)
        batch = self._batches.pop(order.batch) if order.batch else Batch(Columns(), [])
        judged = JudgedBatch.of(batch, np.frombuffer(order.earlier, np.uint8), order.horizon, order.watermark)
        for part in parts:
            positions = np.frombuffer(part.positions, "<i4")
            judged.take_in(positions, np.frombuffer(part.verdicts, np.uint8), part.changes, part.held_times)
        return judged

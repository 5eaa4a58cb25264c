"""The splittable DoFn around the coordinator. Its restriction is the job's checkpoint."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Final

import apache_beam as beam
from apache_beam.coders import BytesCoder
from apache_beam.io.iobase import RestrictionProgress, RestrictionTracker
from apache_beam.io.watermark_estimators import ManualWatermarkEstimator
from apache_beam.transforms.core import RestrictionProvider
from apache_beam.utils import windowed_value
from apache_beam.utils.timestamp import Duration, Timestamp

from dedup_transforms.beam.runtime.internals import GLOBAL_ONCE
from dedup_transforms.beam.runtime.reporting import gauge
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.micros import SECOND
from dedup_transforms.core.shard.ladder import END_OF_TIME, START_OF_TIME, TIMER_STEP
from dedup_transforms.core.shard.messages import encode
from dedup_transforms.kafka.beam.parts import (
    BATCHES_IN_A_CALL,
    COMMITTERS,
    SECONDS_IN_A_CALL,
    WiredFn,
    element_stamps,
    tagged,
)
from dedup_transforms.kafka.client.batch import Offsets
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol.position import kafka_offsets
from dedup_transforms.kafka.runner import names
from dedup_transforms.kafka.runner.checkpoint import ReaderCheckpoint
from dedup_transforms.kafka.runner.coordinator import Coordinator, Step
from dedup_transforms.kafka.runner.messages import PendingBatch

_MOST_IN_FLIGHT: Final = 16
_ALARM: Final = b"alarm at "
_ALARM_SLEEP: Final = 10 * 365 * 86_400 * SECOND
_ALARM_NAP: Final = 2 * SECOND
"""Flink rounds what is left of a delay down to whole seconds."""


class _CheckpointTracker(RestrictionTracker):
    """The restriction is an encoded checkpoint. The runner can't split it: the DoFn hands it back itself."""

    def __init__(self, checkpoint: bytes) -> None:
        self._checkpoint = checkpoint
        self._is_handing_back = False

    def current_restriction(self) -> bytes:
        return self._checkpoint

    def current_progress(self) -> RestrictionProgress:
        return RestrictionProgress(completed=0, remaining=1)

    def try_claim(self, checkpoint: bytes) -> bool:
        self._checkpoint, self._is_handing_back = checkpoint, True
        return True

    def try_split(self, fraction_of_remainder: float) -> tuple[bytes, bytes] | None:
        if fraction_of_remainder or not self._is_handing_back:
            return None
        self._is_handing_back = False
        return self._checkpoint, self._checkpoint

    def check_done(self) -> None:
        return

    def is_bounded(self) -> bool:
        return False


class _Checkpoints(RestrictionProvider):
    def initial_restriction(self, element: Any) -> bytes:
        return encode(ReaderCheckpoint())

    def split(self, element: Any, restriction: bytes) -> list[bytes]:
        return [restriction, _ALARM + b"0"]

    def create_tracker(self, restriction: bytes) -> _CheckpointTracker:
        return _CheckpointTracker(restriction)

    def restriction_size(self, element: Any, restriction: bytes) -> int:
        return 1

    def restriction_coder(self) -> BytesCoder:
        return BytesCoder()


@dataclass
class _Running:
    coordinator: Coordinator
    broker: Broker
    checkpointed: Offsets | None = None
    """Offsets that a bundle had reached before the last checkpoint ended, so that the next one holds them."""
    awaits_checkpoint: bool = False


_BY_JOB: Final[dict[str, _Running]] = {}


class CoordinateFn(WiredFn):
    CHECKPOINT = beam.DoFn.RestrictionParam(_Checkpoints())
    WATERMARK = beam.DoFn.WatermarkEstimatorParam(ManualWatermarkEstimator.default_provider())

    def start_bundle(self) -> None:
        self._has_read = False

    @beam.DoFn.unbounded_per_element()
    def process(
        self,
        _: bytes,
        finalizer: Any = beam.DoFn.BundleFinalizerParam,
        tracker: Any = CHECKPOINT,
        estimator: Any = WATERMARK,
    ) -> Iterator[Any]:
        if not self.wired().is_on_flink:
            finalizer.register(lambda: None)  # Prism finalizes every bundle, and logs an error without one
        if tracker.current_restriction().startswith(_ALARM):
            self._watch_for_drain(tracker, estimator)
            return
        running = self._resume(ReaderCheckpoint.decode(tracker.current_restriction()))
        coordinator, self._has_read = running.coordinator, True
        step, batches, deadline = Step(is_busy=True), 0, time.monotonic() + SECONDS_IN_A_CALL
        while step.is_busy and batches < BATCHES_IN_A_CALL and not self._must_wait(coordinator):
            stamp = _watermark(coordinator.checkpoint)  # the same in a replay, however its calls fall
            step = coordinator.step()
            yield from self._send(step, stamp)
            batches += bool(step.batch)
            if time.monotonic() > deadline:
                break
        if coordinator.own and coordinator.own.reader.lag is not None:
            gauge("kafka_lag", coordinator.own.reader.lag)
        self._commit_after_checkpoint(running, finalizer.register)

        watermark = Timestamp(micros=_watermark(coordinator.checkpoint))
        estimator.set_watermark(max(watermark, estimator.current_watermark() or watermark))
        tracker.try_claim(encode(coordinator.checkpoint))
        tracker.defer_remainder(Duration(0))

    def _must_wait(self, coordinator: Coordinator) -> bool:
        if not (coordinator.own and self.wired().topology.shards):
            return False
        committer = COMMITTERS.find(self.wired().job, 0, coordinator.attempt)
        in_flight = coordinator.own.given + 1 - (committer.committed if committer else 0)
        if self.wired().is_on_flink:  # it can't hold back the batches that it doesn't carry
            return committer is not None and in_flight >= _MOST_IN_FLIGHT
        # Batches must be judged in the order of their commits, and Prism hands them to a shard in any.
        return in_flight > 0

    def _watch_for_drain(self, tracker: Any, estimator: Any) -> None:
        """Flink drains by firing every timer at once, over and over, until the reader ends.

        Ending would leave a savepoint that restores to a job which reads nothing, in silence. So an alarm
        sleeps for years, and fails the drain if it is woken early.

        Flink stores a sleeper under its bundle's number and its place in the bundle, and counts bundles anew
        after a restore. The reader, which is then always first, would overwrite an alarm that was first too.
        """
        if not self.wired().is_on_flink:
            return
        now = wall_clock()
        if now < int(tracker.current_restriction().removeprefix(_ALARM)) - _ALARM_SLEEP // 2:
            raise JobError(
                "a job that reads with ReadKafka can't be drained, and goes on. Stop it without --drain, or"
                " cancel it"
            )
        estimator.set_watermark(Timestamp(micros=END_OF_TIME))
        sleep = _ALARM_SLEEP if self._has_read else _ALARM_NAP
        tracker.try_claim(b"%b%d" % (_ALARM, now + sleep))
        tracker.defer_remainder(Duration(micros=sleep))

    def _resume(self, checkpoint: ReaderCheckpoint) -> _Running:
        known = _BY_JOB.get(self.wired().job)
        if (
            not known
            or known.coordinator.checkpoint.token != checkpoint.token
            or known.coordinator.has_failed
        ):
            broker, topology = self.wired().for_a_part()
            known = _BY_JOB[self.wired().job] = _Running(
                Coordinator(broker, topology, checkpoint, wall_clock), broker
            )
        return known

    def _commit_after_checkpoint(self, running: _Running, register: Callable[..., None]) -> None:
        """Flink also finalizes the bundles that ended during a checkpoint, so theirs wait for the next."""
        source, places = self.wired().topology.plan.source, running.coordinator.checkpoint.places
        if not ((group := source.group_id) and places) or running.awaits_checkpoint:
            return

        def commit() -> None:
            if running.checkpointed:
                running.broker.commit(group, running.checkpointed)
            running.checkpointed, running.awaits_checkpoint = kafka_offsets(places, source.topics), False

        running.awaits_checkpoint = True
        register(commit)

    def _send(self, step: Step, stamp: int) -> Iterator[Any]:
        if step.batch:
            if names.RECORDS in self.wired().topology.wanted:
                elements, stamps = step.batch.records.elements(), element_stamps(step.batch, stamp)
                yield from map(windowed_value.create, elements, stamps, repeat(GLOBAL_ONCE))
            # Seeds go before records, also on a runner that delivers by timestamp.
            stamp = max(stamp, START_OF_TIME + TIMER_STEP)
        for tag, key, message in step.sent:
            if isinstance(message, PendingBatch) and (
                near := COMMITTERS.find(self.wired().job, key, message.attempt)
            ):
                message = near.hand_over(message)
            yield tagged(tag, (key, encode(message)), stamp)


def _watermark(checkpoint: ReaderCheckpoint) -> int:
    return max(checkpoint.watermark, START_OF_TIME) // TIMER_STEP * TIMER_STEP

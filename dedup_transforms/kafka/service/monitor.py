"""How a replica is doing. A thread of its own asks the brokers, so the figures hold when the job is stuck."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER, SECOND, show_time
from dedup_transforms.kafka.client.batch import Offsets, Partition
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.calls import CLIENT_LOGGER
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.inline import InlineJob
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import ERA
from dedup_transforms.log import LOGGER, warn

STUCK_SECONDS: Final = 120
_ASK_EVERY_SECONDS: Final = 1
_ANSWER_SECONDS: Final = 5
_REPORT_EVERY_SECONDS: Final = 10
_OF_RETRIES: Final = ("FAIL", "ERROR", "REQTMOUT", "SESSTMOUT", "GETPID")


class Monitor:
    """Whatever is not known is None."""

    def __init__(self, broker: Broker, plan: Plan, job: InlineJob, clock: Callable[[], int]) -> None:
        self.plan, self.job, self._broker, self._clock = plan, job, broker, clock
        self.is_standing_by = False
        self.is_reachable: bool | None = None
        self.lag: int | None = None
        self.lag_seconds: float | None = None
        self._beat_at = time.monotonic()
        self._complaint = ""
        self._goals: dict[Partition, tuple[int, int]] = {}
        """An end of each partition that the job has yet to reach, and when it was the end."""
        self._done_until: dict[Partition, int] = {}
        """Whatever was in each partition at this time is committed."""

    @property
    def role(self) -> str:
        return "active" if self.job.is_active else "standby" if self.is_standing_by else "restoring"

    @property
    def is_healthy(self) -> bool:
        return self.is_reachable is False or time.monotonic() - self._beat_at < STUCK_SECONDS

    def beat(self) -> None:
        self._beat_at = time.monotonic()

    def seconds_since(self, moment: int | None) -> float | None:
        return None if moment is None else max(self._clock() - moment, 0) / SECOND

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=[done], name="monitor", daemon=True)
        CLIENT_LOGGER.addFilter(self._quieten)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            CLIENT_LOGGER.removeFilter(self._quieten)

    def report(self, role: str) -> None:
        job = self.job
        counts = {own.output: job.counts[own.output] for own in self.plan.settings.verdicts}
        watermark = show_time(job.last.watermark) if job.last and job.last.watermark != NEVER else None
        figures = {"lag": self.lag, "keys_held": len(job.ledger), "watermark": watermark}
        LOGGER.info(
            "%s: %s; lag %s; %s keys held; watermark %s",
            role,
            ", ".join(f"{count:,} {output}" for output, count in counts.items()),
            "not known" if self.lag is None else f"{self.lag:,}",
            f"{len(job.ledger):,}",
            watermark or "not known yet",
            extra={"figures": {"role": role, **counts, **figures}},
        )

    def _watch(self, done: threading.Event) -> None:
        reported_at = time.monotonic()
        while not done.wait(_ASK_EVERY_SECONDS):
            now, ends = self._clock(), self._ask()
            if ends is None and not done.is_set():  # a change of leaders is no outage
                self.lag = self.lag_seconds = None
                ends = self._ask()
            if ends is None:
                self.beat()  # the job gets its full time once the broker is back
                if self.is_reachable is not False:
                    LOGGER.warning("Kafka can't be reached, so the job waits. %s", self._complaint)
            elif self.is_reachable is False:
                self._complaint = ""
                LOGGER.warning("Kafka is back.")
            self.lag, self.lag_seconds = (None, None) if ends is None else self._measure(ends, now)
            self.is_reachable = ends is not None
            if time.monotonic() - reported_at >= _REPORT_EVERY_SECONDS:
                reported_at = time.monotonic()
                self.report(self.role)

    def _ask(self) -> Offsets | None:
        """The ends of the input and of the progress topic, if all their leaders answer."""
        try:
            found = self._broker.topics(
                [*self.plan.source.topics, self.plan.outputs.progress], _ANSWER_SECONDS
            )
            for name in set(self.plan.source.topics) - found.keys():
                raise JobError(f"It has no topic {brief(name)}.")
            partitions = [(name, n) for name, topic in found.items() for n in range(topic.partitions)]
            ends = self._broker.known_ends(partitions, _ANSWER_SECONDS)
        except (Interrupted, JobError) as error:
            self._complaint = self._complaint or str(error)
            return None
        return ends if len(ends) == len(partitions) else None

    def _measure(self, ends: Offsets, now: int) -> tuple[int | None, float | None]:
        """The seconds bound the oldest record's wait, by its partition's ends or by its records' times."""
        if self.job.last is None:
            return None, None
        position, lag, oldest = self.job.last.position, 0, now
        for partition, end in ends.items():
            if partition[0] not in self.plan.source.topics:
                continue
            place = position.get(partition)
            offset, reached = (place.offset % ERA, place.time) if place else (0, NEVER)
            goal, set_at = (end, now) if offset >= end else self._goals.setdefault(partition, (end, now))
            if offset >= goal:
                self._done_until[partition], self._goals[partition] = set_at, (end, now)
            if offset < end:
                lag += end - offset
                oldest = min(oldest, max(self._done_until.get(partition, NEVER), reached))
        return lag, None if oldest == NEVER else (now - oldest) / SECOND

    def _quieten(self, record: logging.LogRecord) -> bool:
        """Each client logs each failed connection. The last is kept, to say why Kafka can't be reached."""
        line = record.getMessage()
        if (kind := line.split(" ")[0]) == "FAIL":
            self._complaint = line.rpartition("]: ")[2]
        if kind not in _OF_RETRIES and self.is_reachable is not False and record.levelno >= logging.WARNING:
            warn(f"librdkafka {kind}", "%s", line)
        return False

"""One of any number of processes with the same command. It goes round these steps until it is stopped:

1. It checks that it may start, which disturbs nobody, and restores its keys.
2. It *stands by*, applying each entry that the active replica commits. Once it has caught up it is *ready*,
   and joins the group, so that a replica which has its keys is chosen before one which hasn't.
3. When the group chooses it, it fences the last writer and is *active*, until it fails or another is chosen.
   Then it leaves the group, since its ledger may hold keys that were never committed.

Two may believe that they are chosen. That costs only time, since only the last to fence can commit.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Final

from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.election import Election
from dedup_transforms.kafka.errors import Fenced, Interrupted, JobError
from dedup_transforms.kafka.inline import InlineJob
from dedup_transforms.kafka.protocol.changelog import Changelog, Tail
from dedup_transforms.kafka.protocol.entry import Entry
from dedup_transforms.kafka.protocol.generation import Opening, continuing
from dedup_transforms.kafka.protocol.older import OlderEntry
from dedup_transforms.kafka.protocol.plan import INLINE, Plan
from dedup_transforms.kafka.service.monitor import Monitor
from dedup_transforms.log import LOGGER, warn

_FOLLOW_SECONDS: Final = 0.025
_RETRY_SECONDS: Final = 1
_WATCH_SECONDS: Final = 2
"""For so long it fences nobody, after a failure or a job on Flink: time for whoever else runs to show."""


class Replica:
    def __init__(
        self,
        broker: Broker,
        plan: Plan,
        job: InlineJob,
        monitor: Monitor,
        join: Callable[[], Election],
        clock: Callable[[], int],
    ) -> None:
        self.has_started = False
        """Until then, an error is a refusal of its settings."""
        self._broker, self._plan, self._job, self._clock = broker, plan, job, clock
        self._monitor, self._join = monitor, join
        self._election: Election | None = None
        self._first_number: int | None = None
        self._waits_until = -math.inf

    def run(self, stop: threading.Event) -> None:
        def should_stop() -> bool:
            self._monitor.beat()
            return stop.is_set()

        while not should_stop():
            try:
                self._take_a_turn(should_stop)
            except (Fenced, Interrupted, ConnectionError) as error:
                self._job.forget()
                self._waits_until = time.monotonic() + _WATCH_SECONDS
                if self._monitor.is_reachable is not False and not stop.is_set():
                    why = "Another process has taken over" if isinstance(error, Fenced) else error
                    LOGGER.warning("%s. Starting again from the last commit.", why)
                stop.wait(_RETRY_SECONDS)

    def _take_a_turn(self, should_stop: Callable[[], bool]) -> None:
        try:
            while not self._stand_by(should_stop):
                if should_stop():
                    return
            self.has_started = True
            # One that has only lost touch with the group goes on: nobody may be in its place.
            self._job.run(lambda: should_stop() or self._is_chosen() is False)
        finally:
            election, self._election, self._monitor.is_standing_by = self._election, None, False
            if election:
                election.close()

    def _stand_by(self, should_stop: Callable[[], bool]) -> bool:
        """Returns True when it is to be active, and False to be checked again, as for a new generation."""
        opening = Opening(self._broker, self._plan, None, self._clock)
        log, last = opening.log, opening.last
        if self._first_number is None:
            self._first_number = last.number if last else -1
            if last and last.generation.job != INLINE:
                self._waits_until = time.monotonic() + _WATCH_SECONDS
        goal = None
        if last and not isinstance(last, OlderEntry):
            self._refuse_a_runner(last)
            if last.generation.routing.lanes == 1:  # or the keys are shared out anew
                self._job.restore(last, should_stop)
                goal = Changelog(self._broker, log.partition, stable=True).last()
        with closing(Tail(self._broker, {log.partition: log.end})) as tail:
            while not should_stop():
                entries = [entry for _, entry in tail.read(_FOLLOW_SECONDS)]
                for entry in entries:
                    self._refuse_a_runner(entry)
                    if entry.changes:  # a job that had read nothing let any settings pass
                        continuing(self._plan, entry.generation)
                if not self._job.follow([entry for entry in entries if not entry.is_preparing]):
                    return False
                if self._election is None and goal and self._job.last and self._job.last.number < goal.number:
                    continue
                self._election = self._election or self._join()
                if (is_chosen := self._is_chosen()) and time.monotonic() >= self._waits_until:
                    return True
                if is_chosen is None and self._monitor.is_reachable and self._election.is_overdue:
                    warn("election", "The job waits, since Kafka has not formed the replicas' group.")
                if is_chosen is False and not self._monitor.is_standing_by and last:
                    self._refuse_another_input(last)
                    self._monitor.is_standing_by = True
                    LOGGER.info("Standing by, with %s keys.", f"{len(self._job.ledger):,}")
        return False

    def _is_chosen(self) -> bool | None:
        assert self._election
        return self._election.is_chosen()

    def _refuse_a_runner(self, entry: Entry) -> None:
        """A runner starts its job again whenever it is fenced, so the two would take turns for ever."""
        assert self._first_number is not None
        if entry.generation.job != INLINE and entry.number > self._first_number:
            raise JobError(
                "a job on Flink, or one of release 0.2.0, is writing to the same outputs, and only one of the"
                " two can: end that job, or leave this one stopped"
            )

    def _refuse_another_input(self, last: Entry) -> None:
        """It is another job, not a replica, and nobody would read its topics."""
        theirs = {name for name, _ in last.position}
        if theirs.isdisjoint(self._plan.source.topics):
            raise JobError(
                f"a job that reads {brief(min(theirs))} is writing to the same outputs: give one job both"
                " topics, or give this one other outputs"
            )

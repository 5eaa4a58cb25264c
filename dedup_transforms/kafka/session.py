"""The reading end of a job that judges on a runner's shards. No Beam here.

    Session ── keys and times ──▶ shards ── verdicts ──▶ Desk ──▶ output topics, and further steps
        └───────────────────── batches ───────────────────┘

A checkpoint falls between batches, and holds the session's `Place`. Whenever the runner hands back a place
other than the last that it was given, it has restored one, and a new session recovers from there.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Final, NamedTuple
from uuid import uuid4

import msgspec

from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.batch import Batch, Position
from dedup_transforms.kafka.broker import Broker
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.messages import Parcel, Shards
from dedup_transforms.kafka.progress import Serial
from dedup_transforms.kafka.reader import Reader, Source
from dedup_transforms.kafka.recovery import OTHER_OUTPUT, Recovery
from dedup_transforms.kafka.writer import Target
from dedup_transforms.log import LOGGER

PLACE_FORMAT: Final = 1
_MOST_IN_FLIGHT: Final = 6
_READ_SECONDS: Final = 0.05


@dataclass(frozen=True)
class Plan:
    source: Source
    criteria: Settings = field(default_factory=Settings)
    shards: Shards = field(default_factory=Shards)
    target: Target | None = None
    wanted: frozenset[str] = frozenset()
    """The outputs that further steps read."""
    job: str = field(default_factory=lambda: uuid4().hex)
    """Names this submission. A runner that restarts it before its first checkpoint gives it no place."""


class Place(msgspec.Struct, frozen=True):
    """What the runner's state stands for. It is stored: see docs/internals/formats.md."""

    format: int = PLACE_FORMAT
    token: str = ""
    has_greeted: bool = False
    serial: Serial | None = None
    """The last entry of the progress topic whose marks the shards hold."""
    position: Position | None = None
    """How far further steps have been given the input."""


class Step(NamedTuple):
    """What is to be sent on."""

    packs: list[tuple[int, bytes]]
    parcel: Parcel | None = None


class Session:
    def __init__(self, broker: Broker, plan: Plan, place: Place, clock: Callable[[], int]) -> None:
        if place.format != PLACE_FORMAT:
            raise JobError(f"the reader's state has format {place.format}; this release reads {PLACE_FORMAT}")
        self.place = place
        self.has_failed = False
        self.reader: Reader | None = None
        self._broker = broker
        self._plan = plan
        self._clock = clock
        self._name = uuid4().hex
        self._sequence = 0
        self._steps = self._run()

    def step(self) -> Step:
        """Afterwards `place` counts what this gave as sent."""
        self.has_failed = True
        found = next(self._steps)
        self.has_failed = False
        self._move(token=uuid4().hex, has_greeted=True)
        return found

    def is_far_ahead_of(self, session: str, done: int) -> bool:
        """Of a desk in this process, whose parcels the runner doesn't carry, and so can't hold back."""
        return session == self._name and self._sequence - done >= _MOST_IN_FLIGHT

    def is_ahead_of(self, session: str, done: int) -> bool:
        """Whether any batch that it gave has yet to leave this desk."""
        return self._sequence > (done if session == self._name else 0)

    def close(self) -> None:
        self._steps.close()

    def _run(self) -> Generator[Step, None, None]:
        plan = self._plan
        if not self.place.has_greeted:
            yield Step(plan.shards.greet())
        if plan.target is None:
            serial = None
            reader = self._open_reader(self.place.position or Position())
        else:
            if self.place.position and self.place.serial is None:
                raise JobError(OTHER_OUTPUT)
            recovery = Recovery(self._broker, plan.target, plan.criteria, self.place.serial)
            with closing(recovery.writer):
                for seeds in recovery.seeds():
                    yield Step(list(plan.shards.seed(seeds)))
                reader = self._open_reader(recovery.position)
                serial = recovery.open(plan.job, reader.position())
            if plan.wanted:
                yield from self._replay(recovery)
        with closing(reader):
            while True:
                before = reader.watermark
                found = reader.read(_READ_SECONDS)
                serial = serial.next() if serial and found else serial
                self._move(serial=serial, position=reader.position())
                if found is None:
                    yield Step([])
                    continue
                parcel = self._parcel(found[0], serial=serial)
                yield Step(
                    list(plan.shards.judge(parcel, found[1], before)) if plan.shards.count else [], parcel
                )

    def _replay(self, recovery: Recovery) -> Iterator[Step]:
        """Further steps are only as far as the checkpoint, and the output topics may be ahead of it."""
        if self.place.serial is None and (start := recovery.start_of(self._plan.job)):
            self._move(serial=start.serial, position=start.position)
        if self.place.serial and self.place.position:
            for batch, verdicts in recovery.replay(self.place.serial, self.place.position):
                self._move(position=batch.position)
                yield Step([], self._parcel(batch, verdicts=verdicts.tobytes()))
        elif recovery.position.topics:
            LOGGER.warning(
                "With no savepoint, the job goes on from the last commit to its output topics. Its other"
                " steps get none of the records before that, though the last job may not have finished them."
            )

    def _open_reader(self, position: Position) -> Reader:
        self.reader = Reader(self._broker, self._plan.source, self._plan.criteria, position, self._clock)
        return self.reader

    def _parcel(self, batch: Batch, serial: Serial | None = None, verdicts: bytes | None = None) -> Parcel:
        self._sequence += 1
        return Parcel(self._name, self._sequence, batch, serial, verdicts)

    def _move(self, **changes: object) -> None:
        self.place = msgspec.structs.replace(self.place, **changes)

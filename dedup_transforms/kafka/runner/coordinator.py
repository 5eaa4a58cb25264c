"""The step that starts each attempt, paces the readers, and holds the runner's watermark and checkpoint.

It opens a generation, and has the lanes prepare until each has committed an entry. Then it gives the readers
ticks, or reads itself if there is only one. It follows the lanes' entries, and its watermark is the slowest
lane's. So the runner's never passes one that records are yet to be judged by.

A checkpoint falls between ticks, and no step has work in hand then. Whenever the runner hands back another
checkpoint than the last that it was given, it has restored one, and a new coordinator starts from there.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Final, NamedTuple
from uuid import uuid4

from msgspec.structs import replace

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER
from dedup_transforms.kafka.client.batch import Partition
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import Fenced, JobError
from dedup_transforms.kafka.protocol.changelog import Changelog, Tail
from dedup_transforms.kafka.protocol.entry import Entry, Generation
from dedup_transforms.kafka.protocol.generation import OTHER_OUTPUT, Held, Opening
from dedup_transforms.kafka.protocol.lane import Frontier
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import Place, Position, advance
from dedup_transforms.kafka.protocol.reader import with_first_places
from dedup_transforms.kafka.protocol.reading import Batch
from dedup_transforms.kafka.runner import names
from dedup_transforms.kafka.runner.checkpoint import ReaderCheckpoint
from dedup_transforms.kafka.runner.messages import Prepare, Sent, Tick, Topology
from dedup_transforms.kafka.runner.sharing import SharingReader, is_full
from dedup_transforms.log import LOGGER

_FOLLOW_SECONDS: Final = 0.02
_READS_IN_A_TICK: Final = 8


class Step(NamedTuple):
    sent: Sequence[Sent] = ()
    batch: Batch | None = None
    is_busy: bool = False
    """Whether another step has work at once."""


class Coordinator:
    def __init__(
        self, broker: Broker, topology: Topology, checkpoint: ReaderCheckpoint, clock: Callable[[], int]
    ) -> None:
        self.checkpoint, self.attempt = checkpoint, uuid4().hex
        self.has_failed = False
        self.own: SharingReader | None = None
        """Its own reader, once it reads."""
        self._broker, self._topology, self._plan, self._clock = broker, topology, topology.plan, clock
        self._watermarks: dict[int, int] = {}
        self._proven: Generation | None = None
        """As a lane has it that has committed a valid record."""
        self._steps = self._run_with_lanes() if topology.plan.target else self._run_alone()

    def step(self) -> Step:
        """Afterwards `checkpoint` counts what this gave as sent."""
        self.has_failed = True
        found = next(self._steps)
        self.has_failed = False
        self._move(token=uuid4().hex)
        return found

    def _run_alone(self) -> Generator[Step, None, None]:
        """With no writer there is no changelog, and only the checkpoint says how far the job has come."""
        if self.checkpoint.held and self.checkpoint.held.keyset:
            raise JobError(OTHER_OUTPUT)
        start = with_first_places(self._broker, self._plan.source, advance({}, self.checkpoint.places or ()))
        frontier = Frontier(self._plan, start, self.checkpoint.watermark, {})
        self._move(places=list(start.values()), held=None)
        yield self._prepare([None] * bool(self._topology.shards), start, frontier.watermark)
        for step in self._read(self._plan, start):
            if step.batch:
                frontier.advance(step.batch.spans)
                self._move(watermark=frontier.watermark)
            yield step

    def _run_with_lanes(self) -> Generator[Step, None, None]:
        target, held = self._plan.outputs, self.checkpoint.held
        if self.checkpoint.places is not None and held is None:
            raise JobError(OTHER_OUTPUT)
        if held and not held.keyset and self._topology.sends_keys:
            held = replace(held, numbers=[-1])  # release 0.2.0 kept its keys under other names
        opening = Opening(self._broker, self._plan, held, self._clock)
        if held:
            self.checkpoint.check(self._broker, target)
        elif opening.last and opening.last.generation.job != self._plan.job and self._are_steps_the_output():
            raise JobError(
                "only further steps take the unique records, and the last job may not have finished them."
                f" Start from its savepoint or checkpoint, or delete the topic {brief(target.progress)} to"
                " read the input again"
            )
        for _ in opening.steps():
            yield Step(is_busy=True)
        first, generation = opening.entries[0], opening.entries[0].generation
        start, watermark = self._start(first, opening.last)
        numbers = [held.of_lane(lane, generation) if held else -1 for lane in range(len(opening.entries))]
        held = Held(generation.history, generation.keyset, numbers, generation.lost)
        self._move(
            held=held, places=list(start.values()), generation=generation.id, number=first.number, tick=0
        )

        partitions = [(target.progress, lane) for lane in range(len(numbers))]
        with closing(Tail(self._broker, self._broker.ends(partitions))) as tail:
            preparing = self._prepare(opening.entries, start, watermark)
            while len(self._watermarks) < len(numbers):
                yield preparing
                self._follow(tail, _FOLLOW_SECONDS)
            if not self._topology.reader_keys:
                for step in self._read(opening.plan, start):
                    self._follow(tail, 0)
                    yield step
            while True:
                for _ in range(_READS_IN_A_TICK):
                    if not self._follow(tail, _FOLLOW_SECONDS):
                        break
                self._move(tick=self.checkpoint.tick + 1)
                tick = Tick(
                    self.attempt, self.checkpoint.tick, self._proven or generation, list(start.values())
                )
                yield Step([Sent(names.TICKS, key, tick) for key in self._topology.reader_keys])

    def _are_steps_the_output(self) -> bool:
        return "unique" in self._topology.wanted and not (
            self._plan.outputs.unique or self._plan.outputs.insert
        )

    def _start(self, first: Entry, before: Entry | None) -> tuple[Position, int]:
        """Where to read from, and the watermark there. Further steps are only as far as the checkpoint."""
        checkpoint, position, target = self.checkpoint, first.position, self._plan.outputs
        if any(own.offset > position.get(own.partition, own).offset for own in checkpoint.places or ()):
            raise JobError(OTHER_OUTPUT)
        if self._topology.wanted and checkpoint.places is not None:
            return _back_to(checkpoint.given(self._broker, target), position), checkpoint.watermark
        if self._topology.wanted and before and before.generation.job == self._plan.job:
            # A runner that restarts a job before its first checkpoint gives it none.
            log = Changelog(self._broker, (target.progress, 0))
            entries = log.since(lambda entry: entry.generation.job != self._plan.job)
            oldest = next(entry for entry in entries if entry.generation.job == self._plan.job)
            return _back_to(oldest.position, position), NEVER
        if self._topology.wanted and before:
            LOGGER.warning(
                "With no savepoint, the job goes on from the last commit to its outputs. Its other steps get"
                " none of the records before that, though the last job may not have finished them."
            )
        return position, max(first.watermark, checkpoint.watermark)

    def _prepare(self, openings: Sequence[Entry | None], start: Position, watermark: int) -> Step:
        held, greets, places = self.checkpoint.held, not self.checkpoint.has_greeted, list(start.values())
        self._move(has_greeted=True)
        return Step(
            [
                Sent(names.SHARES, key, Prepare(self.attempt, own, places, watermark, number, greets))
                for key, own, number in zip(
                    self._topology.lane_keys, openings, held.numbers if held else [-1], strict=False
                )
            ]
        )

    def _read(self, plan: Plan, start: Position) -> Iterator[Step]:
        self.own = SharingReader(self._broker, self._topology, plan, self.attempt, 0, start, self._clock)
        with closing(self.own.reader):
            while True:
                batch, sent = self.own.read()
                self._pass([span.end for span in batch.spans] if batch else [])
                yield Step(sent, batch, is_full(batch))

    def _follow(self, tail: Tail, timeout: float) -> bool:
        """Whether there were new entries."""
        assert self.checkpoint.held
        numbers = list(self.checkpoint.held.numbers)
        for lane, entry in (entries := tail.read(timeout)):
            if entry.generation.id != self.checkpoint.generation or entry.is_closed:
                raise Fenced
            numbers[lane], self._watermarks[lane] = entry.number, entry.watermark
            if entry.generation.proves(self._plan.parser):
                self._proven = entry.generation
            if lane == 0:
                self._pass([span.end for span in entry.spans])
                self._move(number=entry.number)
        self._move(held=replace(self.checkpoint.held, numbers=numbers))
        if len(self._watermarks) == len(numbers):
            self._move(watermark=max(self.checkpoint.watermark, min(self._watermarks.values())))
        return bool(entries)

    def _pass(self, places: list[Place]) -> None:
        if places:
            self._move(places=list(advance(advance({}, self.checkpoint.places or ()), places).values()))

    def _move(self, **changes: object) -> None:
        self.checkpoint = replace(self.checkpoint, **changes)


def _back_to(given: Position, settled: Position) -> Position:
    """A partition that was added since is read from its start. A topic that was added since stays."""
    topics = {name for name, _ in given}
    added: dict[Partition, Place] = {
        part: Place(part, own.topic_id, 0) for part, own in settled.items() if part[0] in topics
    }
    return settled | added | given

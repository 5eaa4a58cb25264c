"""Every start of a job opens a *generation* of lanes: after a crash, from a savepoint, or from nothing.

1. It checks that it may start, so that one which is refused disturbs nobody.
2. It fences lane 0, which also shuts out any other opening. It fences each other lane, and *closes* it with
   an entry, or a writer that was about to start could write more. It checks again.
3. If the keys are to be shared out otherwise, or must be taken from the unique topic, it writes them to the
   new lanes' partitions as a new *keyset*. Until it opens, those entries count for nothing.
4. It opens all the new lanes in one transaction, at the lowest of the old positions.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace as with_fields
from typing import Final
from uuid import uuid4

import msgspec
import numpy as np

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER, show_time
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.shard.messages import pick
from dedup_transforms.core.snapshot import ChangedSettings
from dedup_transforms.kafka.client.broker import Broker, require_topics
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.entry import Entry, Generation, Stretch, with_stretch
from dedup_transforms.kafka.protocol.older import Marks, OlderEntry
from dedup_transforms.kafka.protocol.outputs import OutputTopics
from dedup_transforms.kafka.protocol.plan import INLINE, Plan
from dedup_transforms.kafka.protocol.position import is_unread, lowest
from dedup_transforms.kafka.protocol.reader import with_first_places
from dedup_transforms.kafka.protocol.takeover import Takeover
from dedup_transforms.kafka.protocol.writer import Fence

OTHER_OUTPUT: Final = (
    "the savepoint has judged records that these outputs don't account for: it was taken with other outputs,"
    " or with records in flight. Start without it, and the job rebuilds its keys from the progress topic"
)
_JOBS_REMEMBERED: Final = 4
_ROWS_IN_A_COMMIT: Final = 200_000

Lanes = list[tuple[Changelog, Entry]]
"""Each lane's changelog, with its last entry."""


class Held(msgspec.Struct, frozen=True, array_like=True):
    """The marks that a job has already. It is stored: see docs/internals/formats.md."""

    history: str
    keyset: str
    numbers: list[int]
    """For each lane, it has those of the entries up to this one."""
    lost: int = NEVER

    def of_lane(self, lane: int, generation: Generation) -> int:
        return self.numbers[lane] if self.keyset == generation.keyset else -1


def continuing(plan: Plan, generation: Generation) -> Plan:
    """The plan, reading records as this generation does. Raises JobError if its settings are others."""
    try:
        settings = plan.settings.continuing(generation.settings)
        return with_fields(plan, settings=settings, is_proven=generation.proves(plan.parser))
    except ChangedSettings as error:
        raise JobError(
            f"the outputs were written with other settings: {error.changes}. Put them back, or delete the"
            f" topic {brief(plan.outputs.progress)} to take over from the unique topic alone"
        ) from None


def _is_blank(last: Entry) -> bool:
    """Nothing depends on its settings yet, so they may be mended."""
    return not isinstance(last, OlderEntry) and is_unread(last.places) and last.newest == NEVER


class Opening:
    """Making one is the first check, and `steps` are the rest.

    `plan` reads records as the stored marks need. After the steps, `entries` are the lanes' first.
    """

    def __init__(self, broker: Broker, plan: Plan, held: Held | None, clock: Callable[[], int]) -> None:
        self._broker, self._given, self._held, self._clock = broker, plan, held, clock
        self.plan, self._target, self._rules = plan, plan.outputs, plan.settings.rules
        self.entries: list[Entry] = []
        require_topics(broker, plan.source.topics)
        self._outputs = OutputTopics(broker, plan, clock())
        self._outputs.make_progress()
        self.log = log = Changelog(broker, (self._target.progress, 0), stable=True)
        self.last = log.last()
        """Lane 0's, before any fencing."""
        self._check(log, [(log, self.last)] if self.last else [])

    def steps(self) -> Iterator[None]:
        """They are short, so that a runner can take checkpoints between them."""
        self._outputs.fit_progress()
        with closing(Fence(self._broker, self._given, 0)) as fence:
            lanes = [(fence.log, fence.last)] if fence.last else []
            for lane in range(1, fence.last.generation.routing.lanes if fence.last else 0):
                yield
                lanes.append(self._close(lane, lanes[0][1]))
            takeover = self._check(fence.log, lanes)
            lasts = [last for _, last in lanes]
            first = self._first_entry(lasts, takeover)
            if takeover:
                yield from self._share_out(fence, first, takeover.marks())
            elif first.generation.keyset != lasts[0].generation.keyset:
                yield from self._share_out(fence, first, self._marks_of(lanes, first.floor))
            else:
                shared = {
                    name: getattr(first, name) for name in ("generation", "places", "watermark", "unique")
                }
                self.entries = [last.next(**shared, is_closed=False) for last in lasts]
            self._commit(fence, self.entries)

    def _close(self, lane: int, first: Entry) -> tuple[Changelog, Entry]:
        with closing(Fence(self._broker, self._given, lane)) as fence:
            if (last := fence.last) is None:
                raise self._emptied()
            if last.generation.id != first.generation.id:
                raise Interrupted("another job has started meanwhile")
            if not last.is_closed:
                fence.commit(last := last.next(is_closed=True))
            return fence.log, last

    def _check(self, log: Changelog, lanes: Lanes) -> Takeover | None:
        """Raises JobError if the job may not start. Marks that are gone leave the last entries' stretches."""
        held, last = self._held, lanes[0][1] if lanes else None
        if last is None and log.start:
            raise self._emptied()
        if held and not (last and held.history == last.generation.history and held.numbers[0] <= last.number):
            raise JobError(OTHER_OUTPUT)
        self.plan = self._given
        if last:
            if self.plan.job in last.generation.replaced:
                raise JobError(
                    "another job was started on the same outputs, and has replaced this one: cancel it"
                )
            if (table := last.generation.table) and not (
                self._target.table or self._target.allow_lost_output
            ):
                raise JobError(
                    f"the job has filled the table {brief(table)}, which would lack the next records: give"
                    " its --output-db and --output-table. To leave it, start once with --allow-lost-output"
                )
            if held or not all(_is_blank(own) for _, own in lanes):
                self.plan = continuing(self.plan, last.generation)
        if last is None or isinstance(last, OlderEntry):
            number = held.numbers[0] if held else None
            return Takeover(self._broker, self.plan, self._outputs, log, last, number)
        self._lost = max(self._note_losses(lane, *own) for lane, own in enumerate(lanes))
        return None

    def _note_losses(self, lane: int, log: Changelog, last: Entry) -> int:
        """Returns the newest time of the lane's marks that are only in the savepoint."""
        is_cut = bool(last.stretches) and last.stretches[0].offset < log.start
        first = (log.first_number() or 0) if is_cut else 0
        gone = [stretch for stretch in last.stretches if stretch.offset < log.start and stretch.first < first]
        held, lost = self._held, last.generation.lost
        is_held = held is not None and (lost <= held.lost or not self._matters(lost, last))
        if gone:
            last.stretches, last.forgotten = last.stretches[len(gone) :], gone[-1].newest
            is_held &= held is not None and held.of_lane(lane, last.generation) >= gone[-1].last
            lost = max(lost, gone[-1].newest)
        if not self._matters(lost, last):
            return NEVER
        if is_held:
            return lost
        if (since := self._target.seen_since) is None or since <= lost:
            raise JobError(
                f"retention has removed entries of {brief(self._target.progress)}, and their keys could"
                f" come out again. Give --seen-since {show_time(lost + 1)} (seen_since=), or later: earlier"
                " records then go to the late output"
            )
        last.floor = self._rules.floor_for_seeds(since)
        return NEVER

    def _matters(self, time: int, last: Entry) -> bool:
        return time != NEVER and self._rules.outlasts(time, last.floor)

    def _emptied(self) -> JobError:
        return JobError(
            f"retention has emptied {brief(self._target.progress)}, so the job's place in the input is lost."
            " Delete that topic to take over from the unique topic alone, which may repeat records in the"
            " other outputs"
        )

    def _first_entry(self, lasts: list[Entry], takeover: Takeover | None) -> Entry:
        """What the new lanes have in common. Its number and floor are for a new keyset."""
        plan, old = self.plan, lasts[0].generation if lasts else None
        position = with_first_places(self._broker, plan.source, lowest([last.position for last in lasts]))
        highest = [last.highest() for last in lasts]
        overlap = {part: max((own.get(part, 0) for own in highest), default=0) for part in position}
        replaced = old.replaced if old else []
        if old and INLINE not in (plan.job, old.job) and old.job != plan.job:
            replaced = [*replaced, old.job][-_JOBS_REMEMBERED:]
        generation = Generation(
            id=uuid4().hex,
            job=plan.job,
            replaced=replaced,
            history=old.history if old else uuid4().hex,
            keyset=old.keyset if old and not takeover and old.routing == plan.routing else uuid4().hex,
            routing=plan.routing,
            settings=plan.settings.describe(),
            parser=old.parser if old else "",
            table=self._target.table,
            overlap=[(part, offset) for part, offset in overlap.items() if offset > position[part].offset],
            lost=takeover.lost if takeover else self._lost,
        )
        if takeover:
            floor = takeover.floor
        else:  # as low as the marks that are listed allow: the slowest lane has records yet to judge
            gone = [last.forgotten for last in lasts if last.forgotten > generation.lost]
            floor = max([min(last.floor for last in lasts), *(time + self._rules.span for time in gone)])
        return Entry(
            generation=generation,
            number=max((last.number for last in lasts), default=-1) + 1,
            places=list(position.values()),
            watermark=min((last.watermark for last in lasts), default=NEVER),
            floor=floor,
            unique=self._outputs.unique_ends([place for last in lasts for place in last.unique]),
        )

    def _marks_of(self, lanes: Lanes, floor: int) -> Iterator[Marks]:
        ledger = new_ledger(self._rules)
        for log, last in lanes:
            live = [stretch for stretch in last.stretches if self._rules.outlasts(stretch.newest, floor)]
            for entry in log.changes(last.generation.keyset, live):
                yield from map(ledger.decode, entry.changes)

    def _share_out(self, fence: Fence, first: Entry, marks: Iterable[Marks]) -> Iterator[None]:
        """Writes a new keyset, and leaves the entries that would open it."""
        ledger, routing = new_ledger(self._rules), self.plan.routing
        partitions = [(self._target.progress, lane) for lane in range(routing.lanes)]
        self.entries = [msgspec.structs.replace(first, changes=[]) for _ in partitions]
        pending = 0

        def commit() -> None:
            ends, now = self._broker.ends(partitions), self._clock()
            for entry, partition in zip(self.entries, partitions, strict=True):
                added = Stretch(ends[partition], entry.number, entry.number, entry.newest, now)
                entry.stretches = with_stretch(entry.stretches, added)
            self._commit(fence, [msgspec.structs.replace(entry, is_preparing=True) for entry in self.entries])
            self.entries = [entry.next() for entry in self.entries]

        for rows, versions in marks:
            owners = np.where(self._rules.outlasts(rows[:, TIME], first.floor), routing.lanes_of(rows), -1)
            for lane, entry in enumerate(self.entries):
                if len(own := np.flatnonzero(owners == lane)):
                    entry.changes.append(ledger.encode(rows[own], pick(versions, own)))
                    entry.newest = max(entry.newest, int(rows[own, TIME].max()))
                    pending += len(own)
            if pending >= _ROWS_IN_A_COMMIT:
                commit()
                pending = 0
            yield
        if pending:
            commit()

    def _commit(self, fence: Fence, entries: list[Entry]) -> None:
        for lane, entry in enumerate(entries[1:], 1):
            fence.transactor.send(self._target.progress, entry.as_records(), lane)
        fence.commit(entries[0])

"""Delivering the late records whose keys never came out, beside the job, and with no word to it.

The job never learns of a recovered key, and needn't. A record is taken only once every lane's floor is past
its span, so that the job would have forgotten its key by now had it come on time. Floors never fall below
the lowest of them, so all that the key could match is in the unique topic already, or late for ever.

Only a takeover starts with no floor, and it reads the unique topic. It waits for a transaction that is open
there, and one that opens after the progress topic was deleted is never committed.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import LATEST, NEVER
from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.rules.ledger import Ledger
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import CONFLICTS, DUPLICATES, UNIQUE
from dedup_transforms.core.rules.table import HIGH, TIME
from dedup_transforms.kafka.client.batch import Columns, Offsets, Partition
from dedup_transforms.kafka.client.broker import scan
from dedup_transforms.kafka.client.transactor import Transactor
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol import headers
from dedup_transforms.kafka.protocol.entry import Entry
from dedup_transforms.kafka.protocol.older import OlderEntry
from dedup_transforms.kafka.protocol.outputs import TIMESTAMP_HEADER, OutputTopics
from dedup_transforms.kafka.protocol.position import ERA
from dedup_transforms.kafka.protocol.reading import read_records
from dedup_transforms.kafka.prove.scanner import Chunk, Progress, Scanner, restore_timestamp


class Bookmark(msgspec.Struct):
    """How far one partition of the late topic is done. It is stored: see docs/internals/formats.md."""

    partition: Partition
    topic_id: str
    offset: int = 0
    """All records before it are done."""
    steps: list[tuple[int, int]] = []
    """So are those before the offset of a step whose span its floor had passed."""

    def advance(self, offset: int, floor: int, waiting: int) -> None:
        self.offset = min(offset, waiting)
        higher = [step for step in self.steps if step[0] > offset or step[1] > floor]
        self.steps = [step for step in (*higher, (offset, floor)) if step[0] > self.offset]


class State(msgspec.Struct):
    format: Literal[1] = 1
    bookmarks: list[Bookmark] = []
    left: int = 0
    """How many records all runs have left for good."""


class Recovery:
    """`counts` are by output, and of those "waiting", "uncertain" or "unreadable", which have `examples`."""

    def __init__(self, scanner: Scanner, clock: Callable[[], int]) -> None:
        plan = scanner.plan
        self._scanner, self._broker, self._clock = scanner, scanner.broker, clock
        self._target, self._state_topic = plan.outputs, f"{plan.outputs.name}-dedup-recovered"
        self._progress = Progress(self._broker, plan)
        if isinstance(self._progress.lasts[0], OlderEntry):
            raise JobError("the progress is that of release 0.2.0: start the job under this one first")
        if (table := self._progress.lasts[0].generation.table) not in ("", self._target.table):
            raise JobError(
                f"the job fills the table {brief(table)}, which would lack the recovered records: give its"
                " --output-db and --output-table"
            )
        self._plan, self._rules = self._progress.plan, plan.settings.rules
        self._inputs, self._outputs = plan.source.topics, OutputTopics(self._broker, plan, clock())
        self._outputs.unique_ends([place for last in self._progress.lasts for place in last.unique])
        self.floor = min(last.floor for last in self._progress.lasts)
        self.whole_from = NEVER
        """The original of an earlier record may not be in the unique topic."""
        self.state, self.missed = State(), False
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}

    def run(self, writes: bool) -> None:
        scanner, broker, late = self._scanner, self._broker, self._target.topics["late"]
        with ExitStack() as stack:
            transactor = stack.enter_context(closing(self._fence())) if writes else None
            self._load(stable=not writes)
            ends = broker.ends(scanner.partitions(late))
            topic = scanner.topics[late]
            known = {
                own.partition: own for own in self.state.bookmarks if not topic.is_other_than(own.topic_id)
            }
            bookmarks = {part: known.get(part) or Bookmark(part, topic.id) for part in ends}
            self.state.bookmarks = list(bookmarks.values())
            earliest = broker.starts(ends)
            self.missed = any(earliest[part] > own.offset for part, own in bookmarks.items())
            starts = {part: max(earliest[part], own.offset) for part, own in bookmarks.items()}
            before = deepcopy(self.state)
            ledger = self._look_up(starts, ends, before)
            waiting = dict(ends)
            for chunk in scanner.read(starts, ends):
                outputs = self._judge(chunk, before, ledger, waiting)
                for spot in chunk.spots[np.diff(chunk.spots // ERA, append=-1) != 0].tolist():
                    name, number, offset = scanner.locate(spot)
                    bookmarks[name, number].advance(offset + 1, self.floor, waiting[name, number])
                self._commit(transactor, outputs)
            for partition, end in ends.items():  # past the last markers too
                bookmarks[partition].advance(end, self.floor, waiting[partition])
            if self.state != before:
                self._commit(transactor, {})

    def _fence(self) -> Transactor:
        """Shuts out any other recovery, whose last commit is then the last."""
        if not self._broker.topics([self._state_topic]):
            config = {"cleanup.policy": "compact", "unclean.leader.election.enable": "false"}
            self._broker.create(self._state_topic, 1, config, self._progress.topic.replicas)
        topics = {*self._target.topics.values(), self._state_topic}
        return self._broker.transactor(f"{self._target.transactional_id(0)}:recover", topics, squeezes=True)

    def _load(self, stable: bool) -> None:
        broker, name, last = self._broker, self._state_topic, None
        partitions = [(found, 0) for found in broker.topics([name])]
        for fetch in scan(broker, broker.starts(partitions), broker.ends(partitions, stable)):
            last = fetch.records.values[-1] if fetch.runs else last
        try:
            self.state = msgspec.msgpack.decode(last, type=State) if last else State()
        except msgspec.DecodeError as error:
            raise JobError(f"{brief(name)} holds a record that this release didn't write: {error}") from None

    def _read(self, chunk: Chunk, state: State) -> tuple[Reading, NDArray[np.bool_]]:
        """Also returns which records no earlier run has done. Another program's never waits."""
        reading = read_records(self._plan.settings, chunk.records, LATEST)
        for at, problem in reading.problems.items():
            if _source_topic(dict(chunk.records.headers[at] or ()).get(headers.SOURCE)) in self._inputs:
                raise JobError(
                    f"{self._scanner.show(chunk.spots[at])} can't be read, though the job could read it:"
                    f" {problem}. Give the job's own flags, with its --schema-registry or --parse"
                )
        times, is_new = np.full(len(chunk.spots), NEVER), np.ones(len(chunk.spots), np.bool_)
        times[reading.valid] = reading.rows[:, TIME]
        for bookmark in state.bookmarks:
            for offset, floor in bookmark.steps:
                is_below = self._scanner.are_below(chunk.spots, {bookmark.partition: offset})
                is_new &= ~is_below | (self._rules.outlasts(times, floor) & (times != NEVER))
        return reading, is_new

    def _look_up(self, starts: Offsets, ends: Offsets, state: State) -> Ledger:
        """What the unique topic holds of the keys of the late records that are due."""
        scanner, unique = self._scanner, self._target.name
        ledger, wanted = new_ledger(replace(self._rules, max_keys=None)), [np.empty(0, np.int64)]
        for chunk in scanner.read(starts, ends):
            reading, is_new = self._read(chunk, state)
            is_due = is_new[reading.valid] & ~self._rules.outlasts(reading.rows[:, TIME], self.floor)
            wanted.append(reading.rows[is_due, HIGH])
        if not len(halves := np.unique(np.concatenate(wanted))):
            return ledger
        ends = self._broker.ends(scanner.partitions(unique))
        starts = self._broker.starts(ends)
        self.whole_from = self._find_whole_from(starts)
        for records, spots, _ in scanner.read(starts, ends):
            reading = read_records(self._plan.settings, records, LATEST, seeds=True)
            for at, problem in reading.problems.items():
                if (since := self._target.seen_since) is None or records.timestamps[at] * 1000 >= since:
                    raise JobError(
                        f"{scanner.show(spots[at])} can't be read, so its key could come out again:"
                        f" {problem}. If another program wrote it, give a later --seen-since"
                    )
            own = reading.rows[:, HIGH]
            is_wanted = halves.take(halves.searchsorted(own), mode="clip") == own
            ledger.apply([ledger.encode(reading.rows[is_wanted])])
        return ledger

    def _find_whole_from(self, starts: Offsets) -> int:
        """An entry knows the ends of the unique topic, and its lane's newest time by then."""
        topic, progress = self._scanner.topics[self._target.name], self._progress

        def is_before_a_loss(entry: Entry) -> bool:
            ends = {place.partition: place.offset for place in entry.unique}
            is_other = any(place.offset and topic.is_other_than(place.topic_id) for place in entry.unique)
            return is_other or any(ends.get(partition, 0) < start for partition, start in starts.items())

        times = [NEVER if progress.logs[0].start else progress.first.floor]  # from an earlier --seen-since
        if self._target.seen_since is not None:
            times.append(self._rules.floor_for_seeds(self._target.seen_since))
        was_replaced = any(topic.is_other_than(place.topic_id) for place in progress.first.unique)
        for log in progress.logs if was_replaced or any(starts.values()) else ():
            entry = next((own for own in log.since(is_before_a_loss) if not is_before_a_loss(own)), None)
            if entry := entry or log.last():
                times += [entry.newest + self._rules.span, entry.floor]
        return max(times)

    def _judge(self, chunk: Chunk, state: State, ledger: Ledger, waiting: Offsets) -> dict[str, Chunk]:
        """Lowers `waiting` to the first record of each partition that a later run must look at."""
        reading, is_new = self._read(chunk, state)
        kinds, times = np.full(len(is_new), "unreadable", "U10"), reading.rows[:, TIME]
        is_own = [
            not own or _source_topic(own) in self._inputs for own in chunk.records.header(headers.SOURCE)
        ]
        kinds[reading.valid] = np.where(times < self.whole_from, "uncertain", "due")
        kinds[reading.valid[self._rules.outlasts(times, self.floor)]] = "waiting"
        kinds[~np.array(is_own)], kinds[~is_new] = "unreadable", "done"
        is_due = kinds[reading.valid] == "due"
        verdicts = ledger.judge(reading.rows[is_due], NEVER).verdicts
        for verdict in (UNIQUE, DUPLICATES, CONFLICTS):
            kinds[reading.valid[is_due][verdicts == verdict]] = verdict.output
        for spot in chunk.spots[kinds == "waiting"].tolist():
            name, number, offset = self._scanner.locate(spot)
            waiting[name, number] = min(waiting[name, number], offset)
        for kind, first, count in zip(*np.unique(kinds, return_index=True, return_counts=True), strict=True):
            self.counts[str(kind)] += int(count)
            self.examples.setdefault(str(kind), self._scanner.show(chunk.spots[first]))
            self.state.left += int(count) * (kind in ("uncertain", "unreadable"))
        return {own.output: chunk.take(kinds == own.output) for own in (UNIQUE, DUPLICATES, CONFLICTS)}

    def _commit(self, transactor: Transactor | None, outputs: dict[str, Chunk]) -> None:
        if transactor is None:
            return

        def send(output: str, records: Columns) -> None:
            if len(records) and (topic := self._target.topics.get(output)):
                self._outputs.restamp(topic, records, self._clock())
                transactor.send(topic, records)
                transactor.flush()  # so that an audit never meets a repeat before its original

        for output, (records, spots, _) in outputs.items():
            for at, spot in enumerate(spots.tolist()):
                restore_timestamp(records, at)
                kept = [header for header in records.headers[at] or () if header[0] != TIMESTAMP_HEADER]
                records.headers[at] = [*kept, (headers.RECOVERED, self._scanner.show(spot).encode())]
            insert = self._target.insert if output == "unique" and len(records) else None
            problems = insert(records) if insert else {}
            refused = records.take(list(problems))
            for at, problem in enumerate(problems.values()):
                refused.add_headers(at, *headers.reason(problem))
            self.counts["failed"] += len(refused)
            send(output, records)
            send("invalid", refused)
        name = self._target.progress
        if not (found := self._broker.topics([name])) or found[name].is_other_than(self._progress.topic.id):
            raise JobError(f"{brief(name)} was deleted meanwhile: recover again once the job has taken over")
        state = msgspec.msgpack.encode(self.state)
        transactor.send(self._state_topic, Columns([b"state"], [state], [0], [None]), 0)
        transactor.commit()


def _source_topic(header: bytes | None) -> str:
    return (header or b"").rsplit(b":", 2)[0].decode(errors="replace")

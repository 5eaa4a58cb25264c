"""The DoFns around the readers, and around each lane's sequencer and committer."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, Final

import apache_beam as beam
import msgspec
import numpy as np
from apache_beam.coders import BytesCoder
from apache_beam.transforms import userstate
from apache_beam.utils.timestamp import Timestamp

from dedup_transforms.beam.runtime.reporting import count, gauge, report_invalid
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.micros import LATEST
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.core.shard.ladder import END_OF_TIME, START_OF_TIME
from dedup_transforms.core.shard.messages import encode
from dedup_transforms.kafka.beam.parts import (
    BATCHES_IN_A_CALL,
    COMMITTERS,
    SECONDS_IN_A_CALL,
    Parts,
    WiredFn,
    element_stamps,
    tagged,
)
from dedup_transforms.kafka.client.cursor import MOST_RECORDS
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol.generation import continuing
from dedup_transforms.kafka.protocol.lane import JudgedBatch
from dedup_transforms.kafka.protocol.position import advance
from dedup_transforms.kafka.protocol.reading import Problem
from dedup_transforms.kafka.runner import messages, names
from dedup_transforms.kafka.runner.committer import Committer, CommitterState
from dedup_transforms.kafka.runner.messages import Prepare, Sent, Tick
from dedup_transforms.kafka.runner.sequencer import LOST_MEMORY, Sequencer
from dedup_transforms.kafka.runner.sharing import FULL_BATCH, SharingReader, is_full

_INVALID_BEFORE: Final = Problem("unparseable", "it was invalid when it was first read")
# Nothing is stored in it. A runner gives all of a key's elements to one worker only if a step has state.
_KEYED: Final = userstate.ReadModifyWriteStateSpec(names.ATTEMPT_STATE, BytesCoder())

_READERS: Final = Parts[SharingReader]()
_SEQUENCERS: Final = Parts[Sequencer]()
_decode_state: Final = msgspec.msgpack.Decoder(CommitterState).decode


class ReadFn(WiredFn):
    """Ticks that came while it read are in one bundle, and only the first counts. So they never queue up."""

    def start_bundle(self) -> None:
        self._have_read: set[int] = set()

    def process(self, message: tuple[int, bytes], _: Any = beam.DoFn.StateParam(_KEYED)) -> Iterator[Any]:
        if (key := message[0]) in self._have_read:
            return
        self._have_read.add(key)
        tick = messages.decode_tick(message[1])
        sharing = _READERS.get(self.wired().job, key, tick.attempt, lambda: self._new_reader(key, tick))
        sharing.reader.is_proven = tick.generation.proves(self.wired().topology.plan.parser)
        deadline = time.monotonic() + SECONDS_IN_A_CALL
        for _batch in range(BATCHES_IN_A_CALL):
            batch, sent = sharing.read(tick.number)
            yield from _outputs(sent)
            if not is_full(batch) or sharing.reader.unread < FULL_BATCH or time.monotonic() > deadline:
                break  # one that had caught up would go on to send many small batches
        if sharing.reader.lag is not None:
            gauge("kafka_lag", sharing.reader.lag)

    def _new_reader(self, key: int, tick: Tick) -> SharingReader:
        broker, topology = self.wired().for_a_part()
        plan, number = continuing(topology.plan, tick.generation), topology.reader_keys.index(key)
        return SharingReader(
            broker, topology, plan, tick.attempt, number, advance({}, tick.start), wall_clock
        )


class SequenceFn(WiredFn):
    def process(self, message: tuple[int, bytes], _: Any = beam.DoFn.StateParam(_KEYED)) -> Iterator[Any]:
        key, received = message[0], messages.decode_for_sequencer(message[1])

        def make() -> Sequencer:
            if not isinstance(received, Prepare):
                raise Interrupted(LOST_MEMORY)
            return Sequencer(*self.wired().for_a_part(), key, received)

        yield from _outputs(_SEQUENCERS.get(self.wired().job, key, received.attempt, make).receive(received))


class CommitFn(WiredFn):
    """A bundle ends before each checkpoint, and with it all that is whole is committed."""

    STATE = userstate.ReadModifyWriteStateSpec(names.COMMITTER_STATE, BytesCoder())
    END = userstate.TimerSpec(names.END_TIMER, beam.TimeDomain.WATERMARK)

    def start_bundle(self) -> None:
        self._committers: dict[int, Committer] = {}

    def process(
        self,
        message: tuple[int, bytes],
        state: Any = beam.DoFn.StateParam(STATE),
        end: Any = beam.DoFn.TimerParam(END),
    ) -> Iterator[Any]:
        key, received = message[0], messages.decode_for_committer(message[1])
        if not (stored := state.read()):
            end.set(Timestamp(micros=END_OF_TIME))
        wired, attempt = self.wired(), received.attempt
        committer = self._committers[key] = COMMITTERS.get(
            wired.job, key, attempt, lambda: Committer(*wired.for_a_part(), key, attempt, wall_clock)
        )
        committer.check(_decode_state(stored) if stored else CommitterState())
        committer.add(received)
        state.write(encode(committer.state))
        if committer.records_to_commit >= MOST_RECORDS:
            yield from self._commit(committer)

    def finish_bundle(self) -> Iterator[Any]:
        for committer in self._committers.values():
            yield from self._commit(committer)
        self._committers.clear()

    @userstate.on_timer(END)
    def on_end(self) -> None:
        raise JobError(
            "the reader is gone: the runner did not restore it, as when a savepoint is from another version"
            " of Beam. Start without the savepoint"
        )

    def _commit(self, committer: Committer) -> Iterator[Any]:
        whole, topology = committer.commit(), self.wired().topology
        count("kafka_commits", bool(whole and topology.plan.target))
        for judged in whole:
            yield from self._give(judged)
            if "matches" in topology.wanted:
                yield from self._explain(judged)

    def _give(self, judged: JudgedBatch) -> Iterator[Any]:
        batch, topology = judged.batch, self.wired().topology
        for verdict in topology.plan.settings.verdicts:
            positions = np.flatnonzero(judged.verdicts == verdict).tolist()
            if verdict is Verdict.INVALID:
                problems = [batch.problems.get(at, _INVALID_BEFORE) for at in positions]
                for problem in problems:
                    report_invalid(problem.reason)
            else:
                is_latest = verdict is Verdict.UNIQUE and topology.plan.settings.keeps_latest
                count("latest" if is_latest else verdict.output, len(positions))
            if positions and verdict.output in topology.wanted:
                stamps = element_stamps(batch, max(judged.watermark, START_OF_TIME))
                elements: list[Any] = batch.records.take(positions).elements()
                if verdict is Verdict.INVALID:
                    pairs = zip(elements, map(msgspec.structs.asdict, problems), strict=True)
                    elements = [beam.Row(element=element, **why) for element, why in pairs]
                for at, element in zip(positions, elements, strict=True):
                    yield tagged(verdict.output, element, stamps[at])

    def _explain(self, judged: JudgedBatch) -> Iterator[Any]:
        """A batch that is given again after a restore has its verdicts, but not the times that were held."""
        stamps = element_stamps(judged.batch, min(max(judged.watermark, START_OF_TIME), LATEST))
        for at in np.flatnonzero(np.isin(judged.verdicts, (Verdict.DUPLICATES, Verdict.CONFLICTS))).tolist():
            element, held = judged.batch.records.element(at), judged.held_times.get(at)
            row = beam.Row(
                element=element,
                output=Verdict(judged.verdicts[at]).output,
                key=self.wired().topology.plan.settings.key_of(element),
                held_time=None if held is None else Timestamp(micros=held),
            )
            yield tagged("matches", row, stamps[at])


def _outputs(sent: Iterable[Sent]) -> Iterator[Any]:
    return (beam.pvalue.TaggedOutput(tag, (key, encode(message))) for tag, key, message in sent)

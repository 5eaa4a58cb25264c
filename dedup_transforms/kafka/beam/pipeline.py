"""What joins a `ReadKafka`, the transform that it feeds, and their writer, while they are built.

The reader follows the times that the deduplicating transform reads, and starts where the writer has come to.
Those are applied after it, so its steps are wired last of all. The graph is the same at every parallelism,
and runner/messages.py draws it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Literal
from uuid import uuid4

import apache_beam as beam
from apache_beam.typehints.row_type import RowTypeConstraint

from dedup_transforms.beam.runtime.explain import MATCH_ROW
from dedup_transforms.beam.runtime.feed import FeedStep, feed_of
from dedup_transforms.beam.runtime.inputs import runs_on, runs_on_flink
from dedup_transforms.beam.runtime.internals import before_run, is_read, name_as_output_of, pin_transform_id
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.records.times import read_seen_since
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.beam.coordinate_fn import CoordinateFn
from dedup_transforms.kafka.beam.flink import Flink
from dedup_transforms.kafka.beam.lane_fns import CommitFn, ReadFn, SequenceFn
from dedup_transforms.kafka.beam.parts import WiredFn, Wiring
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.protocol.outputs import OutputTopics
from dedup_transforms.kafka.protocol.plan import Insert, Plan, Routing, Source, Target, check_topics
from dedup_transforms.kafka.records import KafkaRecord, is_keyed_as_in_kafka
from dedup_transforms.kafka.runner import names
from dedup_transforms.kafka.runner.messages import Topology, to_committer
from dedup_transforms.log import LOGGER

Lanes = int | Literal["auto"] | None

_LOCAL: Final = ("PrismRunner", "SwitchingDirectRunner")
_MESSAGE: Final = beam.typehints.KV[int, bytes]
_ERROR_ROW: Final = RowTypeConstraint.from_fields(
    [("element", KafkaRecord), ("msg", str), ("stack", str), ("reason", str)]
)


@dataclass(frozen=True)
class Writing:
    """The writer's settings, besides its topics."""

    seen_since: object = None
    lanes: Lanes = None
    allow_lost_output: bool = False
    insert: Insert | None = None
    discards_tombstones: bool = False
    has_trial: bool = False

    def __post_init__(self) -> None:
        read_seen_since(self.seen_since)  # its meaning is checked once the transform is known
        if self.lanes not in (None, "auto") and not (type(self.lanes) is int and self.lanes > 0):
            raise SettingError(
                '$lanes must be "auto" or a number from 1, not $given', given=brief(self.lanes)
            )


class KafkaFeed:
    def __init__(self, client: ClientSettings, source: Source) -> None:
        self.client, self._source = client, source
        self.outputs: dict[str, beam.PCollection] = {}
        self._topics: dict[str, str] = {}
        self._settings, self._shards, self._sends_keys = Settings(), 0, False
        self._writing = Writing()
        self._seen_since: int | None = None
        self._checks_topics, self._job = False, uuid4().hex

    def read(self, begin: Any) -> beam.PCollection:
        beam.coders.registry.register_coder(KafkaRecord, beam.coders.RowCoder)
        start, tags = begin | names.START >> beam.Impulse(), (names.TICKS, names.SHARES, names.PENDING)
        self._read = self._apply(start, names.COORDINATE, CoordinateFn(), *tags, main=names.RECORDS)
        self._records = self._read[names.RECORDS]
        self._records.element_type = KafkaRecord
        self._flink = Flink(self._records.pipeline.options) if runs_on_flink(self._records) else None
        return self._records

    def can_deduplicate(self, records: beam.PCollection) -> bool:
        """Once, and only on a runner that restores all steps together or not at all."""
        if records is not self._records:
            return False
        if runs_on(records, "FnApiRunner", "BundleBasedDirectRunner"):
            raise ValueError("this runner never hands on an endless read: use FlinkRunner or PrismRunner")
        if runs_on(records, "SwitchingDirectRunner"):
            LOGGER.warning(
                "ReadKafka needs Prism here. If DirectRunner can't get it, it falls back to a runner on which"
                " nothing comes out: give --runner=PrismRunner to be told."
            )
        return not self.outputs and (self._flink is not None or runs_on(records, *_LOCAL))

    def deduplicate(
        self,
        settings: Settings,
        shards: int,
        sends_keys: bool,
        judge: Callable[[beam.PCollection], beam.PCollection],
        explains: bool = False,
    ) -> dict[str, beam.PCollection]:
        self._settings, self._shards, self._sends_keys = settings, shards, sends_keys
        if self._flink:
            self._flink.checkpoint_between_batches()
        read = self._apply(self._read[names.TICKS], names.READ, ReadFn(), names.SHARES, names.PENDING)
        shares = (self._read[names.SHARES], read[names.SHARES]) | names.GATHER_SHARES >> beam.Flatten()
        sequenced = self._apply(shares, names.SEQUENCE, SequenceFn(), names.PACKS, names.PENDING)
        name_as_output_of(sequenced[names.PACKS], self._records)  # as savepoints have it
        to_lanes = beam.Map(to_committer).with_output_types(_MESSAGE)
        judged = judge(sequenced[names.PACKS]) | names.TO_COMMITTER >> to_lanes
        pending = [step[names.PENDING] for step in (self._read, read, sequenced)]
        messages = (*pending, judged) | names.GATHER_BATCHES >> beam.Flatten()

        tags = [verdict.output for verdict in settings.verdicts] + ["matches"] * explains
        committed = self._apply(messages, names.COMMIT, CommitFn(), *tags)
        for tag in tags:
            self.outputs[tag] = committed[tag]
            self.outputs[tag].element_type = {"invalid": _ERROR_ROW, "matches": MATCH_ROW}.get(
                tag, KafkaRecord
            )
        self.settled = committed[names.SETTLED]
        before_run(self._records.pipeline, self._check)
        return dict(self.outputs)

    def add_topic(self, output: str, topic: str) -> None:
        if output == "matches":
            raise ValueError("write duplicates and conflicts: with explain, their headers hold the matches")
        if output in self._topics:
            raise ValueError(f"the output {output} already goes to the topic {brief(self._topics[output])}")
        if output not in self.outputs:
            raise SettingError(f"${output} is not an output of the transform that the reader feeds")
        self._topics[output] = topic
        check_topics(self._source.topics, self._topics)

    def write(self, writing: Writing, checks_topics: bool = False) -> None:
        """With `checks_topics`, what a worker would find wrong with them is found before the job is run."""
        if isinstance(writing.lanes, int) and writing.lanes > self._shards:
            raise SettingError(f"a lane has whole shards, so $lanes can't be above $shards ({self._shards})")
        self._writing, self._checks_topics = writing, checks_topics
        self._seen_since = self._settings.read_seen_since(writing.seen_since, wall_clock())

    def keep(self, output: beam.PCollection) -> bool:
        if output.tag == "conflicts" and self._settings.keeps_latest and "invalid" in self._topics:
            self._topics.setdefault("conflicts", self._topics["invalid"])
        return output.tag in self._topics

    def wire(self, fn: WiredFn) -> None:
        fn.wiring = Wiring(self.client, self._topology(), self._flink is not None)

    def _apply(self, source: Any, label: str, fn: WiredFn, *tags: str, main: str = names.SETTLED) -> Any:
        step = FeedStep(fn, names.BATCHES, self).with_output_types(Any)
        outputs = source | label >> step.with_outputs(*tags, main=main)
        for tag in (*tags, main):
            outputs[tag].element_type, outputs[tag].is_bounded = _MESSAGE, False
        pin_transform_id(outputs[main])
        return outputs

    def _check(self) -> None:
        topology = self._topology()
        if target := topology.plan.target:
            if not (target.unique or target.insert or "unique" in topology.wanted):
                raise ValueError("nothing takes the unique records: write them too")
            if self._checks_topics:
                OutputTopics(Broker(self.client), topology.plan, wall_clock())
        if topology.reader_keys and len(topology.lane_keys) == 1 and self._writing.lanes is None:
            LOGGER.warning(
                "The job has %d readers and one lane, which writes every record and keeps each partition's"
                ' order. --lanes auto (lanes="auto") spreads the writing too, and keeps each key\'s order.',
                len(topology.reader_keys),
            )

    def _topology(self) -> Topology:
        outputs, writing, target = {**self.outputs, names.RECORDS: self._records}, self._writing, None
        wanted = frozenset(name for name, output in outputs.items() if is_read(output))
        if self._topics or writing.insert:
            own = {
                name: getattr(writing, name)
                for name in ("allow_lost_output", "discards_tombstones", "has_trial")
            }
            target = Target.of(
                self._source, dict(self._topics), writing.insert, seen_since=self._seen_since, **own
            )
        # Without a changelog, or for the records as they were read, one reader's checkpoint must say all.
        flink = self._flink if target and names.RECORDS not in wanted else None
        lanes = writing.lanes or ("auto" if is_keyed_as_in_kafka(self._settings) else 1)
        if lanes == "auto":
            lanes = min(flink.parallelism, self._shards) if flink else 1
        elif lanes > 1 and not flink:
            raise SettingError("several $lanes need Flink, and no other step on the reader's own records")
        plan = Plan(self._source, self._settings, target, Routing.of(lanes, self._shards), self._job)
        if flink is None or flink.parallelism == lanes == 1:
            return Topology(plan, self._shards, self._sends_keys, wanted)
        keys = flink.spread_keys(flink.parallelism), flink.spread_keys(lanes)
        return Topology(plan, self._shards, self._sends_keys, wanted, *keys)


def feed_giving(output: object) -> KafkaFeed | None:
    """The feed, if this is an output of the transform that it feeds."""
    feed = feed_of(output) if isinstance(output, beam.PCollection) else None
    return feed if isinstance(feed, KafkaFeed) and output in feed.outputs.values() else None

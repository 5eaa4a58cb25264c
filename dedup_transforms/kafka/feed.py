"""What joins a `ReadKafka`, the transform that it feeds, and their writer, while they are built.

The reader follows the times that the deduplicating transform reads, and starts where the writer has come to.
Those are applied after it, so its steps get their settings last of all, when the pipeline is serialised.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final
from uuid import uuid4

import apache_beam as beam
from apache_beam.options.pipeline_options import FlinkRunnerOptions, PipelineOptions
from apache_beam.typehints.row_type import RowTypeConstraint

from dedup_transforms.beam.runtime.explain import MATCH_ROW
from dedup_transforms.beam.runtime.feed import FeedStep
from dedup_transforms.beam.runtime.inputs import runs_on, runs_on_flink
from dedup_transforms.beam.runtime.internals import is_read, pin_transform_id, transform_that_made
from dedup_transforms.beam.runtime.unpacking import Outputs
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka import names
from dedup_transforms.kafka.broker import Broker
from dedup_transforms.kafka.messages import Shards, to_desk
from dedup_transforms.kafka.outputs import prepare_outputs
from dedup_transforms.kafka.reader import Source
from dedup_transforms.kafka.records import KafkaRecord
from dedup_transforms.kafka.session import Plan
from dedup_transforms.kafka.settings import ClientSettings
from dedup_transforms.kafka.steps import ReadFn, SettleFn, WiredFn, Wiring
from dedup_transforms.kafka.writer import Insert, Target, check_topics
from dedup_transforms.log import LOGGER

_LOCAL: Final = ("PrismRunner", "SwitchingDirectRunner")
_MESSAGE: Final = beam.typehints.KV[int, bytes]


class _FlinkOptions(PipelineOptions):
    """Python otherwise learns of these only from the job server. Beam passes their values on as text."""

    @classmethod
    def _add_argparse_args(cls, parser: Any) -> None:
        for name in (
            "finish_bundle_before_checkpointing",
            "unaligned_checkpoint_enabled",
            "operator_chaining",
            "allow_non_restored_state",
        ):
            parser.add_argument(f"--{name}", nargs="?", const="true")
        for name in ("checkpointing_interval", "checkpointing_mode"):
            parser.add_argument(f"--{name}")


class _WiredStep(FeedStep):
    def __init__(self, fn: WiredFn, label: str, feed: "Feed") -> None:
        super().__init__(fn, feed)
        self.label = label
        self._wire = feed._wire

    def to_runner_api_parameter(self, context: Any, **options: Any) -> Any:
        self.fn.wiring = self._wire()
        return super().to_runner_api_parameter(context, **options)


@dataclass
class Feed:
    settings: ClientSettings
    source: Source
    topics: dict[str, str] = field(default_factory=dict)
    """The writer's, by output."""
    seen_since: int | None = None
    insert: Insert | None = None
    criteria: Settings = field(default_factory=Settings)
    outputs: dict[str, beam.PCollection] = field(default_factory=dict)
    _shards: Shards = field(default_factory=Shards)
    _job: str = field(default_factory=lambda: uuid4().hex)

    def read(self, begin: Any) -> beam.PCollection:
        beam.coders.registry.register_coder(KafkaRecord, beam.coders.RowCoder)
        step = _WiredStep(ReadFn(), names.READ_BATCHES, self).with_output_types(Any)
        start = begin | names.START >> beam.Impulse()
        self._read = start | names.READ >> step.with_outputs(names.PACKS, names.PARCELS, main=names.RECORDS)
        for tag in (names.RECORDS, names.PACKS, names.PARCELS):
            self._read[tag].element_type = KafkaRecord if tag == names.RECORDS else _MESSAGE
            self._read[tag].is_bounded = False
        records = self._read[names.RECORDS]
        pin_transform_id(records)
        if runs_on_flink(records):
            options = records.pipeline.options.view_as(_FlinkOptions)
            if _is_on(options.allow_non_restored_state):
                raise ValueError("leave out --allow_non_restored_state: it could start a second ReadKafka")
            options.checkpointing_interval = options.checkpointing_interval or "10000"
            if records.pipeline.options.view_as(FlinkRunnerOptions).parallelism <= 1:
                # Flink gives a chained Impulse another id, and a savepoint could then not be scaled.
                options.operator_chaining = "false"
        return records

    def can_deduplicate(self, records: beam.PCollection) -> bool:
        """Once, and only on a runner that restores all steps together or not at all."""
        if records is not self._read[names.RECORDS]:
            return False
        if runs_on(records, "FnApiRunner", "BundleBasedDirectRunner"):
            raise ValueError("this runner never hands on an endless read: use FlinkRunner or PrismRunner")
        if runs_on(records, "SwitchingDirectRunner"):
            LOGGER.warning(
                "ReadKafka needs Prism here. If DirectRunner can't get it, it falls back to a runner on which"
                " nothing comes out: give --runner=PrismRunner to be told."
            )
        return not self.outputs and (runs_on_flink(records) or runs_on(records, *_LOCAL))

    def deduplicate(
        self,
        criteria: Settings,
        shards: int,
        sends_keys: bool,
        judge: Callable[[beam.PCollection], beam.PCollection],
        explains: bool = False,
    ) -> Outputs:
        self.criteria, self._shards = criteria, Shards(shards, sends_keys, criteria.rules)
        if runs_on_flink(self._read[names.RECORDS]):
            _checkpoint_between_batches(self._read[names.RECORDS].pipeline.options.view_as(_FlinkOptions))
        judged = judge(self._read[names.PACKS]) | names.TO_DESK >> beam.Map(to_desk).with_output_types(
            _MESSAGE
        )
        messages = (self._read[names.PARCELS], judged) | names.GATHER_AT_DESK >> beam.Flatten()
        step = _WiredStep(SettleFn(), names.SETTLE_BATCHES, self).with_input_types(_MESSAGE)
        tags = [verdict.output for verdict in criteria.verdicts] + ["matches"] * explains
        settled = messages | names.SETTLE >> step.with_output_types(Any).with_outputs(
            *tags, main=names.SETTLED
        )
        for tag in tags:
            output = self.outputs[tag] = settled[tag]
            output.element_type, output.is_bounded = KafkaRecord, False
        self.outputs["invalid"].element_type = RowTypeConstraint.from_fields(
            [("element", KafkaRecord), ("msg", str), ("stack", str), ("reason", str)]
        )
        if explains:
            self.outputs["matches"].element_type = MATCH_ROW
        self.settled = settled[names.SETTLED]
        pin_transform_id(self.settled)
        return Outputs(self.outputs)

    def add_topic(self, output: str, topic: str) -> None:
        if output == "matches":
            raise ValueError("write duplicates and conflicts: with explain, their headers hold the matches")
        if output in self.topics:
            raise ValueError(f"the output {output} already goes to the topic {brief(self.topics[output])}")
        if output not in self.outputs:
            raise SettingError(f"${output} is not an output of the transform that the reader feeds")
        self.topics[output] = topic
        check_topics(self.source.topics, self.topics)

    def writes(self, output: beam.PCollection) -> bool:
        return output.tag in self.topics

    def target(self) -> Target | None:
        if self.topics and "unique" not in self.topics:
            raise ValueError("the exactly-once writer keeps its state by the unique topic: write unique too")
        return Target(dict(self.topics), self.seen_since, self.insert) if self.topics else None

    def check_outputs(self) -> None:
        """Finds now what the worker would."""
        prepare_outputs(Broker(self.settings), Target(self.topics), self.criteria)

    def _wire(self) -> Wiring:
        outputs = {**self.outputs, names.RECORDS: self._read[names.RECORDS]}
        wanted = frozenset(name for name, output in outputs.items() if is_read(output))
        plan = Plan(self.source, self.criteria, self._shards, self.target(), wanted, self._job)
        return Wiring(self.settings, plan, runs_on_flink(outputs[names.RECORDS]))


def feed_of(output: object) -> Feed | None:
    """The feed, if this is an output of the transform that it feeds."""
    step = transform_that_made(output) if isinstance(output, beam.PCollection) else None
    return step.feed if isinstance(step, _WiredStep) and output in step.feed.outputs.values() else None


def _checkpoint_between_batches(options: Any) -> None:
    if _is_on(options.unaligned_checkpoint_enabled) or options.checkpointing_mode == "AT_LEAST_ONCE":
        raise ValueError(
            "a checkpoint must fall between ReadKafka's batches: leave out --unaligned_checkpoint_enabled"
            " and --checkpointing_mode"
        )
    options.finish_bundle_before_checkpointing = "true"


def _is_on(option: object) -> bool:
    return str(option).lower() == "true"

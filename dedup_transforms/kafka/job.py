"""Beam's Kafka connector and Flink options, with the settings that deduplication depends on."""

import difflib
import logging
import shutil
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Final
from urllib.parse import urlsplit

import apache_beam as beam
import grpc
from apache_beam.io import kafka
from apache_beam.options.pipeline_options import FlinkRunnerOptions, PipelineOptions, PortableOptions
from apache_beam.transforms.external import ExternalTransform
from apache_beam.utils import subprocess_server

from dedup_transforms.beam.runtime.releases import require_beam
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.records.times import read_seen_since
from dedup_transforms.kafka import records as kafka_records
from dedup_transforms.kafka.preflight import TIMEOUT_SECONDS, Preflight, accepts_connections
from dedup_transforms.kafka.records import KafkaRecord
from dedup_transforms.kafka.settings import ClientSettings
from dedup_transforms.log import LOGGER

# Without it, the read gives no output and no error on Flink.
_LEGACY_READ: Final = "--experiments=use_deprecated_read"

# Flink derives an Impulse's id, which a savepoint holds, from whether it is chained to the next step. It is
# at parallelism 1 only, so there this flag turns chaining off. Older savepoints need the chained id.
_SCALABLE: Final = "--scalable"

DEFAULT_OPTIONS: Final = (
    "--runner=FlinkRunner",
    "--flink_version=1.20",
    "--streaming",
    _LEGACY_READ,
    "--checkpointing_interval=10000",
    "--finish_bundle_before_checkpointing",
    # Flink would derive it from the first parallelism, and a savepoint can't be restored under another.
    "--max_parallelism=128",
    # Timers fire and watermarks pass between bundles, so bundles are short. They may be large.
    "--max_bundle_size=20000",
    "--max_bundle_time_mills=200",
    "--auto_watermark_interval=100",
)

_PRODUCER: Final = {
    "acks": "all",
    "linger.ms": "5",
    "batch.size": "262144",
    # A record that the sink can't write stops the job. The input's size limit is on compressed records.
    "max.request.size": str(32 << 20),
    "compression.type": "lz4",
}


class KafkaJob:
    """Builds a pipeline from Kafka to Kafka on Flink.

    Add steps to what `read` gives, and run `pipeline`. A server that can't be reached raises ConnectionError,
    and a missing topic ValueError.

    Args:
        bootstrap_servers: HOST:PORT, or several with commas between.
        beam_args: Beam's options, which override the defaults. With `--scalable` among them, a job at
            parallelism 1 can be restored at another.
        config: Settings of Kafka's client.
        expansion_service: HOST:PORT of the one for the Java connector. Without it, Beam downloads one.
        exactly_once: `read` is then `ReadKafka`, and `write` adds a topic to one `WriteKafkaOnce`. Without
            it, both use Beam's Java connector, and a crash repeats some output.
        seen_since: As `WriteKafkaOnce`'s.
    """

    parse_json = staticmethod(kafka_records.parse_json)
    parse_exact_json = staticmethod(kafka_records.parse_exact_json)

    def __init__(
        self,
        bootstrap_servers: str,
        beam_args: Sequence[str] = (),
        *,
        config: Mapping[str, str] | None = None,
        expansion_service: str | None = None,
        exactly_once: bool = False,
        seen_since: float | str | datetime | None = None,
    ) -> None:
        require_beam("2.77", "A Kafka job on Flink", "run the kafka command with --runner inline")
        if seen_since is not None and not exactly_once:
            raise SettingError("$seen_since needs $exactly_once")
        self._exactly_once = exactly_once
        self._reads = 0
        read_seen_since(seen_since)  # its meaning is checked once the transform is known
        self._seen_since = seen_since
        beam.coders.registry.register_coder(KafkaRecord, beam.coders.RowCoder)
        # Python doesn't know Flink's options until it has asked the job server, and would warn of each.
        # It still warns, on submitting, of those that the job server doesn't know either.
        logging.getLogger(PipelineOptions.__module__).addFilter(_is_not_early_warning)
        _check_savepoint_flag(beam_args)
        flags = [*DEFAULT_OPTIONS, *(word for word in beam_args if word != _SCALABLE)]
        options = PipelineOptions(flags)
        may_run_at_one = options.view_as(FlinkRunnerOptions).parallelism <= 1  # -1 is Flink's default
        if may_run_at_one and _SCALABLE in beam_args:
            options = PipelineOptions(flags, operator_chaining=False)
        self._cannot_scale = may_run_at_one and _SCALABLE not in beam_args
        job_server = options.view_as(PortableOptions).job_endpoint
        if not (job_server and (expansion_service or exactly_once)) and not shutil.which(
            subprocess_server.JavaHelper.get_java()
        ):
            raise FileNotFoundError(
                "Java was not found, and Beam needs it to start its job server and Kafka's connector:"
                " install it, or set JAVA_HOME"
            )
        self._config = {**(config or {}), "bootstrap.servers": bootstrap_servers}
        self._preflight = Preflight(
            ClientSettings(bootstrap_servers, config) if exactly_once else self._config
        )
        _require_service("job server", job_server)
        _require_service("expansion service", expansion_service)
        if not job_server:
            _require_flink(options.view_as(FlinkRunnerOptions).flink_master)
        self._expansion_service = expansion_service
        self.pipeline = beam.Pipeline(options=options)

    def require_topics(self, *topics: str) -> None:
        """Checks now that the topics exist, which `read` and `write` would check one by one."""
        self._preflight.require(topics)

    def read(
        self,
        topic: str | Sequence[str],
        *,
        group_id: str | None = None,
        start_from: str = "earliest",
        timestamp_type: str | None = None,
        allow_lost_input: bool = False,
    ) -> beam.PCollection:
        """The topic's records, with `key`, `value`, `headers` and `timestamp`.

        Args:
            topic: A topic, or with `exactly_once` a list of them.
            group_id: A group to commit offsets to after checkpoints. A job with no state starts from them.
            start_from: Where to start with no state and no committed offsets: "earliest" or "latest".
            timestamp_type: "CreateTime" or "LogAppendTime", for the Java connector. By default, the topic's.
            allow_lost_input: With `exactly_once`, go on when unread records were deleted.
        """
        if self._exactly_once:
            from dedup_transforms.kafka.transforms import ReadKafka  # it declares options of its own

            reader = ReadKafka(
                self._config["bootstrap.servers"],
                topic,
                config=self._config,
                group_id=group_id,
                start_from=start_from,
                allow_lost_input=allow_lost_input,
            )
            self._preflight.require([topic] if isinstance(topic, str) else topic)
            # The label holds no topic, so that topics can be added at a restore.
            self._reads += 1
            return self.pipeline | "Read Kafka" + f" {self._reads}" * (self._reads > 1) >> reader
        if allow_lost_input or not isinstance(topic, str):
            raise SettingError("several topics, and $allow_lost_input, need $exactly_once")
        self._preflight.require([topic])
        if self._cannot_scale:
            LOGGER.warning(
                "Without --scalable, a job at parallelism 1 (Flink's default) can't exchange savepoints with"
                " one at any other. Give it, unless you restore a savepoint taken at 1 without it."
            )
        config = {
            "isolation.level": "read_committed",
            "allow.auto.create.topics": "false",
            **self._config,
            **({"group.id": group_id} if group_id else {}),
            "auto.offset.reset": start_from,
            # An offset must not be committed before the checkpoint that holds its record.
            "enable.auto.commit": "false",
        }
        connector = kafka.ReadFromKafka(
            config,
            [topic],
            with_metadata=True,
            timestamp_policy=timestamp_type or self._preflight.timestamp_type(topic) or "CreateTime",
            commit_offset_in_finalize="group.id" in config,
            expansion_service=self._service(),
        )
        return self.pipeline | f"Read {topic}" >> _Read(connector)

    def write(self, records: beam.PCollection, topic: str, label: str | None = None) -> None:
        """Writes records from `read`, or error rows that hold them, to `topic`. `label` names the step.

        With `exactly_once`, an output of the `DeduplicateEvents` or `KeepLatest` that `read` feeds is written
        exactly once. Anything else is written at least once.
        """
        from dedup_transforms.kafka.feed import feed_of

        self._preflight.require([topic])
        if self._exactly_once and (feed := feed_of(records)):
            feed.seen_since = feed.criteria.read_seen_since(self._seen_since, wall_clock())
            feed.add_topic(records.tag, topic)
            if self._preflight.checked and "unique" in feed.topics:
                feed.check_outputs()
            return
        if self._exactly_once:
            LOGGER.warning(
                "What goes to %s is not an output of a DeduplicateEvents or KeepLatest that the reader feeds"
                " directly, so Beam's Java connector writes it, at least once.",
                brief(topic),
            )
        connector = kafka.WriteToKafka(
            _PRODUCER | self._config,
            topic,
            with_headers=True,
            expansion_service=self._service(),
        )
        records | (label or f"Write {topic}") >> _Write(connector)

    def _service(self) -> Any:
        # EMBEDDED runs the connector inside the TaskManager. Beam's default would need Docker there.
        return self._expansion_service or kafka.default_io_expansion_service(
            ["--defaultEnvironmentType=EMBEDDED", _LEGACY_READ]
        )


class _Read(beam.PTransform):
    def __init__(self, connector: ExternalTransform) -> None:
        super().__init__()
        self._connector = connector

    def expand(self, begin: Any) -> beam.PCollection:
        rows = begin | "Kafka" >> self._connector
        _drop_display_data(self._connector)
        return rows | "Records" >> beam.Map(kafka_records.from_connector).with_output_types(KafkaRecord)


class _Write(beam.PTransform):
    def __init__(self, connector: ExternalTransform) -> None:
        super().__init__()
        self._connector = connector

    def expand(self, elements: beam.PCollection) -> Any:
        records = elements | "Records" >> beam.Map(kafka_records.to_connector).with_output_types(KafkaRecord)
        done = records | "Kafka" >> self._connector
        _drop_display_data(self._connector)
        return done


def _drop_display_data(connector: ExternalTransform) -> None:
    """Java's connector lists every client setting there, passwords included."""
    for transform in connector._expanded_components.transforms.values():
        transform.ClearField("display_data")


def _check_savepoint_flag(beam_args: Sequence[str]) -> None:
    """Beam drops an option that it doesn't know, and the job would then start without its keys."""
    flags = [word.partition("=")[0] for word in beam_args if word.startswith("--")]
    for flag in difflib.get_close_matches("--savepoint_path", flags, cutoff=0.75):
        if flag != "--savepoint_path":
            raise ValueError(f"unknown option {flag}: did you mean --savepoint_path?")


def _require_flink(master: str) -> None:
    if master in ("[auto]", "[local]"):
        LOGGER.warning(
            "With no --flink_master or --job_endpoint, Flink runs inside this process, and the job and its"
            " keys end with it."
        )
        return
    address = urlsplit(master if "://" in master else f"http://{master}")
    if address.port and not accepts_connections(address.netloc):
        raise ConnectionError(f"no Flink JobManager can be reached at {master}")


def _require_service(name: str, address: str | None) -> None:
    if address:
        with grpc.insecure_channel(address) as channel:
            try:
                grpc.channel_ready_future(channel).result(TIMEOUT_SECONDS)
            except grpc.FutureTimeoutError:
                raise ConnectionError(f"no Beam {name} can be reached at {address}") from None


def _is_not_early_warning(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Unparseable argument")

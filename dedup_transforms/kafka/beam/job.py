"""A pipeline on Flink, with the options that a Kafka job depends on."""

import difflib
import logging
import shutil
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Final
from urllib.parse import urlsplit

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import FlinkRunnerOptions, PipelineOptions, PortableOptions
from apache_beam.utils import subprocess_server

from dedup_transforms.beam.runtime.releases import require_beam
from dedup_transforms.core.errors import SettingError
from dedup_transforms.kafka import records as kafka_records
from dedup_transforms.kafka.beam.pipeline import Lanes, Writing, feed_giving
from dedup_transforms.kafka.beam.transforms import ReadKafka
from dedup_transforms.kafka.client.preflight import TIMEOUT_SECONDS, Preflight, accepts_connections
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.log import LOGGER

DEFAULT_OPTIONS: Final = (
    "--runner=FlinkRunner",
    "--flink_version=1.20",
    "--streaming",
    "--checkpointing_interval=10000",
    "--finish_bundle_before_checkpointing",
    # Flink would derive it from the first parallelism, and a savepoint can't be restored under another.
    "--max_parallelism=128",
    # Timers fire and watermarks pass between bundles, so bundles are short. They may be large.
    "--max_bundle_size=20000",
    "--max_bundle_time_mills=200",
    "--auto_watermark_interval=100",
)


class KafkaJob:
    """Builds an exactly-once pipeline from Kafka to Kafka on Flink.

    Add steps to what `read` gives, and run `pipeline`. A server that can't be reached raises ConnectionError,
    and a missing topic ValueError.

    Args:
        bootstrap_servers: HOST:PORT, or several with commas between.
        beam_args: Beam's options, which override the defaults.
        config: Settings of Kafka's client.
        exactly_once: It always is.
        seen_since, lanes, allow_lost_output: As `WriteKafkaOnce`'s.
    """

    parse_json = parse_exact_json = kafka_records.parse_json

    def __init__(
        self,
        bootstrap_servers: str,
        beam_args: Sequence[str] = (),
        *,
        config: Mapping[str, Any] | None = None,
        exactly_once: bool = True,
        seen_since: float | str | datetime | None = None,
        lanes: Lanes = None,
        allow_lost_output: bool = False,
    ) -> None:
        require_beam("2.77", "A Kafka job on Flink", "run the kafka command inline")
        if not exactly_once:
            raise SettingError(
                "leave out $exactly_once: the job always is. pipelines/beam_connector.py has one on Beam's"
                " own connector"
            )
        self._servers, self._config, self._reads = bootstrap_servers, config, 0
        self._writing = Writing(seen_since, lanes, allow_lost_output)
        # Python doesn't know Flink's options until it has asked the job server, and would warn of each.
        # It still warns, on submitting, of those that the job server doesn't know either.
        logging.getLogger(PipelineOptions.__module__).addFilter(_is_not_early_warning)
        _check_savepoint_flag(beam_args)
        options = PipelineOptions([*DEFAULT_OPTIONS, *beam_args])
        job_server = options.view_as(PortableOptions).job_endpoint
        if not job_server and not shutil.which(subprocess_server.JavaHelper.get_java()):
            raise FileNotFoundError(
                "Java was not found, and Beam needs it to start its job server: install it, or set JAVA_HOME"
            )
        self._preflight = Preflight(ClientSettings(bootstrap_servers, config))
        self.can_log_in = self._preflight.checked
        if job_server:
            _require_job_server(job_server)
        else:
            _require_flink(options.view_as(FlinkRunnerOptions).flink_master)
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
        allow_lost_input: bool = False,
    ) -> beam.PCollection:
        """The records of a topic, or of a list of them. The arguments are those of `ReadKafka`."""
        reader = ReadKafka(
            self._servers,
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

    def write(self, records: beam.PCollection, topic: str, label: str | None = None) -> None:
        """Writes an output of the `DeduplicateEvents` or `KeepLatest` that `read` feeds directly.

        `label` names the write in an error.
        """
        if (feed := feed_giving(records)) is None:
            raise ValueError(
                f"{label or 'KafkaJob.write'} takes only an output of a DeduplicateEvents or KeepLatest that"
                " read() feeds directly, on Flink or Prism. Write anything else with Beam's WriteToKafka,"
                " which is at least once"
            )
        self._preflight.require([topic])
        feed.add_topic(records.tag, topic)
        feed.write(self._writing, self.can_log_in)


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


def _require_job_server(address: str) -> None:
    with grpc.insecure_channel(address) as channel:
        try:
            grpc.channel_ready_future(channel).result(TIMEOUT_SECONDS)
        except grpc.FutureTimeoutError:
            raise ConnectionError(f"no Beam job server can be reached at {address}") from None


def _is_not_early_warning(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Unparseable argument")

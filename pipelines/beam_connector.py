"""Beam's own Kafka connector around `DeduplicateEvents`, on Flink. A program to copy and change.

    python pipelines/beam_connector.py --bootstrap-servers HOST:PORT --topic events \\
        --key event_id --time created_at --allowed-lateness 10m \\
        --output-topic events-unique --late-topic events-late --invalid-topic events-invalid \\
        --flink_master HOST:PORT [Beam's options]

The connector has these faults:

- After a crash or a cancel, it writes again what it wrote since the last checkpoint. Use `flink stop`. A
  table gets each key once.
- It never reads an added partition, and a restore ignores its reader's new settings: start with no savepoint.
- Its watermark follows Kafka's timestamps, so one that is ahead of the clock makes a backlog late. Use
  LogAppendTime, and a lateness that covers the gap to the event time.
- A partition that is empty, or ends in a transaction's marker, stalls the watermark until it gets a record.
- Its passwords are in every checkpoint, unless they come from Kafka's FileConfigProvider.

It restores the savepoints that releases 0.1.0 and 0.2.0 of the `kafka` command took without `--exactly-once`.
Give it the same flags, and for any that it lacks, give `build` the matching setting. A savepoint finds its
state by the steps' labels, so keep them.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Optional

import apache_beam as beam
from apache_beam.io import kafka
from apache_beam.options.pipeline_options import PipelineOptions

from dedup_transforms import DeduplicateEvents, KafkaJob, WriteToSql

LEGACY_READ = "--experiments=use_deprecated_read"  # Without it, Flink reads nothing and reports no error.
FLINK_OPTIONS = (
    *("--runner=FlinkRunner", "--flink_version=1.20", "--streaming", LEGACY_READ, "--max_parallelism=128"),
    *("--checkpointing_interval=10000", "--finish_bundle_before_checkpointing"),
    # Timers fire and watermarks pass between bundles, so bundles are short.
    *("--max_bundle_size=20000", "--max_bundle_time_mills=200", "--auto_watermark_interval=100"),
)
CONSUMER = {"isolation.level": "read_committed", "auto.offset.reset": "earliest"}
# A record that is too large for the producer would stop the job.
PRODUCER = {"acks": "all", "compression.type": "lz4", "max.request.size": str(32 << 20)}


# The connector looks for these fields, and Beam's schemas want `Optional`.
class Header(NamedTuple):
    key: str
    value: Optional[bytes]  # noqa: UP045


class Record(NamedTuple):
    key: Optional[bytes]  # noqa: UP045
    value: Optional[bytes]  # noqa: UP045
    headers: Sequence[Header]
    timestamp: Optional[int]  # noqa: UP045


beam.coders.registry.register_coder(Record, beam.coders.RowCoder)


def from_connector(row: Any) -> Record:
    # The writer fails on a header with a null value, and on Kafka's "no timestamp", -1.
    headers = [Header(name, value or b"") for name, value in row.headers or ()]
    return Record(row.key, row.value, headers, row.timestamp if row.timestamp >= 0 else None)


def to_connector(element: Any) -> Any:
    """An invalid or failed row becomes its record, with the cause in two more headers."""
    if not hasattr(element, "reason"):
        return element
    record, message = Record(*element.element), element.msg[:1000].encode(errors="replace")
    cause = [Header("dedup-reason", element.reason.encode()), Header("dedup-message", message)]
    return record._replace(headers=[*record.headers, *cause])


@beam.ptransform_fn
def Read(begin: Any, args: argparse.Namespace) -> Any:
    group = {"group.id": args.group_id} if args.group_id else {}
    reader = kafka.ReadFromKafka(
        CONSUMER | _client_settings(args) | group | {"enable.auto.commit": "false"},
        [args.topic],
        with_metadata=True,
        timestamp_policy=args.timestamp_type,
        commit_offset_in_finalize=bool(group),
        expansion_service=_service(args),
    )
    return _apply(begin, reader) | "Records" >> beam.Map(from_connector).with_output_types(Record)


@beam.ptransform_fn
def Write(elements: Any, args: argparse.Namespace, topic: str) -> Any:
    settings = PRODUCER | _client_settings(args)
    writer = kafka.WriteToKafka(settings, topic, with_headers=True, expansion_service=_service(args))
    return _apply(elements | "Records" >> beam.Map(to_connector).with_output_types(Record), writer)


def _apply(source: Any, connector: Any) -> Any:
    result = source | "Kafka" >> connector
    for step in connector._expanded_components.transforms.values():
        step.ClearField("display_data")  # It lists every client setting, passwords included.
    return result


def _client_settings(args: argparse.Namespace) -> dict[str, str]:
    lines = args.kafka_config.read_text().replace("\\\n", "") if args.kafka_config else ""
    given = dict(re.findall(r"^ *([\w.]+) *= *(.*)", lines, re.MULTILINE))
    return {"allow.auto.create.topics": "false", **given, "bootstrap.servers": args.bootstrap_servers}


def _service(args: argparse.Namespace) -> Any:
    """EMBEDDED runs the connector inside the TaskManagers, which then need no Docker."""
    options = ["--defaultEnvironmentType=EMBEDDED", LEGACY_READ]
    return args.expansion_service or kafka.default_io_expansion_service(options)


def start(argv: Sequence[str] | None = None) -> tuple[beam.Pipeline, argparse.Namespace]:
    parser = argparse.ArgumentParser(description="Deduplicate with Beam's connector.", allow_abbrev=False)
    for name in ("bootstrap-servers", "topic"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("time", "allowed-lateness", "group-id", "expansion-service", "output-db", "output-table"):
        parser.add_argument(f"--{name}")
    for name in ("output", "late", "invalid", "duplicates"):
        parser.add_argument(f"--{name}-topic")
    parser.add_argument("--key", action="append")
    parser.add_argument("--layout", default="sharded")
    parser.add_argument("--shards", type=int)
    parser.add_argument("--discard", action="extend", type=lambda names: names.split(","), default=[])
    parser.add_argument("--kafka-config", type=Path, help="NAME=VALUE lines for Kafka's Java client")
    parser.add_argument("--timestamp-type", choices=["CreateTime", "LogAppendTime"], default="CreateTime")
    parser.add_argument("--scalable", action="store_true", help="let parallelism 1 be restored at another")
    args, beam_args = parser.parse_known_args(argv)
    unchained = {"operator_chaining": False} if args.scalable else {}
    return beam.Pipeline(options=PipelineOptions([*FLINK_OPTIONS, *beam_args], **unchained)), args


def build(pipeline: beam.Pipeline, args: argparse.Namespace, **settings: Any) -> Any:
    """`settings` are further ones for `DeduplicateEvents`, whose outputs this returns."""
    reading = {"key": args.key, "event_time": args.time, "parse": KafkaJob.parse_json}
    records = pipeline | f"Read {args.topic}" >> Read(args)
    out = records | "Deduplicate" >> DeduplicateEvents(
        **reading | settings,
        allowed_lateness=args.allowed_lateness,
        layout=args.layout,
        shards=args.shards,
        discard=[*(name for name in args.discard if name != "failed"), "conflicts"],
    )
    topics = {"unique": args.output_topic, "late": args.late_topic, "invalid": args.invalid_topic}
    for name, topic in (topics | {"duplicates": args.duplicates_topic}).items():
        if topic:
            out[name] | f"Write {name}" >> Write(args, topic)
    if args.output_db:
        written = out.unique | "Write table" >> WriteToSql(
            args.output_db,
            args.output_table,
            **reading,
            lifetime="1us" if args.layout == "by_time" else None,  # a row for each of a key's times
            value=lambda record: record.value,
            discard=[name for name in args.discard if name == "failed"],
        )
        if args.invalid_topic:
            written.failed | "Write failed" >> Write(args, args.invalid_topic)
    return out


if __name__ == "__main__":
    build(*start()).unique.pipeline.run().wait_until_finish()

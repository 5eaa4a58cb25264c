"""The flags of `dedup-transforms kafka`."""

import argparse
from typing import Any, Final

from dedup_transforms.cli.options import add_keep_options, add_rule_options
from dedup_transforms.cli.table_flags import add_table_options
from dedup_transforms.core.errors import brief

TIME_HELP: Final = "a Kafka timestamp, such as 2024-05-01T12:00:00Z, or a duration ago, such as 2h"

# Python's Beam learns of these only from the job server, and drops a misspelt one with a mere warning.
# A job that was meant to restore a savepoint would then start empty, so they are checked here.
_FLINK_OPTIONS: Final = (
    "auto_watermark_interval",
    "checkpoint_timeout_millis",
    "checkpointing_interval",
    "checkpointing_mode",
    "execution_retry_delay",
    "flink_conf_dir",
    "job_check_interval_in_secs",
    "latency_tracking_interval",
    "max_bundle_size",
    "max_bundle_time_mills",
    "min_pause_between_checkpoints",
    "num_concurrent_checkpoints",
    "number_of_execution_retries",
    "report_checkpoint_duration",
    "savepoint_path",
    "shutdown_sources_after_idle_ms",
    "state_backend",
    "state_backend_storage_path",
)
_FLINK_SWITCHES: Final = (
    "allow_non_restored_state",
    "disable_metrics",
    "externalized_checkpoints_enabled",
    "faster_copy",
    "finish_bundle_before_checkpointing",
    "object_reuse",
    "retain_externalized_checkpoints_on_cancellation",
    "unaligned_checkpoint_enabled",
)


class _PassToFlink(argparse.Action):
    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if value == "":
            parser.error(f"{flag} is empty")  # as from a shell variable that was never set
        args.flink_args = [*args.flink_args, f"{flag}={value}" if value else flag]


def _read_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host.strip("[]") and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"must be HOST:PORT, such as 127.0.0.1:9464, not {brief(text)}")
    return host.strip("[]"), int(port)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help='any of these flags in TOML, as in allowed-lateness = "10m". Each is a variable too, as in'
        " DEDUP_ALLOWED_LATENESS",
    )
    source = parser.add_argument_group("input")
    source.add_argument("--bootstrap-servers", required=True, metavar="HOST:PORT")
    source.add_argument(
        "--topic",
        required=True,
        action="append",
        help="the topic to read; repeat it for several",
    )
    source.add_argument(
        "--kafka-key", action="store_true", help="use the Kafka key as the key; values may be anything"
    )
    source.add_argument(
        "--key-header",
        action="append",
        metavar="NAME",
        help="use this header as the key; repeat it for several",
    )
    source.add_argument(
        "--key-topic",
        action="store_true",
        help="add the topic to the key. The flags for keys can be combined",
    )
    source.add_argument("--group-id", metavar="GROUP", help="commit the offsets that are done to this group")
    source.add_argument(
        "--start-from",
        choices=["earliest", "latest"],
        default="earliest",
        help="where to start with no progress and no committed offsets (default: earliest)",
    )
    source.add_argument(
        "--schema-registry", metavar="URL", help="values are Avro, Protobuf or JSON Schema, in its framing"
    )
    source.add_argument(
        "--schema-registry-config", metavar="FILE", help="its client's properties, such as the login"
    )
    source.add_argument(
        "--parse", metavar="MODULE:FUNCTION", help="turns a Kafka record into its fields (default: as JSON)"
    )
    source.add_argument(
        "--kafka-config", metavar="FILE", help="Kafka's client properties, such as SASL and TLS"
    )
    source.add_argument(
        "--allow-lost-input",
        action="store_true",
        help="go on when retention has deleted unread records, or the topic was made anew",
    )
    source.add_argument(
        "--allow-invalid-start",
        action="store_true",
        help="go on when a new job's first records are all invalid",
    )

    add_rule_options(parser)
    add_keep_options(parser)

    outputs = parser.add_argument_group("outputs")
    outputs.add_argument(
        "--exactly-once",
        action="store_true",
        help="each record is written once, in transactions (always so)",
    )
    outputs.add_argument(
        "--seen-since",
        metavar="TIME",
        help="the event time from which the unique topic is whole, if retention has cut it",
    )
    outputs.add_argument(
        "--allow-lost-output",
        action="store_true",
        help="go on when the unique topic or the table has lost records",
    )
    outputs.add_argument("--output-topic", metavar="TOPIC", help="for unique records, or the latest ones")
    outputs.add_argument(
        "--output-db",
        metavar="URL",
        help="for unique records, exactly once: sqlite:///FILE or postgresql://...",
    )
    outputs.add_argument("--output-table", metavar="NAME", help="the table in --output-db")
    for name in ("late", "invalid", "conflicts", "duplicates", "superseded"):
        outputs.add_argument(f"--{name}-topic", metavar="TOPIC")
    outputs.add_argument(
        "--explain",
        action="store_true",
        help="give each duplicate and conflict the headers dedup-key and dedup-held-time",
    )
    outputs.add_argument(
        "--discard",
        action="append",
        default=[],
        metavar="OUTPUTS",
        help="drop these, instead of naming a topic: any of late,invalid,conflicts,tombstones,failed",
    )

    outputs.add_argument("--create-topics", action="store_true", help="make missing ones like the input")

    add_table_options(parser)

    service = parser.add_argument_group(
        "as a service", "Start the same inline command again, and the second process stands by for the first."
    )
    service.add_argument(
        "--http", type=_read_address, metavar="HOST:PORT", help="serve /metrics, /healthz and /readyz"
    )
    service.add_argument("--log-format", choices=["text", "json"], default="text")

    job = parser.add_argument_group(
        "the job",
        "It runs in this process, or on Flink with --flink_master or --job_endpoint. Beam's and\n"
        "Flink's own options pass through, such as --parallelism and --savepoint_path.",
    )
    job.add_argument("--runner", help="inline, or a Beam runner such as FlinkRunner")
    job.add_argument(
        "--layout",
        choices=["sharded", "by_time", "per_key"],
        default="sharded",
        help="where keys are held (default: sharded, in memory). by_time holds any number, and takes a record"
        " with another --time for another record",
    )
    job.add_argument("--resolution", default="1s", metavar="DURATION", help="of the watermark (default: 1s)")
    job.add_argument("--key-version", metavar="TEXT", help="a savepoint is restored only under the same text")
    job.add_argument(
        "--lanes",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="N|auto",
        help="how many writers share the keys on Flink. One keeps each partition's order, and several only"
        " each key's (default: auto with --kafka-key, and otherwise 1)",
    )
    for name in (*_FLINK_OPTIONS, *_FLINK_SWITCHES):
        nargs = 0 if name in _FLINK_SWITCHES else None
        job.add_argument(
            f"--{name}",
            nargs=nargs,
            action=_PassToFlink,
            dest="flink_args",
            default=[],
            help=argparse.SUPPRESS,
        )

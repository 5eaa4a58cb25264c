"""What the flags of `dedup-transforms kafka` ask for, once they are known to go together."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

from dedup_transforms.cli.errors import UsageError
from dedup_transforms.cli.kafka_keys import reading_arguments
from dedup_transforms.cli.options import naming_flags
from dedup_transforms.cli.table_flags import table_settings
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.client.properties import read_properties
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.protocol.plan import INLINE, Plan, Source, Target, check_topics
from dedup_transforms.kafka.protocol.table import TableInsert
from dedup_transforms.kafka.records import value_of
from dedup_transforms.sql.rows import BY_EVENT_TIME
from dedup_transforms.sql.writer import SqlWriter

ENDLESS: Final = "36500d"
_SIDE_OUTPUTS: Final = ("late", "invalid", "conflicts", "duplicates", "superseded")
_DISCARDABLE: Final = ("late", "invalid", "conflicts", "tombstones", "failed")
_SINK_SETTINGS: Final = (
    *("key", "parse", "event_time", "time_unit", "time_format", "timezone", "lifetime"),
    *("allow_placeholders", "text_versions"),
)


@dataclass(frozen=True)
class Request:
    args: argparse.Namespace
    beam_args: list[str]
    """There are none for a job that runs inline."""
    config: dict[str, str] | None
    client: ClientSettings
    arguments: dict[str, Any]
    """Those of `Settings.of`."""
    plan: Plan
    table: TableInsert | None

    def notes(self) -> list[str]:
        if self.args.time is not None:
            return []
        return [
            "Without --time, a record's time is its Kafka timestamp. A resend with a new timestamp"
            f" is caught only within the {'lifetime' if self.args.lifetime else 'allowed lateness'}."
        ]


def read_request(args: argparse.Namespace, beam_args: Sequence[str], is_dry_run: bool = False) -> Request:
    """A dry run's plan has no target, and by default a lateness that no record exceeds."""
    if is_dry_run and args.allowed_lateness is None:
        args.allowed_lateness = ENDLESS
    options = _runner_options(args, [*beam_args, *args.flink_args])
    if options and (args.http or args.log_format != "text"):
        flag = "--http" if args.http else "--log-format"
        raise UsageError(f"{flag} is for the inline job: Flink has its own metrics and logs")
    arguments = _arguments(args)
    try:
        config = read_properties(args.kafka_config) if args.kafka_config else None
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from error
    with naming_flags():
        settings = Settings.of(**arguments)
        client = ClientSettings(args.bootstrap_servers, config)
        inputs = [name for names in args.topic for name in names.split(",")]
        source = Source.from_settings(
            inputs, args.group_id or client.group_id, args.start_from, args.allow_lost_input
        )
        if is_dry_run:
            return Request(args, options, config, client, arguments, Plan(source, settings), None)
        topics, table = _output_topics(args, inputs, settings), _table(args, arguments)
        seen_since = settings.read_seen_since(args.seen_since, wall_clock())
    target = Target.of(
        source,
        topics,
        table,
        seen_since=seen_since,
        allow_lost_output=args.allow_lost_output,
        discards_tombstones="tombstones" in _discarded(args),
        has_trial=not args.allow_invalid_start,
    )
    return Request(
        args, options, config, client, arguments, Plan(source, settings, target, job=INLINE), table
    )


def _runner_options(args: argparse.Namespace, options: list[str]) -> list[str]:
    flags = [option.partition("=")[0] for option in options]
    if args.runner not in (None, "inline"):
        return [*options, f"--runner={args.runner}"]
    if args.runner is None and {"--flink_master", "--job_endpoint"}.intersection(flags):
        return options
    flags += ["--lanes"] * (args.lanes not in (None, 1)) + [f"--layout {args.layout}"] * (
        args.layout != "sharded"
    )
    if flags:
        remedy = "not for --runner inline" if args.runner else "so give --flink_master or --job_endpoint too"
        raise UsageError(f"{flags[0]} is for a job on Flink, {remedy}")
    return []


def _arguments(args: argparse.Namespace) -> dict[str, Any]:
    if args.allowed_lateness is None:
        raise UsageError("give --allowed-lateness: how long after its time a record or a retry may come")
    _check_keep(args)
    return reading_arguments(args)


def _check_keep(args: argparse.Namespace) -> None:
    if args.keep != "latest":
        if args.superseded_topic:
            raise UsageError("--superseded-topic needs --keep latest")
        if args.delete_when is not None:
            raise UsageError("--delete-when needs --keep latest, or a replay would bring deleted rows back")
    elif args.time is None:
        raise UsageError(
            "--keep latest needs --time. By its Kafka timestamp, an old version that was sent again would"
            " follow a newer one"
        )
    elif args.explain or args.layout != "sharded":
        flag = "--explain" if args.explain else f"--layout {args.layout}"
        raise UsageError(f"{flag} doesn't go with --keep latest")


def _discarded(args: argparse.Namespace) -> set[str]:
    return {name.strip() for names in args.discard for name in names.split(",")}


def _output_topics(args: argparse.Namespace, inputs: Sequence[str], settings: Settings) -> dict[str, str]:
    """Each output's topic, once it is clear that nothing is dropped unasked."""
    if bool(args.output_db) != bool(args.output_table):
        raise UsageError("give --output-db and --output-table together")
    if not args.output_topic and not args.output_db:
        raise UsageError(
            "say where unique records go: give --output-topic, or --output-db and --output-table"
        )
    named = {"unique": args.output_topic, **{name: getattr(args, f"{name}_topic") for name in _SIDE_OUTPUTS}}
    topics = {output: topic for output, topic in named.items() if topic}
    check_topics(inputs, topics)

    discarded = _discarded(args)
    for name in sorted(discarded):
        if name not in _DISCARDABLE:
            raise UsageError(f"--discard takes late, invalid, conflicts, tombstones and failed, not {name!r}")
        if name in topics:
            raise UsageError(f"give --{name}-topic or --discard {name}, not both")
    if "conflicts" in topics and not settings.rules.compares:
        raise UsageError("--conflicts-topic needs --compare or --compare-content")
    if args.explain and not topics.keys() & {"duplicates", "conflicts"}:
        raise UsageError("--explain adds headers to duplicates and conflicts: give --duplicates-topic")
    if settings.keeps_latest and "invalid" in topics and "conflicts" not in discarded:
        topics.setdefault("conflicts", topics["invalid"])
    for name in ("late", "invalid", *["conflicts"] * settings.rules.compares):
        if name not in topics and name not in discarded:
            raise UsageError(f"say where the output {name} goes: give --{name}-topic, or --discard {name}")
    if args.output_db and "invalid" not in topics and "failed" not in discarded:
        raise UsageError(
            "say where rows that the database refuses go: give --invalid-topic, or --discard failed"
        )
    return topics


def _table(args: argparse.Namespace, arguments: dict[str, Any]) -> TableInsert | None:
    own = table_settings(args)
    if not args.output_db:
        return None
    shared: dict[str, Any] = {name: arguments[name] for name in _SINK_SETTINGS}
    shared["value"] = value_of
    if args.layout == "by_time":  # the table too must hold a row for each of a key's times
        shared["lifetime"] = "1us"
        if own.get("key_columns"):
            raise UsageError(
                "--key-column keeps one row a key, and --layout by_time one for each of its times"
            )
    if args.keep == "latest":
        shared["order_by"] = args.order_by or BY_EVENT_TIME
    if args.keep == "latest" or arguments["key"] is CONTENT:
        shared["ignore"] = args.ignore
    return TableInsert(SqlWriter(args.output_db, args.output_table, **shared | own))

"""`dedup-transforms kafka`: from topics to topics and a table, in this process or on Flink."""

import argparse
import importlib
from collections.abc import Sequence

from dedup_transforms.cli import kafka_flags
from dedup_transforms.cli.errors import UsageError
from dedup_transforms.cli.kafka_request import read_request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kafka_flags.add_arguments(parser)
    trial = parser.add_argument_group("trying a topic")
    trial.add_argument(
        "--dry-run",
        action="store_true",
        help="write nothing, and say which settings the topic needs. Outputs and lateness are optional",
    )
    trial.add_argument("--since", metavar="TIME", help=f"{kafka_flags.TIME_HELP} (default: the first record)")


def run(args: argparse.Namespace, beam_args: Sequence[str]) -> int:
    if args.since and not args.dry_run:
        raise UsageError("--since is for --dry-run. A job starts by --start-from")
    request = read_request(args, beam_args, args.dry_run)
    way = "kafka_flink" if request.beam_args else "kafka_inline"  # only the first waits for Beam
    way = "kafka_dry_run" if args.dry_run else way
    status: int = importlib.import_module(f"{__package__}.{way}").run(request)
    return status

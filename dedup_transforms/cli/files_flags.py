"""The flags of the `files` command."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Final

from dedup_transforms.cli.options import add_keep_options, add_rule_options
from dedup_transforms.core.errors import brief
from dedup_transforms.files.job import INLINE, LOSSES
from dedup_transforms.files.tally import OUTPUTS
from dedup_transforms.formats.detect import FORMATS
from dedup_transforms.similar.texts import DEFAULT_THRESHOLD, MAX_THRESHOLD

EMBEDDED_RUNNER: Final = "FnApiRunner"
_EXAMPLES: Final = f"""examples:
  Keep the first record of each id:
    dedup-transforms files orders.csv --key id > unique.csv
  Keep the newest row of each id:
    dedup-transforms files orders.csv --key id --keep latest --order-by updated > latest.csv
  Sort retries, late and bad records into a folder, holding only a minute of keys:
    dedup-transforms files 'drops/*.jsonl.gz' --key id --time created_at --allowed-lateness 1m --output out
  Tell a retry from a reused id, and carry the keys on from day to day:
    dedup-transforms files monday.parquet --key id --compare-content --state keys.state --output monday
  Show a log's lines once a minute at most:
    tail -f app.log | dedup-transforms files - --content --lifetime 1m
  Condense a log whose lines differ only in ids and numbers:
    dedup-transforms files app.log --similar line

Beam's own options, such as --direct_num_workers, are passed on to --runner, or else to {EMBEDDED_RUNNER}."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.usage = "%(prog)s INPUT... (--key FIELD | --content | --similar FIELD) [options]"
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="a file, a folder, a glob, or - for standard input"
    )
    add_rule_options(parser)
    add_keep_options(parser)
    parser.add_argument(
        "--delete-when", metavar="EXPR", help="with --keep latest: what marks a delete, as in \"op == 'd'\""
    )

    near = parser.add_argument_group("near-duplicates")
    near.add_argument(
        "--similar", metavar="FIELD", help="drop records whose text here is nearly an earlier one's"
    )
    near.add_argument(
        "--within", action="append", metavar="FIELD", help="compare only where this field is equal"
    )
    near.add_argument(
        "--threshold",
        type=int,
        metavar="BITS",
        help=f"higher drops more: 0 to {MAX_THRESHOLD} (default: {DEFAULT_THRESHOLD})",
    )

    reading = parser.add_argument_group("reading")
    reading.add_argument("--format", choices=FORMATS, help="where the name doesn't tell; json is any JSON")
    reading.add_argument("--records", metavar="FIELD", help="the array of records inside a JSON wrapper")
    reading.add_argument("--encoding", default="utf-8", help="of the inputs and the outputs (default: utf-8)")
    reading.add_argument("--delimiter", metavar="CHAR", help="a table's separator, if not , ; | or tab")
    reading.add_argument("--no-header", action="store_true", help="a table's columns are numbered from 1")
    quoting = reading.add_mutually_exclusive_group()
    quoting.add_argument("--no-quotes", action="store_true", help="in a table, a quote is only a character")
    quoting.add_argument(
        "--quotes", action="store_true", help="in TSV, quotes enclose cells, even in a doubt"
    )
    reading.add_argument("--pattern", metavar="REGEX", help="its named groups are the fields of a log's line")

    running = parser.add_argument_group("running")
    running.add_argument(
        "--output",
        metavar="DIR",
        help="a folder for every output (default: unique records to standard output)",
    )
    running.add_argument(
        "--discard",
        action="extend",
        type=partial(_read_outputs, LOSSES),
        default=[],
        metavar="OUTPUTS",
        help=f"with no --output, those of {','.join(LOSSES)} whose records may be lost",
    )
    running.add_argument("--state", metavar="FILE", help="survive a crash, and keep the keys for later runs")
    running.add_argument(
        "--seen", action="append", metavar="INPUT", help="earlier records, whose keys are only remembered"
    )
    running.add_argument(
        "--explain", action="store_true", help="write matches.jsonl: which record each duplicate repeats"
    )
    running.add_argument(
        "--fail-on",
        action="extend",
        type=partial(_read_outputs, OUTPUTS[1:]),
        default=[],
        metavar="OUTPUTS",
        help="finish, then exit 1 if any record went to one of these, such as late,invalid",
    )
    running.add_argument(
        "--runner",
        metavar="NAME",
        help=f"a Beam runner, or {INLINE} for no Beam (default: {INLINE})",
    )


def _read_outputs(allowed: Sequence[str], text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in allowed:
            raise argparse.ArgumentTypeError(f"{brief(name)} is none of {', '.join(allowed)}")
    return names

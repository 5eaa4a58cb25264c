"""`dedup-transforms audit`: checks a period of the job's topics, or tells one key's story."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, Final

from dedup_transforms.cli import kafka_flags
from dedup_transforms.cli.errors import UsageError, printable, silence
from dedup_transforms.cli.kafka_request import read_request
from dedup_transforms.cli.proving import read_time, scanning
from dedup_transforms.cli.state import meanings_of
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.micros import LATEST, NEVER, show_time
from dedup_transforms.core.records.keys import CONTENT, encode_key
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.prove.audit.audit import audit
from dedup_transforms.kafka.prove.audit.report import FAULTS, Report
from dedup_transforms.kafka.prove.audit.topics import Topics
from dedup_transforms.kafka.prove.audit.trace import Copy, Trace
from dedup_transforms.kafka.prove.scanner import NOWHERE, Scanner

_MOST_PARTS: Final = 8
_VERDICTS: Final = (
    "Clean: every record is in exactly one output, and no key came out twice.",
    "Not clean.",
    "The audit can't tell.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = parser.add_argument_group(
        "the audit",
        "Its status is 0 if the period is clean, 1 if it is not, and 2 if it can't tell.\n"
        "The other flags are the job's, and must be as it has them.",
    )
    own.add_argument("--since", metavar="TIME", help=f"{kafka_flags.TIME_HELP} (default: the first record)")
    own.add_argument("--until", metavar="TIME", help="the end of the period, likewise (default: none)")
    own.add_argument("--trace", nargs="+", metavar="KEY", help="tell this key's story: a word for each part")
    own.add_argument("--json", action="store_true", help="give the report for a machine")
    kafka_flags.add_arguments(parser)


def run(args: argparse.Namespace, beam_args: Sequence[str]) -> int:
    request, now = read_request(args, beam_args), wall_clock()
    plan = request.plan
    since, until = (
        read_time(args.since, "--since", NEVER, now),
        read_time(args.until, "--until", 2**63 - 1, now),
    )
    if since >= min(until, LATEST):
        raise UsageError("--since must be before --until")
    if plan.outputs.unique is None:
        raise UsageError("audit needs --output-topic: it doesn't read a table")
    keys = _keys(args.trace, plan.settings) if args.trace else None
    with scanning(request, UsageError) as scanner:
        topics = Topics(scanner, now)
        trace = Trace(topics, since, until, keys) if keys else None
        report = trace.run() if trace else audit(topics, since, until)
    described = _describe(report, scanner, plan.settings)
    if trace:
        described["copies"] = [_describe_copy(copy, scanner) for copy in sorted(trace.copies)]
    text = json.dumps(described, indent=2) if args.json else "\n".join(map(printable, _lines(described)))
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as after `| head`, which must not make the period clean
        silence(sys.stdout)
    return report.status


def _keys(words: list[str], settings: Settings) -> set[bytes]:
    if settings.selected["key"] == (CONTENT,):
        raise UsageError("--trace doesn't go with --content, which has no key to name")
    if len(words) > _MOST_PARTS:
        raise UsageError(f"--trace takes one key of at most {_MOST_PARTS} parts")
    parts = settings.selected["key"]
    if all(isinstance(part, str) for part in parts) and len(parts) != len(words):
        raise UsageError(f"--trace takes a word for each part of the key: {len(parts)}, not {len(words)}")
    keys = set()
    for values in product(*([*meanings_of(word), word.encode(errors="surrogateescape")] for word in words)):
        with suppress(ValueError):  # past a limit, so it was never a key
            keys.add(encode_key(values[0] if len(values) == 1 else values))
    if not keys:
        raise UsageError("--trace was given words that can't be a key")
    return keys


def _where(spot: int, scanner: Scanner) -> dict[str, Any] | None:
    return (
        None
        if spot == NOWHERE
        else dict(zip(("topic", "partition", "offset"), scanner.locate(spot), strict=True))
    )


def _describe(report: Report, scanner: Scanner, settings: Settings) -> dict[str, Any]:
    outputs = [
        own.output for own in settings.verdicts if own.output != "conflicts" or settings.rules.compares
    ]
    return {
        "version": 1,
        "status": report.status,
        "records": report.records,
        "outputs": {name: report.counts[name] for name in outputs},
        "without_topic": dict(+report.without_topic),
        **{name: report.counts[name] for name in ("pending", "recovered", *report.findings)},
        "findings": [
            {"kind": kind, "record": _where(spot, scanner), "why": why, "other": _where(other, scanner)}
            for kind, findings in report.findings.items()
            for spot, why, other in findings
        ],
        "doubts": report.doubts,
    }


def _describe_copy(copy: Copy, scanner: Scanner) -> dict[str, Any]:
    stamp, time = (None if own == NEVER else show_time(own) for own in (copy.stamp, copy.time))
    record, out = _where(copy.spot, scanner), _where(copy.out, scanner)
    return {
        "record": record,
        "timestamp": stamp,
        "time": time,
        "output": copy.output,
        "at": out,
        "why": copy.why,
    }


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def show(where: dict[str, Any] | None, before: str = "") -> str:
        return before + "{topic}:{partition}:{offset}".format(**where) if where else ""

    for copy in report.get("copies", ()):
        time = f", time {copy['time']}" if copy["time"] else ""
        source = show(copy["record"]) or "(not in the input)"
        output = copy["output"] + show(copy["at"], " at ")
        yield f"{source}, stamped {copy['timestamp']}{time}: {output}: {copy['why']}"
    if report.get("copies") == []:
        yield "No record of the period has that key."
    elif "copies" not in report:
        dropped = {name: f" ({count:,} in no topic)" for name, count in report["without_topic"].items()}
        counts = [f"{count:,} {name}{dropped.get(name, '')}" for name, count in report["outputs"].items()]
        yield f"{report['records']:,} records: {', '.join(counts)}"
        if report["recovered"]:
            yield f"{report['recovered']:,} of the late ones have been recovered."
        if report["pending"]:
            yield f"The job has yet to reach {report['pending']:,} of them."
    for own in report["findings"]:
        yield f"{own['kind']}: {show(own['record'])}: {own['why']}{show(own['other'], ' ')}"
    yield from (f"uncertain: {doubt}" for doubt in report["doubts"])
    found = [f"{report[kind]:,} {kind}" for kind in (*FAULTS, "uncertain") if report[kind]]
    if report["status"] or "copies" not in report:
        yield _VERDICTS[report["status"]] + (f" Records: {', '.join(found)}." if found else "")

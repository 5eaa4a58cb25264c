"""`dedup-transforms recover`: delivers the late records whose keys never came out."""

import argparse
from collections.abc import Iterator, Sequence

from dedup_transforms.cli import kafka_flags
from dedup_transforms.cli.errors import Failure, UsageError, say
from dedup_transforms.cli.kafka_request import read_request
from dedup_transforms.cli.proving import scanning
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.micros import NEVER, show_time
from dedup_transforms.kafka.errors import Fenced
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.prove.recover import Recovery


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = parser.add_argument_group(
        "recovering", "The other flags are the job's, and must be as it has them."
    )
    own.add_argument(
        "--dry-run", action="store_true", dest="only_counts", help="only count, and write nothing"
    )
    kafka_flags.add_arguments(parser)


def run(args: argparse.Namespace, beam_args: Sequence[str]) -> int:
    request = read_request(args, beam_args)
    plan = request.plan
    _refuse_what_is_unsure(plan)
    with scanning(request, Failure) as scanner:
        recovery = Recovery(scanner, wall_clock)
        if request.table:
            request.table.refuse_if_gone(plan.outputs, scanner.broker)
        try:
            recovery.run(writes=not args.only_counts)
        except Fenced:
            raise Failure("another recover has started on these outputs, or a transaction expired") from None
    for line in _lines(recovery, plan, args.only_counts):
        say(line)
    return 0


def _refuse_what_is_unsure(plan: Plan) -> None:
    topics, settings = plan.outputs.topics, plan.settings
    refusals = {
        "needs --late-topic and --output-topic": not {"late", "unique"} <= topics.keys(),
        "needs a --late-topic that takes no other output": list(topics.values()).count(topics.get("late", ""))
        > 1,
        "doesn't go with --keep latest: the job could emit a higher version meanwhile": settings.keeps_latest,
        "doesn't go with --expiry sliding: it can't see what renewed a key": settings.rules.sliding,
        "needs --time: a retry with a new Kafka timestamp would be on time, and come out again": (
            settings.times.event_time is None
        ),
    }
    for refusal, holds in refusals.items():
        if holds:
            raise UsageError(f"recover {refusal}")


def _lines(recovery: Recovery, plan: Plan, only_counts: bool) -> Iterator[str]:
    counts = recovery.counts
    repeats = ["duplicates", *["conflicts"] * plan.settings.rules.compares]
    left = counts["waiting"] + counts["uncertain"] + counts["unreadable"]
    total = counts["unique"] + left + sum(counts[name] for name in repeats)
    parts = [f"{counts['unique']:,} {'to recover' if only_counts else 'recovered'}"]
    parts += [f"{counts[name]:,} {name}" for name in repeats]
    yield f"{total:,} late records: {', '.join(parts)}, {left:,} left"
    horizon = "not known yet" if recovery.floor == NEVER else f"at {show_time(recovery.floor)}"
    reasons = {
        "waiting": f"for a later run, as the job could still emit their keys. Its horizon is {horizon}",
        "uncertain": "for good, as retention or --seen-since may hide their originals. The unique topic is"
        f" whole only for records from {show_time(recovery.whole_from)} on",
        "unreadable": "for good, as they can't be read, or come from a topic that this job doesn't read",
    }
    for kind, reason in reasons.items():
        if counts[kind]:
            yield f"{counts[kind]:,} are left, from {recovery.examples[kind]} on, {reason}."
    if earlier := recovery.state.left - counts["uncertain"] - counts["unreadable"]:
        yield f"Earlier runs left {earlier:,} for good."
    if counts["failed"]:
        yield f"warning: the table refused {counts['failed']:,} of the recovered records."
    if recovery.missed:
        yield "warning: retention has removed late records that no run had recovered."

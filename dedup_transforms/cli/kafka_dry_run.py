"""`dedup-transforms kafka --dry-run`: what the job would make of a topic, and which settings it needs."""

import math

from dedup_transforms.cli.errors import Failure, say
from dedup_transforms.cli.kafka_request import ENDLESS, Request
from dedup_transforms.cli.proving import read_time, scanning
from dedup_transforms.cli.report import print_summary
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.micros import NEVER, read_duration
from dedup_transforms.files.tally import advised_flags
from dedup_transforms.kafka.prove.dry_run import DryRun


def run(request: Request) -> int:
    now, is_given = wall_clock(), request.args.allowed_lateness != ENDLESS
    since = read_time(request.args.since, "--since", NEVER, now)
    for note in request.notes():
        say(note)
    with scanning(request, Failure) as scanner:
        trial = DryRun(scanner)
        trial.run(since, now)
    settings = scanner.plan.settings
    print_summary(trial.tally, settings)
    summary, rules = trial.tally.summary(settings), settings.rules
    spans = {"With these flags": rules.lateness + rules.span} if is_given else {}
    if "suggested_lateness" in summary:
        advised = summary["suggested_lateness"]["100%"], summary["suggested_lifetime"] or "0s"
        spans[f"With {advised_flags(summary, '100%')}"] = sum(read_duration(own, "advice") for own in advised)
    for flags, span in spans.items():
        keys = trial.most_keys(span)
        megabytes = math.ceil(keys * trial.key_bytes() / 10**6)
        say(f"{flags}, the job would hold about {keys:,} keys, in {megabytes:,} MB.")
    return 0

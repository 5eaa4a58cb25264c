"""`dedup-transforms files`: from files or standard input to a folder or standard output."""

import argparse
from collections.abc import Sequence

from dedup_transforms.cli.errors import naming_files, quiet_libraries, say
from dedup_transforms.cli.files_flags import add_arguments as add_arguments
from dedup_transforms.cli.files_job import make_job
from dedup_transforms.cli.report import ProgressBar, print_summary
from dedup_transforms.cli.signals import ending_on_signal
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.core.settings import cap_warning
from dedup_transforms.files.run import run_job


def run(args: argparse.Namespace, beam_args: Sequence[str]) -> int:
    with naming_files(), quiet_libraries():
        job = make_job(args, beam_args)
        if warning := cap_warning(job.rules, "--max-keys"):
            say(f"warning: {warning}")
        progress = ProgressBar(job)
        with ending_on_signal(job.is_live) as signals:
            try:
                tally = run_job(job, progress, lambda: bool(signals))
            finally:
                progress.clear()
    print_summary(tally, job)
    counts = {name: tally.counts[Verdict[name.upper()]] for name in args.fail_on}
    if faults := [f"{count:,} {name}" for name, count in counts.items() if count]:
        say(f"--fail-on: {', '.join(faults)}")
    return 128 + signals[0] if signals else int(bool(faults))

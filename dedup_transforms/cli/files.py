"""`dedup-transforms files`: from files or standard input to a folder or standard output."""

import argparse
import re
from collections.abc import Sequence

from dedup_transforms.cli.errors import naming_files, quiet_libraries, say
from dedup_transforms.cli.files_flags import add_arguments as add_arguments
from dedup_transforms.cli.files_job import make_job
from dedup_transforms.cli.report import ProgressBar, print_summary
from dedup_transforms.cli.signals import ending_on_signal
from dedup_transforms.core.settings import cap_warning
from dedup_transforms.files.run import run_job
from dedup_transforms.files.tally import OUTPUTS
from dedup_transforms.formats.streams import extension_of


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
    print_summary(tally, job.settings)
    if job.output and re.fullmatch(r"\.[a-z]+", extension_of(job.output).lower()):
        say(f"--output {job.output} is a folder, with a file for each output. For one file, use > instead.")
    if faults := [
        f"{tally.count(name):,} {name}" for name in dict.fromkeys(args.fail_on) if tally.count(name)
    ]:
        say(f"--fail-on: {', '.join(faults)}")
    if lost := [OUTPUTS[verdict] for verdict in job.unkept if tally.counts[verdict]]:
        say(
            f"Nothing kept the records of {' and '.join(lost)}: give --output DIR to keep them,"
            f" or --discard {','.join(lost)} to let them go."
        )
    if signals:
        return 128 + signals[0]
    return 2 if tally.records and not tally.has_valid else int(bool(faults or lost))

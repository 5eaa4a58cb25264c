"""From the flags of the `files` command to the job that they describe, or to a refusal."""

import argparse
import codecs
import logging
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Final

from dedup_transforms.cli.errors import UsageError
from dedup_transforms.cli.files_flags import EMBEDDED_RUNNER
from dedup_transforms.cli.options import naming_flags, read_settings
from dedup_transforms.core.errors import brief
from dedup_transforms.core.records.expression import Expression, names_read
from dedup_transforms.core.rules.rules import DEFAULT_SHARDS, MAX_SHARDS, check_count
from dedup_transforms.core.settings import NO_KEY, Settings
from dedup_transforms.files.job import INLINE, Job
from dedup_transforms.formats.blocks import ReadOptions
from dedup_transforms.formats.finding import find_inputs, natural_order, unread_folders
from dedup_transforms.formats.streams import STDIN, file_systems, is_remote
from dedup_transforms.similar.texts import DEFAULT_THRESHOLD, SimilarSet, TextReader

_NO_EFFECT_ON_RESULTS: Final = (
    *("inputs", "output", "state", "runner", "shards", "beam_args"),
    *("fail_on", "discard", "exact_numbers"),
)
_STORED_APART: Final = ("seen", "keep", "order_by")


def make_job(args: argparse.Namespace, beam_args: Sequence[str]) -> Job:
    _check_combinations(args)
    if beam_args and _reads_remote(args):
        from apache_beam.options.pipeline_options import PipelineOptions

        file_systems().set_options(PipelineOptions(list(beam_args)))
    settings = read_settings(args, stamped=False, **({"key": NO_KEY} if args.similar else {}))
    _check_settings(args, settings)
    threshold = DEFAULT_THRESHOLD if args.threshold is None else args.threshold
    shards = DEFAULT_SHARDS if args.shards is None else args.shards
    with naming_flags():
        texts = TextReader(args.similar, args.within) if args.similar else None
        SimilarSet(settings.rules, threshold)  # refuses a wrong threshold before anything is written
        check_count(shards, "shards", MAX_SHARDS)
        delete_when = None if args.delete_when is None else Expression(args.delete_when)

    inputs, seen = find_inputs(args.inputs), find_inputs(args.seen or ())
    folders = seen.folders | inputs.folders
    unread = {column for name in inputs.names for column in unread_folders(name, folders)}
    ignored = [name for name in args.ignore or () if name not in unread]
    return Job(
        inputs=inputs.names,
        seen=seen.names,
        folders=folders,
        options=ReadOptions(
            fields=tuple(
                names_read(*settings.selectors, args.similar, *args.within or (), delete_when, *ignored)
            ),
            whole=settings.fields is None or (delete_when is not None and delete_when.reads_whole),
            ignore=tuple(args.ignore or ()),
            format=args.format,
            encoding=_read_encoding(args.encoding),
            delimiter=_read_delimiter(args.delimiter) or ("\t" if args.format == "tsv" else None),
            header=not args.no_header,
            quotes=args.quotes or (False if args.no_quotes else None),
            pattern=_check_pattern(args.pattern),
            records=args.records,
        ),
        settings=settings,
        texts=texts,
        threshold=threshold,
        delete_when=delete_when,
        explain=args.explain,
        output=args.output,
        discard=args.discard,
        state=args.state,
        runner=_choose_runner(args, beam_args),
        shards=shards,
        beam_args=beam_args,
        flags={
            "--" + name.replace("_", "-"): repr(value)
            for name, value in vars(args).items()
            if name not in (*_NO_EFFECT_ON_RESULTS, *_STORED_APART)
        },
    )


def _reads_remote(args: argparse.Namespace) -> bool:
    return any(map(is_remote, [*args.inputs, *(args.seen or ())]))


def _check_combinations(args: argparse.Namespace) -> None:
    def given(name: str) -> bool:
        value = getattr(args, name.replace("-", "_"))
        return value is not None and value is not False

    for name in ("time", "similar", "output", "state", "pattern", "records", "delete_when"):
        if getattr(args, name) == "":
            raise UsageError(f"--{name.replace('_', '-')} is empty")
    needs = {
        **dict.fromkeys(("allowed-lateness", "time-unit", "time-format", "timezone", "max-keys"), "time"),
        **dict.fromkeys(("within", "threshold"), "similar"),
        **dict.fromkeys(("state", "explain"), "output"),
    }
    for name, needed in needs.items():
        if given(name) and not given(needed):
            raise UsageError(f"--{name} needs --{needed} too")
    if given("time") and not given("allowed-lateness") and args.keep != "latest":
        raise UsageError("--time needs --allowed-lateness too: try 1m, and the summary will suggest a value")
    for name in ("key", "content", "ignore", "compare", "compare-content", "max-keys"):
        if given(name) and given("similar"):
            raise UsageError(f"--{name} doesn't go with --similar; to compare within groups, give --within")
    if given("similar") and args.keep == "latest":
        raise UsageError(
            "--similar doesn't go with --keep latest: near-duplicates have no key to keep one of"
        )
    if args.keep == "latest" and not (args.key or args.content):
        raise UsageError("--keep latest needs --key or --key-expr too")
    if "" in (args.order_by or ()):
        raise UsageError("--order-by is empty")
    if given("pattern") and args.format not in (None, "log"):
        raise UsageError(f"--pattern is for plain logs, not --format {args.format}")
    if given("records") and (args.format not in (None, "json") or given("pattern")):
        raise UsageError("--records is for --format json")
    if STDIN in (args.seen or ()):
        raise UsageError("--seen takes files, not standard input")
    for name in ("output", "state"):
        if given(name) and is_remote(getattr(args, name)):
            raise UsageError(f"--{name} must be on a local or mounted disk")


def _check_settings(args: argparse.Namespace, settings: Settings) -> None:
    needs = {
        "--fail-on conflicts needs --compare or --compare-content": (
            "conflicts" in args.fail_on,
            settings.rules.compares,
        ),
        "--fail-on superseded needs --keep latest": ("superseded" in args.fail_on, settings.keeps_latest),
        "--fail-on deleted needs --delete-when": ("deleted" in args.fail_on, args.delete_when),
        "--delete-when needs --keep latest": (args.delete_when, settings.keeps_latest),
        # A key's earlier versions are out already, so its delete must be too.
        "--delete-when with --seen, or on standard input, needs --output": (
            args.delete_when and (args.seen or STDIN in args.inputs),
            args.output,
        ),
    }
    for message, (is_given, is_met) in needs.items():
        if is_given and not is_met:
            raise UsageError(f"{message} too")
    if not settings.is_by_place:
        return
    by_place = {
        "standard input": (STDIN in args.inputs, "every record would be the latest as it arrives"),
        "--seen": (args.seen, "every record would be newer than those seen"),
    }
    for name, (is_given, reason) in by_place.items():
        if is_given:
            raise UsageError(f"--keep latest with {name} needs --order-by or --time, or {reason}")
    for first, second in pairwise(args.inputs):
        if first < second and natural_order(first) > natural_order(second):
            raise UsageError(
                f"the last row wins, and {first} is before {second}, as a shell sorts them: quote the glob,"
                " or name them in order. If this is their order, write one of them by another path"
            )


def _choose_runner(args: argparse.Namespace, beam_args: Sequence[str]) -> str:
    causes = {
        "--similar": args.similar,
        "--keep latest": args.keep == "latest",
        "standard input": STDIN in args.inputs,
    }
    only_inline = next(filter(causes.get, causes), None)
    runner: str = args.runner or (EMBEDDED_RUNNER if beam_args and not only_inline else INLINE)
    if runner.lower() == INLINE:
        if beam_args and not _reads_remote(args):
            raise UsageError(f"{beam_args[0].split('=')[0]} is an option of Beam's, and this run is inline")
        return INLINE
    if only_inline:
        raise UsageError(f"{only_inline} is judged inline: leave --runner out")
    from apache_beam.runners import create_runner

    from dedup_transforms.beam.runtime.releases import runner_name

    logging.getLogger("apache_beam.utils.subprocess_server").setLevel(logging.ERROR)  # it warns at exit
    try:
        create_runner(runner_name(runner))
    except (ValueError, ImportError, AttributeError) as error:
        raise UsageError(
            f"--runner {brief(runner)} is neither {INLINE} nor a Beam runner: {error}"
        ) from error
    return runner


def _read_encoding(name: str) -> str:
    try:
        b"a\0\0\0".decode(name, "ignore")  # refuses codecs that are not for text
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {brief(name)} is unknown: try utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _read_delimiter(text: str | None) -> str | None:
    if text in ("tab", "\\t"):
        return "\t"
    if text is not None and (len(text) != 1 or text in '"\r\n'):
        raise UsageError(f"--delimiter must be one character other than a quote, or tab, not {brief(text)}")
    return text


def _check_pattern(pattern: str | None) -> str | None:
    try:
        re.compile(pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"--pattern is not a regular expression: {error}") from None
    return pattern

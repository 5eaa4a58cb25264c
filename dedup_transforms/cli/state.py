"""The `state` command: looking into a --state file, and letting keys or a failed run go."""

import argparse
import json
from ast import literal_eval
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import reduce
from itertools import compress, product
from math import prod
from typing import Any, Final
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.cli.errors import UsageError, naming_files, printable
from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER, show_time
from dedup_transforms.core.records.fields import without
from dedup_transforms.core.records.json_numbers import read_number
from dedup_transforms.core.records.keys import encode_key, fingerprint
from dedup_transforms.core.records.older import Edition
from dedup_transforms.core.rules.ledger import Ledger
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.rules.table import HIGH, LOW, TIME, Rows
from dedup_transforms.files.held import Held
from dedup_transforms.files.stored import Contents, StoredState
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.header import plain

_MOST_READINGS: Final = 256
_EXAMPLES: Final = """actions:
  show           the settings, the keys held, the watermark and the inputs
  has KEY...     status 0 if the key is held, and 1 if not
  forget KEY...  let the key through again; status 1 if it was not held
  abandon        undo a run that failed before it finished

Several words are the parts of one key. A word is tried as text and as JSON: 7 finds "7" or 7.
With --content, give the record as a JSON object, or a log's line.
Put -- before a word that starts with a dash."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("file", metavar="FILE", help="what the files command was given as --state")
    parser.add_argument("action", choices=("show", "has", "forget", "abandon"))
    parser.add_argument("key", nargs="*", default=[], metavar="KEY")
    parser.add_argument("--as", dest="kind", choices=("text", "json"), help="read the words only this way")


def run(args: argparse.Namespace, beam_args: Sequence[str]) -> int:
    if beam_args:
        raise UsageError(f"unknown option {beam_args[0].split('=')[0]}")
    if bool(args.key) != (args.action in ("has", "forget")):
        raise UsageError(f"{args.action} {'takes no' if args.key else 'needs a'} KEY")
    stored = StoredState(args.file)
    with naming_files():
        if not stored.path.is_file():
            raise FileError(f"{args.file}: {'not a file' if stored.path.exists() else 'no such file'}")
        if args.action == "show":
            return _show(*stored.read())
        if args.action == "has":
            return _has(*stored.read(), args)
        with stored.locked():
            return _forget(stored, args) if args.action == "forget" else _abandon(stored)


def _show(contents: Contents, held: Held) -> int:
    progress = contents.progress
    lines = ["Settings:"]
    lines += [f"  {name} {v}" for name, v in contents.settings.items() if v not in ("None", "False", "[]")]
    if "--similar" not in contents.settings:
        rows = _marks(contents, held)
        repeats = contents.settings["--lifetime"] != "None"
        lines.append(f"Keys held: {len(np.unique(rows[:, :TIME], axis=0) if repeats else rows):,}")
    reached = held.watermark.reached
    lines.append(f"Watermark: {'none' if reached == NEVER else show_time(reached)}")
    if held.floor != NEVER:
        lines.append(f"Late for good, as keys were let go: times before {show_time(held.floor)}")
    if progress.form.columns:
        lines.append(f"Columns: {', '.join(progress.form.columns)}")
    ending = "finished" if progress.phase == "finished" else "unfinished"
    lines.append(f"Last run: {ending}, {progress.tally.records:,} records, into {progress.output}")
    for title, inputs in (("Inputs:", contents.inputs), ("Taken in by --seen:", contents.seen)):
        lines += [title] * bool(inputs) + [f"  {name} ({size:,} bytes)" for name, (size, _) in inputs.items()]
    print(*map(printable, lines), sep="\n")
    return 0


def _has(contents: Contents, held: Held, args: argparse.Namespace) -> int:
    rows = _marks(contents, held)
    found = _find(contents, rows, args)
    for key, positions in found.items():
        time = (
            f", at {show_time(int(rows[positions, TIME].max()))}" if held.watermark.reached != NEVER else ""
        )
        print(printable(f"held: {key}{time}"))
    return 0 if found else _not_held(held)


def _forget(stored: StoredState, args: argparse.Namespace) -> int:
    contents, held = stored.read()
    if contents.progress.phase != "finished":
        raise UsageError(f"{args.file} holds an unfinished run: finish or abandon it first")
    rows = _marks(contents, held)
    found = _find(contents, rows, args)
    if not found:
        return _not_held(held)
    if len(found) > 1:
        raise UsageError(
            f"{' and '.join(found)} are different keys, and each is held: give --as text or --as json"
        )
    [(key, positions)] = found.items()
    ledger, gone = _codec(contents), rows[positions[0], :TIME]

    def others() -> Iterator[bytes]:
        for marks, versions in map(ledger.decode, held.marks()):
            kept = (marks[:, :TIME] != gone).any(axis=1)
            yield ledger.encode(marks[kept], list(compress(versions, kept)))

    stored.write(contents, held._replace(marks=others))
    print(printable(f"forgotten: {key}. Its next record is emitted, unless it is late"))
    return 0


def _abandon(stored: StoredState) -> int:
    progress = stored.read()[0].progress
    if progress.phase == "finished":
        raise UsageError(f"{stored.name} holds no unfinished run")
    if progress.phase == "publishing":
        raise UsageError("the run's results may be out already: finish it, by giving its command again")
    stored.abandon(progress)
    print(
        "The unfinished run was abandoned. Discard its .partial outputs: their records will be judged again"
    )
    return 0


def _not_held(held: Held) -> int:
    gone = "" if held.floor == NEVER else f"; keys from before {show_time(held.floor)} were let go"
    print(f"not held{gone}")
    return 1


def _codec(contents: Contents) -> Ledger:
    """An empty ledger of the kind that wrote the marks."""
    settings = contents.settings
    if "--similar" in settings:
        raise UsageError("a state of --similar holds no keys, only signatures of texts")
    return new_ledger(Rules(compares=settings["--compare"] != "None", keeps_latest="--keep" in settings))


def _marks(contents: Contents, held: Held) -> Rows:
    decode = _codec(contents).decode
    parts = [decode(part)[0][:, : TIME + 1] for part in held.marks()]
    return np.concatenate([np.empty((0, TIME + 1), np.int64), *parts])


def _find(contents: Contents, rows: Rows, args: argparse.Namespace) -> dict[str, NDArray[np.intp]]:
    """The rows of each key that the words can mean and that is held, by the key as JSON."""
    key = contents.settings["--key"]
    parts = 1 if key == "CONTENT" else None if "Expression(" in key else len(literal_eval(key))
    if parts not in (None, len(args.key)):
        raise UsageError(f"the key is {key}: give one word for each part, not {len(args.key)}")
    meanings = [_meanings(word, args.kind, contents) for word in args.key]
    if prod(map(len, meanings)) > _MOST_READINGS:  # each is a search of all the rows
        raise UsageError("so many words can be read in too many ways: give --as text or --as json")
    found = {}
    for values in product(*meanings):
        value = values[0] if len(values) == 1 else values
        with suppress(ValueError):  # past a limit, so it was never a key
            high, low = np.frombuffer(fingerprint(encode_key(value)), "<i8")
            if len(positions := np.flatnonzero((rows[:, HIGH] == high) & (rows[:, LOW] == low))):
                found[json.dumps(value, default=str, ensure_ascii=False)] = positions
    return found


def meanings_of(word: str, kind: str | None = None, read_float: Any = read_number) -> list[Any]:
    """The keys that a word on the command line can stand for."""
    meanings: list[Any] = [] if kind == "json" else [word]
    if kind != "text":
        try:
            meanings.append(json.loads(word, parse_float=read_float))
        except (ValueError, RecursionError):
            if kind == "json":
                raise UsageError(f"{brief(word)} is not JSON") from None
    if kind is None:
        for read in (UUID, date.fromisoformat, datetime.fromisoformat):  # as Parquet and Avro hold them
            with suppress(ValueError):
                meanings.append(read(word))
    return meanings


def _meanings(word: str, kind: str | None, contents: Contents) -> list[Any]:
    rounds = Edition.of(contents.settings) is Edition.OLDER_ROUNDED
    meanings = meanings_of(word, kind, float if rounds else read_number)
    if contents.settings["--key"] == "CONTENT":
        ignored = literal_eval(contents.settings["--ignore"])
        meanings = [reduce(without, ignored, _as_columns(value, contents, ignored)) for value in meanings]
    return meanings


def _as_columns(record: Any, contents: Contents, ignored: list[str]) -> Any:
    """A table's columns match whatever their case, so they are held under their plain names."""
    names = [*(contents.progress.form.columns or ()), *ignored]
    if not isinstance(record, dict):
        return record
    by_plain = {plain(name): name for name in names} if contents.progress.form.columns else {}
    return {name if name in names else by_plain.get(plain(name), name): v for name, v in record.items()}

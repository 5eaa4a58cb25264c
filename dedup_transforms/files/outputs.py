"""Writing the outputs. Each grows under a partial name, and summary.json says that all are complete."""

import io
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Final

import numpy as np

from dedup_transforms.core.micros import show_time
from dedup_transforms.core.rules.rules import CONFLICTS, DUPLICATES, SUPERSEDED, UNIQUE, Verdict
from dedup_transforms.files.disk import draft_of, partial_of, replacing, sync_folder, writing
from dedup_transforms.files.drafts import Draft
from dedup_transforms.files.explain import Original
from dedup_transforms.files.folder import SUMMARY, Folder
from dedup_transforms.files.job import Job
from dedup_transforms.files.judges import Outcome
from dedup_transforms.files.sink import Extent, Sink
from dedup_transforms.files.tally import DELETED, OUTPUTS
from dedup_transforms.formats.background import Background
from dedup_transforms.formats.blocks import Layout, plain_text
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.streams import STDIN, extension_of, is_remote

_INVALID: Final = "invalid.jsonl"
_MATCHES: Final = "matches.jsonl"
_REPORT: Final = Layout(".jsonl", "a report")

_as_json: Final = json.JSONEncoder(default=plain_text, skipkeys=True).encode


class OutputFiles:
    """They start afresh, or are cut back to `extents`."""

    def __init__(self, job: Job, layout: Layout, names: Sequence[str], extents: Mapping[str, Extent]) -> None:
        self._job, self._layout, self._names, self._extents = job, layout, names, extents
        self._folder = None if job.output is None else Path(job.output)
        self._extension = extension_of(job.inputs[0]) or layout.extension
        self._verdicts = [verdict for verdict in job.outputs if verdict != Verdict.INVALID]
        self._optional = {*map(self._name, (CONFLICTS, SUPERSEDED, DELETED)), _MATCHES}
        reports = [_INVALID, _MATCHES] if job.explain or job.texts else [_INVALID]
        self._layouts = dict.fromkeys(map(self._name, self._verdicts), layout) | dict.fromkeys(
            reports, _REPORT
        )
        if extents:  # an earlier release may have begun the run with fewer
            self._layouts = {name: own for name, own in self._layouts.items() if name in extents}
        self._sinks: dict[str, Sink] = {}
        self._drafts: dict[str, Draft] = {}
        self._spool: io.FileIO | None = None
        self._refuse_clashes()

    def open(self, stack: ExitStack) -> None:
        extents = self._extents
        if self._folder is None:
            if self._layout.is_final:
                file = io.FileIO(sys.stdout.fileno(), "wb", closefd=False)
            else:
                file = self._spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            sink = Sink("standard output", file, self._layout, self._job.options.encoding, None)
            self._sinks[self._name(UNIQUE)] = sink
            return
        Folder(self._job, self._layouts).claim(extents)
        for name, layout in self._layouts.items():
            # A live stream may never end, so its records are written where they can be followed.
            path = self._folder / name if self._job.is_live else partial_of(self._folder / name)
            with writing(path):
                file = stack.enter_context(io.FileIO(path, "a+b" if name in extents else "wb"))
                file.seek(0)
            encoding = "utf-8" if layout is _REPORT else self._job.options.encoding
            self._sinks[name] = Sink(path, file, layout, encoding, extents.get(name))
            if self._job.is_live:
                continue
            self._sinks[name].background = stack.enter_context(closing(Background()))
            if name not in extents and (start := layout.converter()):
                self._drafts[name] = stack.enter_context(closing(Draft(self._folder / name, start)))
        sync_folder(self._folder)

    def write(self, outcome: Outcome) -> None:
        for verdict in self._verdicts:
            sink = self._sinks.get(self._name(verdict))
            if sink and len(chosen := np.flatnonzero(outcome.verdicts == verdict)):
                sink.write(rendered := self._layout.render(self._layout.take(outcome.pack.records, chosen)))
                if draft := self._drafts.get(self._name(verdict)):
                    draft.add(rendered)
        if _INVALID in self._sinks:
            details, records = outcome.pack.details, outcome.pack.records
            entries = (
                (
                    at,
                    {
                        "reason": details[at].reason,
                        "msg": details[at].message,
                        "raw": self._layout.show(records, at),
                    },
                )
                for at in np.flatnonzero(outcome.verdicts == Verdict.INVALID).tolist()
            )
            self._report(_INVALID, outcome, entries)
        if outcome.originals:
            repeats = np.flatnonzero(np.isin(outcome.verdicts, [DUPLICATES, CONFLICTS, SUPERSEDED])).tolist()
            pairs = zip(repeats, outcome.originals, strict=True)
            self._report(_MATCHES, outcome, ((at, self._explain(outcome, at, one)) for at, one in pairs))
        if outcome.matches and _MATCHES in self._sinks:
            matches = (
                {"matched_file": match.label[0], "matched_line": match.label[1], "distance": match.distance}
                for match in outcome.matches
            )
            self._report(
                _MATCHES, outcome, zip(np.flatnonzero(outcome.verdicts == DUPLICATES), matches, strict=True)
            )

    def end(self) -> None:
        for sink in self._sinks.values():
            sink.end()

    def sync(self) -> dict[str, Extent]:
        for sink in self._sinks.values():
            sink.sync()
        return {name: sink.extent() for name, sink in self._sinks.items()}

    def publish(self, summary: Mapping[str, Any]) -> None:
        """Gives the outputs their names. After a crash, calling it again finishes the job."""
        if self._folder is None:
            if self._spool is not None:
                with writing("standard output"), open(sys.stdout.fileno(), "wb", closefd=False) as target:
                    self._layout.convert(self._spool, target)
            return
        with writing(self._folder):
            for name, layout in self._layouts.items():
                path = self._folder / name
                partial = partial_of(path)
                if self._job.is_live or partial.exists():
                    self._finish_file(path if self._job.is_live else partial, path, layout)
                elif not path.exists():
                    raise FileError(f"{partial} has gone since the run was interrupted")
        Folder(self._job, self._layouts).complete(summary, self._optional - set(self._layouts))

    def _finish_file(self, written: Path, path: Path, layout: Layout) -> None:
        if layout.is_final:
            written.replace(path)
            return
        if path.name in self._drafts:
            self._drafts[path.name].publish()
        else:
            with written.open("rb") as rendered, replacing(path) as target:
                layout.convert(rendered, target)
        partial_of(path).unlink(missing_ok=True)

    def _explain(self, outcome: Outcome, at: int, original: Original) -> dict[str, Any]:
        has_time = self._job.has_times or self._job.rules.lifetime
        return {
            "output": OUTPUTS[outcome.verdicts[at]],
            "key": outcome.pack.details[at],
            "held_time": show_time(original.held_time) if has_time else None,
            "matched_file": self._names[original.source] if original.line else None,
            "matched_line": original.line or None,
        }

    def _name(self, verdict: int) -> str:
        return OUTPUTS[verdict] + self._extension

    def _report(self, name: str, outcome: Outcome, entries: Iterable[tuple[int, dict[str, Any]]]) -> None:
        sources, lines = outcome.pack.sources, outcome.pack.lines
        rows = ({"file": self._names[sources[at]], "line": int(lines[at]), **entry} for at, entry in entries)
        self._sinks[name].write("".join(_as_json(row) + "\n" for row in rows).encode())

    def _refuse_clashes(self) -> None:
        names = [*self._layouts, *self._optional, SUMMARY]
        own = [str(self._folder / name) for name in names] if self._folder else []
        if self._job.state and os.path.realpath(self._job.state) in map(os.path.realpath, own):
            raise FileError(f"--state {self._job.state} is one of the outputs: give it another name")
        own += [self._job.state] if self._job.state else []
        targets: list[str | int] = [
            str(name(Path(path))) for path in own for name in (Path, partial_of, draft_of)
        ]
        targets += [] if self._folder else [sys.stdout.fileno()]
        written = {_identity(target): target for target in targets}
        for name in [*self._job.inputs, *self._job.seen]:
            identity = None if is_remote(name) else _identity(sys.stdin.fileno() if name == STDIN else name)
            if identity is not None and identity in written:
                target = "standard output" if isinstance(written[identity], int) else written[identity]
                raise FileError(f"the output {target} would overwrite the input {name}")
        seeds = {_identity(name) or name: name for name in self._job.seen}
        for name in self._job.inputs:
            if (_identity(sys.stdin.fileno() if name == STDIN else name) or name) in seeds:
                raise FileError(
                    f"the input {name} is also among --seen, so all its records would be dropped as"
                    " duplicates of themselves: leave it out of one of the two"
                )
        if not self._folder and not self._layout.is_text and sys.stdout.isatty():
            raise FileError(
                "the output is binary, and not for a terminal: give --output, or redirect standard output"
            )


def _identity(file: str | int) -> tuple[int, int] | None:
    """Sees through links. None for what is not a regular file."""
    if not os.path.isfile(file):
        return None
    status = os.stat(file)
    return status.st_dev, status.st_ino

"""What --state remembers between runs, and which run it lets start or carry on."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from dedup_transforms.core.snapshot import check_settings
from dedup_transforms.files.disk import measure
from dedup_transforms.files.folder import SUMMARY
from dedup_transforms.files.held import Held
from dedup_transforms.files.job import Job
from dedup_transforms.files.sink import Extent
from dedup_transforms.files.stored import Contents, RunProgress, StoredState
from dedup_transforms.files.tally import Tally
from dedup_transforms.files.watermark import Watermark
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.streams import is_remote, open_raw, size_of


def fresh_progress(job: Job, names: Sequence[str], now: int) -> RunProgress:
    tally, positions = Tally([0] * len(job.verdicts)), [0] * len(names)
    fields, seen = list(job.options.fields), list(job.seen)
    return RunProgress(list(names), now, tally, positions, fields, seen=seen, before=".dedup.before")


class StateFile:
    """Paths are stored from the state file's folder, so that the whole can be moved."""

    def __init__(self, job: Job) -> None:
        assert job.state is not None
        assert job.output is not None
        self._job = job
        self._stored = StoredState(job.state)
        self._output = self._stored_name(job.output)
        self._inputs: dict[str, Extent] = {}
        self._seen: dict[str, Extent] = {}
        self._is_first_commit = False

    def locked(self) -> AbstractContextManager[None]:
        return self._stored.locked()

    def load(self, now: int) -> tuple[Job, RunProgress, Held]:
        """The job as this state reads it, and the run to carry on with: a new one if the last finished."""
        saved, held = self._stored.read() if self._stored.path.exists() else (None, Held(Watermark()))
        if saved:
            with self._naming_state():
                self._job = self._job.continuing(saved.settings)
        last = saved.progress if saved else None
        unfinished = last is not None and last.phase != "finished"
        judged = saved.inputs if saved else {}
        inputs = list(map(self._stored_name, self._job.inputs))
        self._inputs = dict(judged)
        if last and unfinished:
            self._check_same_run(last, inputs)
        for name, stored in zip(self._job.inputs, inputs, strict=True):
            extent = _measure_input(name)
            if self._inputs.setdefault(stored, extent) != extent:
                remedy = (
                    f"Put it back{self._or_abandon(last)}"
                    if last and unfinished
                    else "Give new data a new name"
                )
                raise FileError(f"the input {name} has changed since it was read under --state. {remedy}")

        has_results = Path(self._job.output or "", SUMMARY).exists()
        seen = self._new_seeds(saved.seen if saved else {})
        if last and unfinished:
            if seen:
                raise FileError(
                    f"--state {self._job.state} holds an unfinished run that began without --seen {seen[0]}."
                    f" Finish it without{self._or_abandon(last)}"
                )
            return self._job, last, held
        if (
            last
            and has_results
            and not seen
            and (sorted(last.inputs), last.output) == (sorted(inputs), self._output)
        ):
            with self._naming_state("this run has finished already, and "):
                check_settings(_given(last.flags), _given(self._job.flags))
            return self._job, last, held
        if has_results:
            raise FileError(
                f"{self._job.output} holds an earlier run's results, which --state would never"
                " give again: move them away, or give another --output"
            )
        names = [name for name, stored in zip(self._job.inputs, inputs, strict=True) if stored not in judged]
        progress = fresh_progress(self._job, names, now)
        progress.inputs, progress.output, progress.flags = inputs, self._output, dict(self._job.flags)
        progress.seen, progress.form = seen, last.form if last else progress.form
        if last and last.flags.get("--delete-when") == self._job.flags.get("--delete-when"):
            met = set(self._job.sparse_fields).difference(last.absent)  # so they are not misspelt
            progress.absent = [field for field in progress.absent if field not in met]
        if skipped := len(inputs) - len(names):
            first = next(name for name, at in zip(self._job.inputs, inputs, strict=True) if at in judged)
            others = f" and {skipped - 1} more" if skipped > 1 else ""
            progress.tally.notes.append(f"skipped, since an earlier run judged the records: {first}{others}")
        progress.tally.notes += [
            f"--seen {name} has changed, and was taken in again: that undoes any `state forget` of its keys"
            for name in seen
            if saved and self._stored_name(name) in saved.seen
        ]
        self._is_first_commit = True
        return self._job, progress, held

    def commit(self, progress: RunProgress, held: Held) -> None:
        if self._is_first_commit:
            self._stored.keep_as_before(progress)
            self._is_first_commit = False
        self._stored.write(Contents(self._job.describe(), self._inputs, progress, self._seen), held)
        if progress.phase == "finished":
            self._stored.before(progress).unlink(missing_ok=True)

    def _new_seeds(self, taken: dict[str, Extent]) -> list[str]:
        """Each applies once, or it would undo a `forget` and renew a lifetime that goes by the clock."""
        extents = {name: _measure_input(name) for name in self._job.seen}
        self._seen = taken | {self._stored_name(name): extent for name, extent in extents.items()}
        return [name for name, extent in extents.items() if taken.get(self._stored_name(name)) != extent]

    @contextmanager
    def _naming_state(self, lead: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise FileError(f"--state {self._job.state}: {lead}{error}") from error

    def _check_same_run(self, last: RunProgress, inputs: list[str]) -> None:
        was = {"INPUT": repr(sorted(last.inputs)), "--output": repr(last.output), **_given(last.flags)}
        now = {"INPUT": repr(sorted(inputs)), "--output": repr(self._output), **_given(self._job.flags)}
        if changes := [f"{name} was {was.get(name)}" for name in now | was if was.get(name) != now.get(name)]:
            raise FileError(
                f"--state {self._job.state} holds an unfinished run in which {' and '.join(changes)}."
                f" Finish it with those{self._or_abandon(last)}"
            )

    def _or_abandon(self, last: RunProgress) -> str:
        if last.phase == "publishing":
            return ""  # its results may be out already, and judging its inputs again would emit them twice
        return f", or abandon that run with: dedup-transforms state {shlex.quote(self._stored.name)} abandon"

    def _stored_name(self, name: str) -> str:
        if is_remote(name):
            return name
        return os.path.relpath(os.path.realpath(name), self._stored.path.parent)


def _given(flags: Mapping[str, str]) -> dict[str, str]:
    """A run that an earlier release began lacks the later flags."""
    return {flag: value for flag, value in flags.items() if value not in ("None", "False")}


def _measure_input(name: str) -> Extent:
    if size_of(name) is None:
        raise FileError(f"--state needs inputs that can be read again, and {name} is a stream")
    with open_raw(name) as file:
        length, digest = measure(file)
    return length, digest.hexdigest()

"""A run from start to finish."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np

from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.files.held import Held
from dedup_transforms.files.inputs import Inputs
from dedup_transforms.files.job import INLINE, Job
from dedup_transforms.files.judges import Judge, LedgerJudge, Outcome, SimilarJudge
from dedup_transforms.files.outputs import OutputFiles
from dedup_transforms.files.packs import FilePack
from dedup_transforms.files.state import StateFile, fresh_progress
from dedup_transforms.files.stored import RunProgress
from dedup_transforms.files.tally import OUTPUTS, Tally
from dedup_transforms.files.watermark import Watermark
from dedup_transforms.formats.errors import FileError

SEGMENT_RECORDS = 100_000
SEGMENT_BYTES = 32 << 20

Watcher = Callable[[Tally, float | None], None]
"""Is told what has been found, and the share of the input that has been read, if that is known."""


def run_job(job: Job, watch: Watcher, was_stopped: Callable[[], bool]) -> Tally:
    with ExitStack() as stack:
        state = StateFile(job) if job.state else None
        if state:
            stack.enter_context(state.locked())
            job, progress, held = state.load(wall_clock())
        else:
            progress, held = fresh_progress(job, job.inputs, wall_clock()), Held(Watermark())
        tally = progress.tally
        if progress.phase == "finished":
            tally.notes.append("this run had finished already, and its outputs were left as they are")
            return tally

        names = [*progress.names, *progress.seen]
        inputs = Inputs(job, progress.names, progress.positions, progress.absent, progress.now)
        outputs = OutputFiles(job, inputs.open(stack), names, progress.extents)
        if progress.phase == "reading":
            judge = SimilarJudge(job, held, names) if job.texts else LedgerJudge(job, held)
            for source, name in enumerate([] if progress.extents else progress.seen, len(progress.names)):
                _seed(job, judge, name, source, progress)
            inputs.check(progress.form if state or job.seen else None)
            outputs.open(stack)
            for outcome in _outcomes(job, inputs, judge, outputs, progress, state, watch):
                outputs.write(outcome)
                _count(outcome, job, progress)
                del outcome  # or it holds its records while the next are read
                watch(tally, inputs.share_read())
            _count_held(judge, tally)
            _check_findings(job, inputs, tally)
            if was_stopped():
                tally.notes.append("the run was stopped before standard input ended")
            outputs.end()
            progress.absent = inputs.packer.absent
            if state:
                held = judge.held()._replace(places=tuple)  # to later runs, all are an earlier run's
                progress.phase, progress.extents = "publishing", outputs.sync()
                state.commit(progress, held)
        outputs.publish(tally.summary(job.settings))
        if state:
            progress.phase = "finished"
            state.commit(progress, held)
        return tally


def _seed(job: Job, judge: Judge, name: str, source: int, progress: RunProgress) -> None:
    seeds = Inputs(job, [name], [0], (), progress.now, seeds=True)
    with ExitStack() as stack:
        seeds.open(stack)
        seeds.check(progress.form)
        for pack in seeds:
            for at in np.flatnonzero(pack.times == NEVER).tolist():
                if problem := pack.details[at]:
                    raise FileError(
                        f"--seen {pack.place(at, [name])}: {problem.message}."
                        " Its retries could not be caught, so correct or remove it"
                    )
            judge.seed(pack._replace(sources=pack.sources + source))


def _outcomes(
    job: Job,
    inputs: Inputs,
    judge: Judge,
    outputs: OutputFiles,
    progress: RunProgress,
    state: StateFile | None,
    watch: Watcher,
) -> Iterator[Outcome]:
    """Each must be written and counted before the next is taken, since that may commit."""
    tally = progress.tally
    if job.picks_winners:  # nothing is certain before the inputs end, so a crash starts it over
        assert isinstance(judge, LedgerJudge)
        yield from judge.pick_winners(inputs, lambda: watch(tally, inputs.share_read()))
        return
    for packs, ends_segment in _in_segments(inputs, judge, each_at_once=job.runner == INLINE):
        outcomes = judge.judge(packs)
        if job.is_live and (last := _until_first_loss(job, outcomes[0], tally)):
            yield last
            return
        while outcomes:
            yield outcomes.pop(0)
        if ends_segment:
            _count_held(judge, tally)
            # Nothing is committed under flags that may yet prove to be wrong.
            if state and tally.has_valid and not inputs.packer.explain_absent():
                progress.extents, progress.absent = outputs.sync(), inputs.packer.absent
                state.commit(progress, judge.held())


def _count(outcome: Outcome, job: Job, progress: RunProgress) -> None:
    pack, tally, names = outcome.pack, progress.tally, progress.names
    by_source = np.bincount(pack.sources - (lowest := int(pack.sources.min())))
    for source in np.flatnonzero(by_source).tolist():
        progress.positions[lowest + source] += int(by_source[source])
    is_valid = outcome.verdicts != Verdict.INVALID
    valid, invalid = np.flatnonzero(is_valid), np.flatnonzero(~is_valid).tolist()
    verdicts, times = outcome.verdicts[valid], pack.times[valid]
    tally.add(verdicts, {at: pack.details[at] for at in invalid}, lambda at: pack.place(at, names))
    if job.has_horizon and len(valid):
        marks, lateness = outcome.watermarks[np.append(valid, -1)], job.rules.lateness
        tally.add_times(times, marks[:-1])
        tally.needs.add_leaps(times, pack.earliest[valid], marks[:-1], lateness)
        tally.blame(times, marks, verdicts, lateness, lambda at: pack.place(valid[at], names))
    elif job.has_times:
        tally.add_times(times)


def _count_held(judge: Judge, tally: Tally) -> None:
    """What the judge's keys have shown since the last call."""
    tally.evicted += judge.take_evicted()
    tally.add_retries(judge.take_retries())


def _until_first_loss(job: Job, outcome: Outcome, tally: Tally) -> Outcome | None:
    """A stream can't be read again, so it stops at a record that nothing keeps."""
    for at in np.flatnonzero(np.isin(outcome.verdicts, job.unkept)).tolist():
        name = OUTPUTS[outcome.verdicts[at]]
        tally.notes.append(f"the run stopped at line {outcome.pack.lines[at]}, whose output is {name}")
        return Outcome(outcome.pack.part(0, at + 1), outcome.verdicts[: at + 1], outcome.watermarks[: at + 2])
    return None


def _check_findings(job: Job, inputs: Inputs, tally: Tally) -> None:
    tally.notes += inputs.notes
    if job.picks_winners and job.settings.lateness is not None:
        tally.notes.append("--allowed-lateness has no effect on files with --keep latest: no record is late")
    was_cut_short = job.is_live and any(tally.counts[verdict] for verdict in job.unkept)
    if not tally.records or (was_cut_short and tally.has_valid):
        return
    if absent := inputs.packer.explain_absent():
        raise FileError(absent)
    if job.state and not tally.has_valid:
        first = next(iter(tally.invalid.values()))
        raise FileError(
            f"no record is valid, so --state is left as it was. At {first.place}: {first.message}"
        )
    tally.notes += [f"no record has the field {brief(field)}" for field in inputs.packer.absent]


def _in_segments(inputs: Inputs, judge: Judge, each_at_once: bool) -> Iterator[tuple[list[FilePack], bool]]:
    """Yields packs to judge together, and whether they end a segment.

    A pipeline or a commit takes time in proportion to the keys held, so segments grow with them.
    """
    packs: list[FilePack] = []
    records = size = 0.0
    for pack in inputs:
        packs.append(pack)
        records += len(pack.lines)
        size += pack.sizes.sum()
        scale = max(1, len(judge) / (2 * SEGMENT_RECORDS))
        is_full = records >= scale * SEGMENT_RECORDS or size >= scale * SEGMENT_BYTES
        if is_full or each_at_once:
            yield packs, is_full
            packs.clear()
        if is_full:
            records = size = 0
    if packs:
        yield packs, False

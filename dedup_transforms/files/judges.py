"""The ways to judge a segment of packs: by key, inline or on Beam, and by similarity."""

import tempfile
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.first import FirstLedger
from dedup_transforms.core.rules.ledger import Verdicts
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.core.rules.table import TIME, Rows
from dedup_transforms.files.explain import Original, Places
from dedup_transforms.files.held import Held, Section, as_buffer
from dedup_transforms.files.job import INLINE, Job
from dedup_transforms.files.originals import Originals
from dedup_transforms.files.packs import FilePack
from dedup_transforms.formats.errors import FileError
from dedup_transforms.similar.texts import Match, SimilarSet


class Outcome(NamedTuple):
    pack: FilePack
    verdicts: Verdicts
    watermarks: NDArray[np.int64]
    """The highest time before each record."""
    matches: Sequence[Match] = ()
    """With --similar, for each duplicate. A label is a file, a line and a time."""
    originals: Sequence[Original] = ()
    """With --explain, for each duplicate, conflict or superseded record."""


class Judge:
    def __init__(self, job: Job, held: Held) -> None:
        self._job = job
        self._watermark = held.watermark
        self.evicted = 0
        """How many keys --max-keys took in the last segment."""

    def __len__(self) -> int:
        raise NotImplementedError

    def judge(self, packs: Sequence[FilePack]) -> list[Outcome]:
        raise NotImplementedError

    def seed(self, pack: FilePack) -> None:
        """Remembers valid records that were emitted elsewhere. They don't move the watermark."""
        raise NotImplementedError

    def take_retry_delays(self) -> NDArray[np.int64]:
        """How long after their originals the retries since the last call came. Call it before `held`."""
        raise NotImplementedError

    def held(self) -> Held:
        raise NotImplementedError

    def _advance(self, pack: FilePack) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns each record's watermark and horizon. A record is judged first, and then moves them."""
        if self._job.timing is None and self._job.rules.lifetime is None:
            return (np.full(len(pack.times), NEVER),) * 2
        reached = np.maximum.accumulate(np.r_[self._watermark, pack.times])
        self._watermark = int(reached[-1])
        if self._job.timing is None:  # the wall clock, which must not make a record late by stepping back
            pack.times[:] = np.where(pack.times == NEVER, NEVER, reached[1:])
            return reached[1:], reached[1:]
        lateness = self._job.rules.lateness
        return reached[:-1], np.maximum(reached[:-1], NEVER + lateness) - lateness


class LedgerJudge(Judge):
    def __init__(self, job: Job, held: Held) -> None:
        super().__init__(job, held)
        self._ledger = FirstLedger(job.rules)
        self._ledger.apply(map(bytes, held.marks.parts()), held.floor)
        self._places = Places(job.rules, self._ledger.rows(), held.places) if job.explain else None
        self._originals = Originals(held.originals)

    def __len__(self) -> int:
        return len(self._ledger)

    def judge(self, packs: Sequence[FilePack]) -> list[Outcome]:
        watermarks, horizons = zip(*map(self._advance, packs), strict=True)
        valid = [pack.times != NEVER for pack in packs]
        work = [
            (pack.rows.compress(chosen, axis=0), horizon[chosen])
            for pack, horizon, chosen in zip(packs, horizons, valid, strict=True)
        ]
        outcomes = []
        self._ledger.evicted = 0
        for at, judged in enumerate(self._decide(work)):
            verdicts = np.full(len(valid[at]), Verdict.INVALID, np.uint8)
            verdicts[valid[at]] = judged
            if self._job.timing is not None:
                self._originals.add(work[at][0], judged, watermarks[at][valid[at]])
            originals = self._trace(packs[at], valid[at], judged)
            outcomes.append(Outcome(packs[at], verdicts, watermarks[at], originals=originals))
        self._note_forgotten()
        return outcomes

    def seed(self, pack: FilePack) -> None:
        self._ledger.evicted = 0
        verdicts = self._ledger.judge(pack.rows, NEVER).verdicts
        if self._job.timing is not None:
            self._originals.add(pack.rows, verdicts, pack.times)
        self._trace(pack, pack.times != NEVER, verdicts)
        self._note_forgotten()

    def _note_forgotten(self) -> None:
        self.evicted = self._ledger.evicted
        if self._places:
            self._places.forget(self._ledger.floor)

    def _trace(self, pack: FilePack, chosen: NDArray[np.bool_], verdicts: Verdicts) -> list[Original]:
        if self._places is None:
            return []
        return self._places.trace(pack.rows[chosen], verdicts, pack.sources[chosen], pack.lines[chosen])

    def take_retry_delays(self) -> NDArray[np.int64]:
        return self._originals.take_delays(self._ledger.floor - self._job.rules.span + 1)

    def held(self) -> Held:
        places = as_buffer(self._places.rows()) if self._places else b""
        ledger = self._ledger
        marks = Section(ledger.most_encoded_bytes, ledger.parts)
        return Held(self._watermark, ledger.floor, marks, self._originals, places)

    def _decide(self, work: list[tuple[Rows, NDArray[np.int64]]]) -> list[Verdicts]:
        job = self._job
        if job.runner == INLINE:
            return [self._ledger.judge(rows, horizons).verdicts for rows, horizons in work]
        from dedup_transforms.files.ordered import judge_in_order  # Beam is slow to import

        scratch = tempfile.gettempdir()
        try:
            self._ledger, verdicts = judge_in_order(
                self._ledger, work, job.shards, job.runner, job.beam_args, scratch
            )
        except MemoryError:
            raise
        except OSError as error:
            raise FileError(f"the runner failed, with its temporary files in {scratch}: {error}") from error
        except Exception as error:
            advice = "check Beam's options, or give --runner inline"
            raise FileError(f"{job.runner} failed ({type(error).__name__}: {error}): {advice}") from error
        return verdicts


class SimilarJudge(Judge):
    def __init__(self, job: Job, held: Held, names: Sequence[str]) -> None:
        super().__init__(job, held)
        self._names = names
        self._delays: list[int] = []
        self._texts = SimilarSet(job.rules, job.threshold)
        if held.marks.size:
            self._texts.restore(bytes(held.marks.whole()))

    def __len__(self) -> int:
        return len(self._texts)

    def judge(self, packs: Sequence[FilePack]) -> list[Outcome]:
        return list(map(self._judge_pack, packs))

    def seed(self, pack: FilePack) -> None:
        for at, time in enumerate(pack.times.tolist()):
            group, signature = pack.details[at]
            label = self._names[pack.sources[at]], int(pack.lines[at]), time
            self._texts.judge(group, signature, time, NEVER, label)

    def take_retry_delays(self) -> NDArray[np.int64]:
        delays, self._delays = self._delays, []
        return np.array(delays if self._job.timing else [], np.int64)

    def held(self) -> Held:
        return Held(self._watermark, marks=Section.of(self._texts.snapshot()))

    def _judge_pack(self, pack: FilePack) -> Outcome:
        watermarks, horizons = self._advance(pack)
        verdicts = np.full(len(horizons), Verdict.INVALID, np.uint8)
        matches = []
        for at in np.flatnonzero(pack.times != NEVER).tolist():
            time = int(pack.rows[at, TIME])
            label = self._names[pack.sources[at]], int(pack.lines[at]), time
            group, signature = pack.details[at]
            verdicts[at], match = self._texts.judge(group, signature, time, int(horizons[at]), label)
            if match is not None:
                matches.append(match)
                self._delays.append(max(int(watermarks[at]), time) - match.label[2])
        return Outcome(pack, verdicts, watermarks, matches)

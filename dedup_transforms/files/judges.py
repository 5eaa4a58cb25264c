"""The ways to judge packs: by key, with a ledger, and by similarity."""

import pickle
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.versions import encode_part
from dedup_transforms.core.rules.ledger import Times, Verdicts
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import LATE, SUPERSEDED, UNIQUE, Verdict
from dedup_transforms.files.advice import Retries
from dedup_transforms.files.disk import writing
from dedup_transforms.files.explain import Original, Places
from dedup_transforms.files.held import Held
from dedup_transforms.files.job import INLINE, Job
from dedup_transforms.files.originals import Originals
from dedup_transforms.files.packs import FilePack
from dedup_transforms.files.tally import DELETED
from dedup_transforms.similar.texts import Match, SimilarSet


class Outcome(NamedTuple):
    pack: FilePack
    verdicts: Verdicts
    watermarks: Times
    """As each record found it, and then as the last left it."""
    matches: Sequence[Match] = ()
    """With --similar, for each duplicate. A label is a file, a line and a time."""
    originals: Sequence[Original] = ()
    """With --explain, for each duplicate, conflict or superseded record."""


class Judge(ABC):
    def __init__(self, job: Job, held: Held) -> None:
        self._job, self._watermark = job, held.watermark

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def judge(self, packs: Sequence[FilePack]) -> list[Outcome]: ...

    @abstractmethod
    def seed(self, pack: FilePack) -> None:
        """Remembers the valid records, which were emitted elsewhere. They don't move the watermark."""

    @abstractmethod
    def take_retries(self) -> Retries:
        """Those since the last call. Call it before `held`."""

    def take_evicted(self) -> int:
        """How many keys --max-keys has taken since the last call."""
        return 0

    @abstractmethod
    def held(self) -> Held: ...

    def _advance(self, pack: FilePack) -> tuple[Times, Times]:
        """Returns the watermarks, as `Outcome` has them, and each record's horizon."""
        job, now = self._job, NEVER
        if job.has_horizon:
            lateness = job.rules.lateness
            watermarks = self._watermark.advance(pack.earliest, lateness)
            return watermarks, np.maximum(watermarks[:-1], NEVER + lateness) - lateness
        if job.rules.lifetime is not None:  # the wall clock must not make a record late by stepping back
            now = self._watermark.reached = int(pack.times.max(initial=self._watermark.reached))
            pack.times[pack.times != NEVER] = now
        watermarks = np.full(len(pack.times) + 1, now)
        return watermarks, watermarks[:-1]


class LedgerJudge(Judge):
    def __init__(self, job: Job, held: Held) -> None:
        super().__init__(job, held)
        self._ledger = new_ledger(job.rules)
        self._ledger.apply(held.marks(), held.floor)
        self._arrivals = held.arrivals
        self._places = Places(self._ledger, held.places()) if job.explain else None
        self._originals = Originals(held.originals())

    def __len__(self) -> int:
        return len(self._ledger)

    def judge(self, packs: Sequence[FilePack]) -> list[Outcome]:
        job, ledger = self._job, self._ledger
        watermarks, horizons = zip(*map(self._advance, packs), strict=True)
        valid = [pack.times != NEVER for pack in packs]
        work = [
            (pack.rows.compress(chosen, axis=0), horizon[chosen], self._versions(pack, chosen))
            for pack, horizon, chosen in zip(packs, horizons, valid, strict=True)
        ]
        if job.runner == INLINE:
            judged = [ledger.judge(*each).verdicts for each in work]
        else:
            from dedup_transforms.files.ordered import judge_in_order  # Beam is slow to import

            judged = judge_in_order(ledger, [each[:2] for each in work], job)
        outcomes = []
        for at, pack in enumerate(packs):
            verdicts = np.full(len(valid[at]), Verdict.INVALID, np.uint8)
            verdicts[valid[at]] = judged[at]
            if job.has_horizon:
                self._originals.add(work[at][0], judged[at], watermarks[at][:-1][valid[at]])
            originals = self._trace(pack, valid[at], judged[at])
            verdicts[pack.deletes & (verdicts == UNIQUE)] = DELETED
            outcomes.append(Outcome(pack, verdicts, watermarks[at], originals=originals))
        if self._places:
            self._places.forget(ledger.floor)
        return outcomes

    def pick_winners(self, packs: Iterable[FilePack], on_read: Callable[[], None]) -> Iterator[Outcome]:
        """Only the end of the input tells which versions are the highest, so the records wait on disk.

        Reading the inputs twice would parse them twice, and fail for a pipe or a file that is growing.
        """
        folder = self._job.output or tempfile.gettempdir()
        with writing(f"a temporary file in {folder}"):
            waiting = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        try:
            count = 0
            for pack in packs:
                with writing(f"a temporary file in {folder}"):
                    pickle.dump(
                        self.judge([pack])[0]._replace(originals=()), waiting, pickle.HIGHEST_PROTOCOL
                    )
                    waiting.flush()
                count += 1
                on_read()
            waiting.seek(0)
            for _ in range(count):
                yield self._settle(pickle.load(waiting))
        finally:
            with suppress(OSError):  # it tries again to write what a full disk refused
                waiting.close()

    def seed(self, pack: FilePack) -> None:
        valid = pack.times != NEVER
        rows, versions = pack.rows[valid], self._versions(pack, valid)
        if self._places:  # only a judgement tells which of a key's seeds is the original
            verdicts = self._ledger.judge(rows, NEVER, versions).verdicts
            self._places.forget(self._ledger.floor)
            self._trace(pack, valid, np.where(verdicts == LATE, np.uint8(UNIQUE), verdicts))
        self._ledger.apply([self._ledger.encode(rows, versions)])
        if self._job.has_horizon:
            self._originals.add(rows, np.full(len(rows), UNIQUE, np.uint8), pack.times[valid])

    def take_retries(self) -> Retries:
        return self._originals.take_retries(self._ledger)

    def take_evicted(self) -> int:
        evicted, self._ledger.evicted = self._ledger.evicted, 0
        return evicted

    def held(self) -> Held:
        ledger, places = self._ledger, self._places.parts if self._places else tuple
        return Held(
            self._watermark, ledger.floor, self._arrivals, ledger.parts, places, self._originals.parts
        )

    def _versions(self, pack: FilePack, chosen: NDArray[np.bool_]) -> list[bytes]:
        if self._job.settings.is_by_place:
            first, self._arrivals = self._arrivals + 1, self._arrivals + len(chosen)
            pack.versions[:] = np.fromiter(map(encode_part, range(first, self._arrivals + 1)), object)
        return pack.versions[chosen].tolist() if self._job.settings.keeps_latest else []

    def _settle(self, outcome: Outcome) -> Outcome:
        """A verdict stands unless a higher version came later, which judging the record again shows."""
        pack, verdicts = outcome.pack, outcome.verdicts.copy()
        standing = np.flatnonzero((verdicts != Verdict.INVALID) & (verdicts != SUPERSEDED))
        again = self._ledger.judge(pack.rows[standing], NEVER, pack.versions[standing].tolist()).verdicts
        verdicts[standing[again == SUPERSEDED]] = SUPERSEDED
        losers = ~np.isin(verdicts, [UNIQUE, DELETED, Verdict.INVALID])
        return outcome._replace(verdicts=verdicts, originals=self._trace(pack, losers, verdicts[losers]))

    def _trace(self, pack: FilePack, chosen: NDArray[np.bool_], verdicts: Verdicts) -> list[Original]:
        if self._places is None:
            return []
        return self._places.trace(pack.rows[chosen], verdicts, pack.sources[chosen], pack.lines[chosen])


class SimilarJudge(Judge):
    def __init__(self, job: Job, held: Held, names: Sequence[str]) -> None:
        super().__init__(job, held)
        self._names = names
        self._retries: list[tuple[int, int]] = []
        self._texts = SimilarSet(job.rules, job.threshold)
        if snapshot := b"".join(held.marks()):
            self._texts.restore(snapshot)

    def __len__(self) -> int:
        return len(self._texts)

    def judge(self, packs: Sequence[FilePack]) -> list[Outcome]:
        return [self._judge_pack(pack, *self._advance(pack)) for pack in packs]

    def seed(self, pack: FilePack) -> None:
        self._judge_pack(pack, *(np.full(len(pack.times), NEVER),) * 2)
        self._retries.clear()

    def take_retries(self) -> Retries:
        (delays, shifts), self._retries = np.array(self._retries, np.int64).reshape(-1, 2).T, []
        return Retries(delays, shifts, self._texts.floor != NEVER)

    def held(self) -> Held:
        return Held(self._watermark, marks=lambda: [self._texts.snapshot()])

    def _judge_pack(self, pack: FilePack, watermarks: Times, horizons: Times) -> Outcome:
        verdicts = np.full(len(horizons), Verdict.INVALID, np.uint8)
        matches = []
        for at in np.flatnonzero(pack.times != NEVER).tolist():
            time = int(pack.times[at])
            label = self._names[pack.sources[at]], int(pack.lines[at]), time
            group, signature = pack.details[at]
            verdicts[at], match = self._texts.judge(group, signature, time, int(horizons[at]), label)
            if match is not None:
                matches.append(match)
                if self._job.has_horizon:
                    emitted = match.label[2]
                    self._retries.append((max(int(watermarks[at]), time) - emitted, time - emitted))
        return Outcome(pack, verdicts, watermarks, matches)

"""Judging with --keep latest. A stream follows the rule as it is, and files follow it with hindsight."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Final

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.versions import encode_part
from dedup_transforms.core.rules.latest import LatestLedger, decode_entries, encode_entries, make_entries
from dedup_transforms.core.rules.ledger import Verdicts
from dedup_transforms.core.rules.rules import LATE, SUPERSEDED, UNIQUE, Verdict
from dedup_transforms.files.disk import writing
from dedup_transforms.files.explain import Original
from dedup_transforms.files.held import Held
from dedup_transforms.files.job import Job
from dedup_transforms.files.judges import Judge, Outcome
from dedup_transforms.files.packs import FilePack

_SPARE_PLACES: Final = 1024


class LatestJudge(Judge):
    def __init__(self, job: Job, held: Held) -> None:
        super().__init__(job, held)
        self._ledger = LatestLedger(job.rules)
        self._ledger.apply(map(encode_entries, held.entries()), held.floor)
        self._arrivals = held.arrivals
        self._emitted: dict[bytes, Original] = {}
        """With --explain, each key's last unique record of this run."""

    def __len__(self) -> int:
        return len(self._ledger)

    def judge(self, packs: Sequence[FilePack]) -> list[Outcome]:
        return list(map(self._judge_pack, packs))

    def pick_winners(self, packs: Iterable[FilePack], on_read: Callable[[], None]) -> Iterator[Outcome]:
        """Only the end of the input tells which versions are the highest, so the records wait on disk.

        Reading the inputs twice would parse them twice, and fail for a pipe or a file that is growing.
        """
        folder = self._job.output or tempfile.gettempdir()
        with writing(f"a temporary file in {folder}"):
            waiting = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        try:
            count = 0
            for outcome in map(self._judge_pack, packs):
                with writing(f"a temporary file in {folder}"):
                    pickle.dump(outcome, waiting, pickle.HIGHEST_PROTOCOL)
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
        verdicts = self._ledger.judge(pack.rows, NEVER, pack.versions.tolist()).verdicts
        self._trace(pack, verdicts)

    def take_retry_delays(self) -> NDArray[np.int64]:
        return np.empty(0, np.int64)

    def held(self) -> Held:
        return Held(
            self._watermark,
            self._ledger.floor,
            entries=lambda: map(decode_entries, self._ledger.parts()),
            arrivals=self._arrivals,
        )

    def _judge_pack(self, pack: FilePack) -> Outcome:
        job = self._job
        watermarks, horizons = self._advance(pack)
        valid = pack.times != NEVER
        first, self._arrivals = self._arrivals + 1, self._arrivals + len(valid)
        if job.order_by is None and job.timing is None:
            pack.versions[:] = np.fromiter(map(encode_part, range(first, self._arrivals + 1)), object)
        verdicts = np.full(len(valid), Verdict.INVALID, np.uint8)
        verdicts[valid] = self._ledger.judge(
            pack.rows[valid], horizons[valid] if job.has_horizon else NEVER, pack.versions[valid].tolist()
        ).verdicts
        originals = self._trace(pack, verdicts)
        if len(self._emitted) > 2 * len(self) + _SPARE_PLACES:
            held = (key for entries in map(decode_entries, self._ledger.parts()) for key, *_ in entries)
            self._emitted = {key: self._emitted[key] for key in held if key in self._emitted}
        return Outcome(pack, verdicts, watermarks, originals=() if job.picks_winners else originals)

    def _settle(self, outcome: Outcome) -> Outcome:
        """A verdict stands unless a higher version came later."""
        pack, verdicts = outcome.pack, outcome.verdicts.copy()
        standing = np.flatnonzero((verdicts != Verdict.INVALID) & (verdicts != SUPERSEDED))
        highest = [entry[3] for entry in filter(None, self._ledger.look_up(pack.rows[standing]))]
        is_lower = [own < top for own, top in zip(pack.versions[standing].tolist(), highest, strict=True)]
        verdicts[standing[np.array(is_lower, np.bool_)]] = SUPERSEDED
        return outcome._replace(verdicts=verdicts, originals=self._trace(pack, verdicts))

    def _trace(self, pack: FilePack, verdicts: Verdicts) -> list[Original]:
        """Notes where the unique records are, and returns the one that each of the others lost to."""
        if not self._job.explain:
            return []
        judged = np.flatnonzero((verdicts != Verdict.INVALID) & (verdicts != LATE))
        rows, originals = pack.rows[judged], []
        records = make_entries(rows, pack.versions[judged].tolist())
        for at, (key, time, *_), entry in zip(judged, records, self._ledger.look_up(rows), strict=True):
            if verdicts[at] == UNIQUE:
                self._emitted[key] = Original(int(pack.sources[at]), int(pack.lines[at]), time)
            else:
                originals.append(self._emitted.get(key) or Original(0, 0, entry[1] if entry else time))
        return originals

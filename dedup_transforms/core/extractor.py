"""From records to all that the rules need of them: keys, times, digests and versions, or else problems."""

import io
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import BadRecord, Doubtful
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.columns import read_keys, read_times
from dedup_transforms.core.records.json_numbers import has_long_numbers, rounded
from dedup_transforms.core.records.keys import LongNumber, fingerprint
from dedup_transforms.core.records.older import Edition
from dedup_transforms.core.records.parsed import Parsed
from dedup_transforms.core.records.parsed import Reading as Reading
from dedup_transforms.core.records.versions import encode_instant, refuse_repeated_hour, time_versions
from dedup_transforms.core.rules.ledger import make_rows
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.settings import Settings

_ROUNDED: Final = (
    "the saved state is from a release that rounded JSON numbers to floats, and that would take this record"
    " for another. To have such numbers read exactly, start a new state, with the earlier output as seeds"
)


class Extracted(NamedTuple):
    """With no `event_time`, the times are NEVER, and a version that is the time is empty."""

    key: bytes
    time: int
    digest: int
    version: bytes
    earliest: int
    rounded: int | None = None
    """See `Reading.rounded`."""


class Extractor:
    """With `seeds`, a block's records that only an earlier release could have let through are left out.

    Their retries are invalid, so there is nothing to remember. `for_any_edition` is for a step that can't
    know the edition of the state that will judge its records, and fills `Reading.rounded`.
    """

    def __init__(self, settings: Settings, seeds: bool = False, for_any_edition: bool = False) -> None:
        self._settings, self._seeds = settings, seeds
        self._keys, self._times, self._order_by = settings.keys, settings.times, settings.order_by
        self._is_older = settings.edition is not Edition.CURRENT
        self._rounds = settings.edition is Edition.OLDER_ROUNDED
        self._minds_floats = self._rounds or for_any_edition
        self._has_versions = settings.keeps_latest and not settings.is_by_place
        self._has_times = settings.times.event_time is not None
        self._is_ordered_by_time = self._has_versions and self._order_by is None

    def read(self, records: Parsed, now: int, stamps: NDArray[np.int64] | None = None) -> Reading:
        """`stamps` are the times where there is no `event_time`. Without them, those are 0."""
        count, problems = len(records), {}
        keys = read_keys(self._keys, count, records.column)
        if not self._has_times:
            times = np.zeros(count, np.int64) if stamps is None else stamps
        elif self._is_ordered_by_time:
            times = np.full(count, NEVER)
        else:
            times = read_times(self._times, count, records.column, now)
        unread = times == NEVER
        if self._times.max_future is not None:
            unread |= times > now + self._times.max_future
        known = np.where(unread, NEVER, times)
        if self._settings.rules.compares or self._order_by:
            unread[:] = True
        elif not all(keys):
            unread |= np.fromiter(map(len, keys), np.intp, count) == 0

        found = {}
        for position, time in zip(np.flatnonzero(unread).tolist(), known[unread].tolist(), strict=True):
            try:
                record = records.record(position)
                own = (
                    record if type(record) is Extracted else self.read_one(record, now, keys[position], time)
                )
                if time == NEVER and not self._has_times:
                    raise self._refuse_stamp(int(times[position]))
                found[position], keys[position] = own, own.key
            except BadRecord as problem:
                problems[position] = problem
        return self._gather(keys, times, found, problems)

    def read_one(self, record: Any, now: int, key: bytes = b"", time: int = NEVER) -> Extracted:
        """Raises BadRecord. `key` and `time` are for those that are known already."""
        exact = self._read(record, now, key, time)
        if not (LongNumber.is_in_use and self._minds_floats and has_long_numbers(record)):
            return exact
        try:
            rough: Extracted | None = self._read(rounded(record), now, key, time)
        except BadRecord:
            rough = None
        if rough and self._settings.compares_by_default:  # the older state holds no digests
            rough = rough._replace(digest=exact.digest)
        is_same = rough and (rough.key, rough.digest) == (exact.key, exact.digest)
        if rough and is_same and (self._is_ordered_by_time or rough.version == exact.version):
            if self._rounds:
                return rough
            return exact if rough.earliest == exact.earliest else exact._replace(rounded=rough.earliest)
        if self._rounds:
            raise Doubtful("bad_key" if not rough or rough.key != exact.key else "bad_payload", _ROUNDED)
        return exact._replace(rounded=NEVER)

    def _read(self, record: Any, now: int, key: bytes, time: int) -> Extracted:
        keys, earliest, version = self._keys, time, b""
        if not key and keys is not None:
            key = keys.read_key(record)
        if time == NEVER and self._has_times:
            value = self._times.find(record)
            earliest, time = self._times.read_value(value, now)
            if self._is_ordered_by_time:
                if earliest != time:
                    raise refuse_repeated_hour(value)
                nanos = time * 1000 if self._is_older else self._times.times.in_nanos(value, time)
                version = encode_instant(nanos)
            if self._is_older:
                time = earliest
        if self._order_by is not None:
            version = self._order_by.read(record)
        try:
            digest = 0 if keys is None else keys.read_digest(record)
        except BadRecord as problem:
            if self._settings.compares_by_default:
                raise Doubtful(problem.reason, problem.message) from problem.__cause__
            raise
        return Extracted(key, time, digest, version, earliest)

    def _refuse_stamp(self, stamp: int) -> BadRecord:
        if stamp == NEVER:
            return BadRecord("missing_time", "the record has no timestamp")
        return self._times.too_far_ahead(stamp)

    def _gather(
        self,
        keys: list[bytes],
        times: NDArray[np.int64],
        found: dict[int, Extracted],
        problems: dict[int, BadRecord],
    ) -> Reading:
        """`found` are the records that were read one at a time."""
        digests = np.zeros(len(keys), np.int64) if self._settings.rules.compares else None
        if digests is not None:
            digests[list(found)] = [own.digest for own in found.values()]
        if self._has_times:
            times[list(found)] = [own.time for own in found.values()]
        fingerprints = io.BytesIO()  # a join would hold each as an object, at twice the cost
        fingerprints.writelines(map(fingerprint, keys))
        rows, valid = make_rows(fingerprints.getvalue(), times, digests), np.arange(len(keys))
        if problems:
            valid = np.delete(valid, list(problems))
            rows, keys = rows[valid], [keys[position] for position in valid.tolist()]
        versions = []
        if self._is_ordered_by_time and not self._has_times:
            versions = time_versions(rows[:, TIME])
        elif self._has_versions:
            versions = [own.version for own in found.values()]
        if self._seeds:
            problems = {at: problem for at, problem in problems.items() if not isinstance(problem, Doubtful)}
        earlier = {at: own.earliest for at, own in found.items() if own.earliest != own.time}
        floats = {at: own.rounded for at, own in found.items() if own.rounded is not None}
        return Reading(rows, valid, keys, problems, versions, earlier, floats)

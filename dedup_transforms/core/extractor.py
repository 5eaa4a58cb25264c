"""From records to all that the rules need of them: keys, times, digests and versions, or else problems."""

import io
from collections.abc import Callable
from functools import cache
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import BadRecord, Doubtful, release_frames
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.columns import (
    read_compared,
    read_contents,
    read_keys,
    read_time_versions,
    read_times,
    read_versions,
)
from dedup_transforms.core.records.fields import Field, Name
from dedup_transforms.core.records.json_numbers import has_long_numbers, rounded
from dedup_transforms.core.records.keys import CONTENT, LongNumber, fingerprint
from dedup_transforms.core.records.older import Edition
from dedup_transforms.core.records.parsed import Column, Parsed, Values
from dedup_transforms.core.records.parsed import Reading as Reading
from dedup_transforms.core.records.reading import digests_of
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
        self._has_times = settings.times.event_time is not None
        self._is_ordered_by_time = settings.keeps_latest and not (settings.is_by_place or self._order_by)

    def read(self, records: Parsed, now: int, stamps: NDArray[np.int64] | None = None) -> Reading:
        """`stamps` are the times where there is no `event_time`. Without them, those are 0."""
        count, column, record = len(records), cache(records.column), records.record
        contents = []
        if self._keys is not None and CONTENT in (self._keys.key, self._keys.compare):
            wholes = Values.of_all(records)
            contents, record = read_contents(self._keys, wholes.values), wholes.record
        keys = contents if self._keys and self._keys.key is CONTENT else read_keys(self._keys, count, column)
        compared = None
        if self._keys is not None and self._keys.compare is not None:
            compared = contents or read_compared(self._keys, count, column)
        if self._has_times:
            times = read_times(self._times, count, column, now)
        else:
            times = np.zeros(count, np.int64) if stamps is None else stamps
        unread = times == NEVER
        if self._times.max_future is not None:
            unread |= times > now + self._times.max_future
        known = np.where(unread | (self._is_ordered_by_time and self._has_times), NEVER, times)
        versions = self._read_versions(column, times)
        for encoded in (keys, compared, versions):
            if encoded and not all(encoded):
                unread |= np.fromiter(map(len, encoded), np.intp, count) == 0

        found, problems = {}, {}
        for position, time in zip(np.flatnonzero(unread).tolist(), known[unread].tolist(), strict=True):
            try:
                own = record(position)
                if type(own) is not Extracted:
                    own = self.read_one(own, now, keys[position], time)
                if time == NEVER and not self._has_times:
                    raise self._refuse_stamp(int(times[position]))
                found[position] = own
            except BadRecord as problem:
                problems[position] = problem
                if problem.__cause__ is None:  # or its stack shows the user's own code
                    release_frames(problem)
        digests = None if compared is None else digests_of(compared)
        return self._gather(keys, times, digests, versions, found, problems)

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

    def _read_versions(
        self, column: Callable[[Field], Column | None], times: NDArray[np.int64]
    ) -> list[bytes]:
        if self._order_by is not None:
            return read_versions(self._order_by, len(times), column)
        if not (self._is_ordered_by_time and self._has_times):
            return []
        name = self._times.event_time
        if self._is_older or not isinstance(name, Name) or (values := column(name)) is None:
            return time_versions(np.where(times == NEVER, 0, times))
        return read_time_versions(self._times.times, values, times)

    def _gather(
        self,
        keys: list[bytes],
        times: NDArray[np.int64],
        digests: NDArray[np.int64] | None,
        versions: list[bytes],
        found: dict[int, Extracted],
        problems: dict[int, BadRecord],
    ) -> Reading:
        """`found` are the records that were read one at a time."""
        for position, own in found.items():
            keys[position] = own.key
            if versions:
                versions[position] = own.version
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
            versions = versions and [versions[position] for position in valid.tolist()]
        if self._is_ordered_by_time and not self._has_times:
            versions = time_versions(rows[:, TIME])
        if self._seeds:
            problems = {at: problem for at, problem in problems.items() if not isinstance(problem, Doubtful)}
        earlier = {at: own.earliest for at, own in found.items() if own.earliest != own.time}
        floats = {at: own.rounded for at, own in found.items() if own.rounded is not None}
        return Reading(rows, valid, keys, problems, versions, earlier, floats)

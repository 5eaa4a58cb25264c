"""From a batch of Kafka records to their keys and times."""

from collections.abc import Iterable
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import BadRecord, describe_error, release_frames, tombstone
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.records.parsed import Beside, Reading
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.client.batch import Columns, Fetch
from dedup_transforms.kafka.protocol.position import Span, slices
from dedup_transforms.kafka.records import TOPIC, TOPIC_HEADER, parse_batch
from dedup_transforms.log import warn

# As milliseconds these are the first months of 1970, and as seconds the years 2001 to 2286.
_IN_SECONDS: Final = 1_000_000 * SECOND, 10_000_000 * SECOND


class Problem(msgspec.Struct, array_like=True):
    """Why a record is invalid, as an error row says it."""

    reason: str
    msg: str
    stack: str = ""

    @classmethod
    def of(cls, reason: str, error: Exception) -> "Problem":
        described = cls(reason, *describe_error(error))
        release_frames(error)
        return described


class Batch(msgspec.Struct):
    """What is read, judged and committed as one."""

    records: Columns
    spans: list[Span]
    packed_times: bytes = b""
    problems: dict[int, Problem] = {}

    @classmethod
    def of(cls, records: Columns, spans: list[Span], reading: Reading) -> "Batch":
        times = np.full(len(records), NEVER)
        times[reading.valid] = reading.rows[:, TIME]
        problems = {at: Problem.of(error.reason, error) for at, error in reading.problems.items()}
        return cls(records, spans, times.tobytes(), problems)

    def times(self) -> NDArray[np.int64]:
        """Each record's event time. An invalid one has NEVER."""
        return np.frombuffer(self.packed_times, np.int64)

    def share(self, chosen: NDArray[np.bool_]) -> "Batch":
        """Some of its records, in all of its spans."""
        positions = np.flatnonzero(chosen)
        spans = [Span.of(span.end, span.offsets()[chosen[own]]) for span, own in slices(self.spans)]
        problems = {int(positions.searchsorted(at)): why for at, why in self.problems.items() if chosen[at]}
        return Batch(self.records.take(positions.tolist()), spans, self.times()[chosen].tobytes(), problems)


def name_topics(settings: Settings, fetch: Fetch) -> Fetch:
    """Gives each of the input's records its topic as a header, if that is a part of the key."""
    if TOPIC in settings.selected.get("key", ()):
        headers = fetch.records.headers
        for run, own in fetch.slices():
            named = TOPIC_HEADER, run.partition[0].encode()
            headers[own] = [[*(others or ()), named] for others in headers[own]]
    return fetch


def read_records(
    settings: Settings, records: Columns, now: int, unreadable_headers: Iterable[int] = (), **how: bool
) -> Reading:
    """`how` are the options of `Extractor`."""
    unreadable = BadRecord("unparseable", "a header's name is not UTF-8, so the headers are left out")
    problems, stamps = dict.fromkeys(unreadable_headers, unreadable), None
    if settings.times.event_time is None:
        stamps = records.stamps()
        for at in np.flatnonzero((stamps >= _IN_SECONDS[0]) & (stamps < _IN_SECONDS[1])).tolist():
            cause = f"the Kafka timestamp {records.timestamps[at]} is in seconds, and must be in milliseconds"
            problems[at], stamps[at] = BadRecord("bad_time", cause), NEVER
    parsed = parse_batch(settings.parse, records, settings.fields)
    known = Beside(parsed, len(records), {}, problems) if problems else parsed
    reading = Extractor(settings, **how).read(known, now, stamps)
    for at, problem in reading.problems.items():
        if records.values[at] is None:
            release_frames(problem)
            reading.problems[at] = tombstone()
    if settings.keys and settings.keys.compares_nothing(reading.rows):
        warn("compare", "The fields of compare are all missing or null. Check their names.")
    return reading

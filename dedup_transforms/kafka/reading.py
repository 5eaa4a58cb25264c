"""From a batch of Kafka records to their keys and times."""

from collections.abc import Container
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from dedup_transforms.core.errors import BadRecord, describe_error
from dedup_transforms.core.micros import LATEST, NEVER, show_time
from dedup_transforms.core.records.columns import Reading, read_columns, with_versions
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.json_structure import is_too_deep
from dedup_transforms.core.records.keys import MAX_DEPTH
from dedup_transforms.core.records.reading import parse_record
from dedup_transforms.core.rules.ledger import Verdicts
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.batch import Batch, Columns, Fetch, Position, Problem
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.records import JsonParser, KeyBesideValue
from dedup_transforms.log import warn


def make_batch(criteria: Settings, fetch: Fetch, now: int) -> tuple[Batch, Reading]:
    unreadable = BadRecord("unparseable", "a header's name is not UTF-8, so the headers are left out")
    known = dict.fromkeys(fetch.unreadable_headers, unreadable) | _too_deep(criteria, fetch.records)
    reading = _read(criteria, fetch.records, now, known)
    for topic, message in criteria.times.times.take_doubts().items():
        warn(topic, "%s", message)
    times = np.full(len(fetch.records), NEVER)
    times[reading.valid] = reading.rows[:, TIME]
    problems = {at: as_problem(error.reason, error) for at, error in reading.problems.items()}
    return Batch(fetch.records, fetch.runs, times.tobytes(), problems, Position()), reading


def remake_batch(criteria: Settings, fetch: Fetch, verdicts: Verdicts) -> Batch:
    """For records that were judged before, perhaps when their times were still too far ahead."""
    batch, _ = make_batch(criteria, fetch, LATEST)
    earlier = Problem("future_time", "the record was invalid when it was first read", "")
    invalid = np.flatnonzero(verdicts == Verdict.INVALID).tolist()
    batch.problems = {at: batch.problems.get(at, earlier) for at in invalid}
    return batch


def read_again(criteria: Settings, records: Columns, excused_before: int | None = None) -> Reading:
    """For records that were let through. Passing over one would forget its key."""
    reading = _read(criteria, records, LATEST, {})
    for at, problem in reading.problems.items():
        stamp = records.timestamps[at] * 1000
        if excused_before is None or stamp >= excused_before:
            raise JobError(
                f"a record in the unique topic, with the Kafka timestamp {show_time(stamp)}, can't be read"
                f" now, so its key could come out again: {problem}. If another program wrote it, give a"
                " --seen-since (seen_since=) after that time: earlier records then go to the late output"
            )
    return reading


def as_problem(reason: str, error: Exception) -> Problem:
    return Problem(reason, *describe_error(error))


def _read(criteria: Settings, records: Columns, now: int, problems: dict[int, BadRecord]) -> Reading:
    stamps = None
    if criteria.times.event_time is None:
        stamps = records.stamps()
        unstamped = BadRecord("missing_time", "the record has no timestamp")
        problems |= dict.fromkeys(np.flatnonzero(stamps == NEVER).tolist(), unstamped)
    parse, quick = criteria.parse, _quick_columns(criteria, records, problems)

    @cache
    def record(at: int) -> Any:
        if at in problems:
            raise BadRecord(problems[at].reason, problems[at].message)  # a shared one's stack would grow
        return records.element(at) if parse is None else parse_record(parse, records.element(at))

    def member(at: int, name: Field) -> Any:
        with suppress(BadRecord):  # it is met again, and named
            if type(whole := record(at)) is dict:
                return whole.get(name)
        return None

    def column(name: Field) -> list[Any]:
        return quick[name] if quick else [member(at, name) for at in range(len(records))]

    reading = read_columns(criteria.keys, criteria.times, len(records), column, record, now, stamps)
    return with_versions(reading, criteria.order_by, column, record) if criteria.keeps_latest else reading


def _quick_columns(criteria: Settings, records: Columns, problems: Container[int]) -> dict[Any, list[Any]]:
    """The key's, time's and version's members of JSON values, if no more of them is needed."""
    keys, parse, time = criteria.keys, criteria.parse, criteria.times.event_time
    if not (isinstance(parse, JsonParser) and keys and isinstance(keys.key, tuple) and keys.compare is None):
        return {}
    values = records.values
    if problems:
        values = [None if at in problems else value for at, value in enumerate(values)]
    version = criteria.order_by.order_by if criteria.order_by else ()
    if not isinstance(version, tuple):
        return {}
    return parse.members(values, (*keys.key, *([] if time is None else [time]), *version))


def _too_deep(criteria: Settings, records: Columns) -> dict[int, BadRecord]:
    """The parser's own limit moves with the stack, and a record that passed must pass again."""
    parse = criteria.parse.json if isinstance(criteria.parse, KeyBesideValue) else criteria.parse
    if (
        not isinstance(parse, JsonParser)
        or max(map(len, filter(None, records.values)), default=0) <= 2 * MAX_DEPTH
    ):
        return {}
    problem = BadRecord("unparseable", f"the record is nested more than {MAX_DEPTH} levels deep")
    return {at: problem for at, value in enumerate(records.values) if value and is_too_deep(value)}

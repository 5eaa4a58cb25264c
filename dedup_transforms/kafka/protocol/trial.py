"""A job writes nothing until it has read a valid record, if it is new or parses values in another way.

So a flag that is mistyped, or left out at a restart, costs nothing.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Final

from dedup_transforms.core.errors import BadRecord, brief
from dedup_transforms.core.records.fields import members
from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.errors import FailedTrial
from dedup_transforms.kafka.records import parse_batch, value_parser
from dedup_transforms.log import warn

_MOST_INVALID: Final = 100
_MOST_SHOWN: Final = 40


class Trial:
    def __init__(self, settings: Settings) -> None:
        self.invalid = 0
        """How many records have failed so far. Tombstones say nothing of the settings, and don't count."""
        self._parse, self._keys, self._finding = settings.parse, settings.keys, ""

    def is_passed(self, records: Columns, reading: Reading) -> bool:
        """Raises FailedTrial once too many have failed."""
        for at in range(reading.valid[0] if len(reading.valid) else len(records)):
            if records.values[at] is not None:
                self.invalid += 1
                self._finding = self._finding or self._describe(records.take([at]), reading.problems[at])
            if self.invalid == _MOST_INVALID:
                raise FailedTrial(
                    f"none of the first {_MOST_INVALID} records is valid, so the job has stopped."
                    f" {self._finding}. If the flags are right, give --allow-invalid-start"
                )
        if len(reading.valid) >= _MOST_INVALID and self._keys and self._keys.compares_nothing(reading.rows):
            raise FailedTrial(
                f"none of the first {len(reading.valid):,} records has a field of --compare, so conflicts"
                " would pass for duplicates. If its names are right, give --allow-invalid-start"
            )
        return bool(len(reading.valid))

    def say_waiting(self) -> None:
        message = (
            "No record is valid yet, and nothing is written until one is (or with --allow-invalid-start). %s."
        )
        warn("trial", message, self._finding)

    def _describe(self, first: Columns, problem: BadRecord) -> str:
        parse, fields = value_parser(self._parse), None
        with suppress(BadRecord):
            fields = parse and parse_batch(parse, first, None).record(0)
        shown = {"fields": _paths(fields), "headers": iter(dict(first.headers[0] or ()))}
        lists = {kind: ", ".join(map(brief, islice(names, _MOST_SHOWN))) for kind, names in shown.items()}
        ending = "".join(f". Its {kind} are {names}" for kind, names in lists.items() if names)
        return f"In the first, {problem} ({problem.reason}){ending}"


def _paths(record: Any, depth: int = 3) -> Iterator[str]:
    for name, value in (members(record) or {}).items() if depth and record is not None else ():
        if name is not None:
            inner = list(islice(_paths(value, depth - 1), _MOST_SHOWN)) if isinstance(value, dict) else []
            yield from [f"{name}.{path}" for path in inner] or [str(name)]

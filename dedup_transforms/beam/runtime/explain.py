"""The `matches` output of `explain=True`: a row for each duplicate or conflict."""

from collections.abc import Iterator
from typing import Any, Final

import apache_beam as beam
from apache_beam.typehints.row_type import RowTypeConstraint
from apache_beam.utils.timestamp import Timestamp

from dedup_transforms.beam.runtime.internals import QuickDoFn, with_windowing
from dedup_transforms.beam.runtime.unpacking import Unpack
from dedup_transforms.core.rules.rules import CONFLICTS, DUPLICATES
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.messages import Judged

MATCH_ROW: Final = RowTypeConstraint.from_fields(
    [("element", Any), ("output", str), ("key", Any), ("held_time", beam.typehints.Optional[Timestamp])]
)


class _Explain(QuickDoFn):
    """A shard knows only fingerprints, so the key is read from the element again."""

    def __init__(self, source: beam.PCollection, settings: Settings, unpack: type[Unpack]) -> None:
        self._settings = settings
        self._unpackers = [
            unpack(source, names.MATCHES, each, source.windowing) for each in (DUPLICATES, CONFLICTS)
        ]

    def process(self, judged: Judged) -> Iterator[Any]:
        verdicts, _, held_times, _ = judged
        for unpacker in self._unpackers:
            if unpacker.verdict not in verdicts:
                continue
            times = (
                time for time, own in zip(held_times or (), verdicts, strict=True) if own == unpacker.verdict
            )
            for whole in unpacker.process(judged):
                for element, record in unpacker.records(whole.value):
                    row = beam.Row(
                        element=element,
                        output=unpacker.verdict.output,
                        key=self._settings.key_of(record),
                        held_time=Timestamp(micros=next(times)),
                    )
                    yield whole.with_value(row)


def run_matches(
    judged: beam.PCollection, source: beam.PCollection, settings: Settings, unpack: type[Unpack]
) -> beam.PCollection:
    step = beam.ParDo(_Explain(source, settings, unpack)).with_output_types(Any)
    matches = judged | names.UNPACK.format(output=names.MATCHES) >> step
    matches.element_type = MATCH_ROW
    return with_windowing(matches, source.windowing)

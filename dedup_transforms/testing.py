"""Test a pipeline with late data, in a few lines.

out = run_stream(DeduplicateEvents("id", "time", "10s"), [record, watermark(700), record])
assert out["late"] == [record]
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import uuid4

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms.window import TimestampedValue
from apache_beam.utils.timestamp import Timestamp

from dedup_transforms.beam.runtime.internals import QuickDoFn
from dedup_transforms.beam.runtime.unpacking import Outputs
from dedup_transforms.core.errors import BadRecord, brief
from dedup_transforms.core.records.times import TimeReader
from dedup_transforms.core.shard.ladder import TIMER_STEP

__all__ = ["run_stream", "watermark"]

# The runner copies each DoFn but stays in this process, so results come back through a module's variable.
_collected: dict[str, Outputs] = {}


@dataclass(frozen=True)
class _Watermark:
    time: Timestamp


def watermark(time: float | str | datetime) -> _Watermark:
    """A step for `run_stream` that moves the watermark.

    Args:
        time: Seconds since 1970, ISO 8601 text or a `datetime`. With no zone it is UTC.
    """
    try:
        micros = TimeReader("s").read(time)
    except BadRecord:
        raise ValueError(
            f"a watermark is seconds since 1970, ISO 8601 text or a datetime, not {brief(time)}"
        ) from None
    return _Watermark(Timestamp(micros=micros // TIMER_STEP * TIMER_STEP))


def run_stream(transform: beam.PTransform, steps: Iterable[Any]) -> Any:
    """Feeds records and `watermark(...)` steps to a transform, in order, then ends the stream.

    Args:
        transform: Any PTransform. One that needs a second input, such as `seen`, must make it in its own
            `expand`: `records.pipeline | beam.Create(...)`.
        steps: A record is stamped with the watermark at its turn (0 at first), unless it is a
            `TimestampedValue`.

    Returns:
        A list for each output, by attribute or by name; or just the list, for a transform with one.
    """
    if isinstance(steps, Mapping | str | bytes):
        raise TypeError(f"steps must be a list of records and watermarks, not a {type(steps).__name__}")
    run = uuid4().hex
    lists = _collected[run] = Outputs()
    try:
        with beam.Pipeline("BundleBasedDirectRunner", PipelineOptions([], streaming=True)) as pipeline:
            result = pipeline | "Steps" >> _test_stream(steps) | transform
            for name, output in _by_name(result).items():
                lists[name] = []
                output | f"Collect {name}" >> beam.ParDo(_Collect(), run, name)
    finally:
        del _collected[run]
    return lists[""] if isinstance(result, beam.PCollection) else lists


def _test_stream(steps: Iterable[Any]) -> TestStream:
    stream = TestStream()
    now = None
    for step in steps:
        if not isinstance(step, _Watermark):
            stream.add_elements(
                [step if isinstance(step, TimestampedValue) else TimestampedValue(step, now or 0)]
            )
        elif now is not None and step.time < now:
            raise ValueError(f"a watermark can't go back, from {float(now)} to {float(step.time)}")
        elif step.time != now:
            stream.advance_watermark_to(now := step.time)
    return stream.advance_watermark_to_infinity()


def _by_name(result: Any) -> Mapping[str, beam.PCollection]:
    if isinstance(result, beam.PCollection):
        return {"": result}
    if isinstance(result, beam.pvalue.DoOutputsTuple):
        return {str(output.tag or result._main_tag): output for output in result}
    if not isinstance(result, Mapping):
        raise TypeError(
            f"the transform must give a PCollection or a dict of them, not {type(result).__name__}"
        )
    return result


class _Collect(QuickDoFn):
    def process(self, element: Any, run: str, name: str) -> None:
        _collected[run][name].append(element)

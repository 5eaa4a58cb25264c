"""Sums payments by the minute, from a stream with retries and late records.

python pipelines/windowed_sum.py
"""

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream
from apache_beam.transforms.trigger import AccumulationMode, AfterWatermark
from apache_beam.transforms.window import FixedWindows, TimestampedValue

from dedup_transforms import DeduplicateEvents

LATENESS = 30


def payment(payment_id: str, created_at: int, cents: int) -> TimestampedValue:
    return TimestampedValue({"payment_id": payment_id, "cents": cents}, created_at)


def payments() -> TestStream:
    return (
        TestStream()
        .add_elements([payment("p1", 10, 500), payment("p2", 20, 250)])
        .add_elements([payment("p1", 10, 500)])  # a retry
        .advance_watermark_to(70)
        .add_elements([payment("p3", 55, 100), payment("p4", 75, 900)])  # p3 is behind, but in time
        .advance_watermark_to(600)
        .add_elements([payment("p1", 10, 500)])  # a retry, long after its key was forgotten
        .add_elements([payment("p5", 30, 700)])  # never seen, and too late
        .advance_watermark_to_infinity()
    )


def show_sum(total: int, window: beam.window.IntervalWindow = beam.DoFn.WindowParam) -> None:
    print(f"minute {int(window.start) // 60}: {total} cents so far")


def main() -> None:
    with beam.Pipeline(options=PipelineOptions(streaming=True)) as pipeline:
        out = pipeline | payments() | DeduplicateEvents(key="payment_id", allowed_lateness=LATENESS)
        (
            out.unique
            | beam.Map(lambda record: record["cents"])
            # The windows must allow more lateness than the deduplication, or they drop what it let through.
            | beam.WindowInto(
                FixedWindows(60),
                allowed_lateness=LATENESS + 60,
                trigger=AfterWatermark(late=beam.trigger.AfterCount(1)),
                accumulation_mode=AccumulationMode.ACCUMULATING,
            )
            | beam.CombineGlobally(sum).without_defaults()
            | beam.Map(show_sum)
        )
        out.duplicates | "Duplicates" >> beam.Map(lambda record: print("duplicate:", record["payment_id"]))
        out.late | "Late" >> beam.Map(lambda record: print("late:", record["payment_id"]))
        out.invalid | "Invalid" >> beam.Map(lambda row: print("invalid:", row.msg))


if __name__ == "__main__":
    main()

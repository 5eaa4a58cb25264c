"""The command's job as a user's own program, with the changes that the scenarios need.

Release 0.2.0 can run it too.
"""

import argparse
import json

import apache_beam as beam
from apache_beam.transforms.window import FixedWindows, Sessions, SlidingWindows

from dedup_transforms import DeduplicateEvents, KafkaJob

WINDOWS = {"fixed": FixedWindows(20), "sliding": SlidingWindows(20, 10), "sessions": Sessions(15)}


class LaterRelease(beam.DoFn):
    """Has the worker write and expect another state format."""

    def setup(self):
        from dedup_transforms.core.shard import state

        state.STATE_FORMAT, state._FORMATS_READ = 99, (99,)

    def process(self, record):
        yield record


def write_pane(total, kind, path, window=beam.DoFn.WindowParam):
    with open(path, "a") as file:
        file.write(json.dumps([kind, window.start.micros // 1000, window.end.micros // 1000, total]) + "\n")


def sum_by_window(out, path):
    for kind, windows in WINDOWS.items():
        (
            out.windowed(windows)
            | f"Amounts {kind}" >> beam.Map(lambda record: json.loads(record.value)["amount"])
            | f"Sum {kind}" >> beam.CombineGlobally(sum).without_defaults()
            | f"Write {kind}" >> beam.Map(write_pane, kind, path)
        )


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--bootstrap-servers", "--topic", "--layout", "--panes"):
        parser.add_argument(flag)
    parser.add_argument("--lateness", type=int)
    parser.add_argument("--change", choices=["added-step", "state-format", "broken-key"])
    parser.add_argument("--lanes", type=int)
    args, beam_args = parser.parse_known_args()

    lanes = {"lanes": args.lanes} if args.lanes else {}
    job = KafkaJob(args.bootstrap_servers, beam_args, exactly_once=True, **lanes)
    records = job.read(args.topic)
    key, parse = "event_id", job.parse_json
    if args.change == "added-step":
        records | "Added" >> beam.Map(lambda record: record)
    elif args.change == "state-format":
        records | "Added" >> beam.ParDo(LaterRelease())
    elif args.change == "broken-key":  # A retry has another serial number.
        parse = lambda record: {**json.loads(record.value), key: record.headers[0].value}  # noqa: E731
    deduplicate = DeduplicateEvents(key, "created_at", args.lateness, parse=parse, layout=args.layout)
    out = records | "Deduplicate" >> deduplicate
    for output in ("unique", "late", "invalid", "duplicates"):
        job.write(out[output], f"{args.topic}-{output}", f"Write {output}")
    if args.panes:
        sum_by_window(out, args.panes)
    job.pipeline.run().wait_until_finish()


if __name__ == "__main__":
    main()

"""pipelines/beam_connector.py, with seeds or with sums by window."""

import argparse

import apache_beam as beam

from pipelines.beam_connector import Record, build, start
from tests.flink.program import sum_by_window


def read_values(pipeline, path):
    values = pipeline | "Earlier" >> beam.io.ReadFromText(path, coder=beam.coders.BytesCoder())
    return values | beam.Map(lambda value: Record(None, value, [], None)).with_output_types(Record)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--seen", "--seen-since", "--panes"):
        parser.add_argument(flag)
    own, rest = parser.parse_known_args()
    pipeline, args = start(rest)
    out = build(pipeline, args, seen=own.seen and read_values(pipeline, own.seen), seen_since=own.seen_since)
    if own.panes:
        sum_by_window(out, own.panes)
    pipeline.run().wait_until_finish()


if __name__ == "__main__":
    main()

"""A side of benchmarks/flink.py that has Beam's Kafka connector. The first argument names it."""

import sys

import apache_beam as beam
from apache_beam.transforms.deduplicate import DeduplicatePerKey
from apache_beam.utils.timestamp import Duration

from benchmarks.workload import LATENESS_S
from dedup_transforms import KafkaJob
from pipelines.beam_connector import Read, Record, Write, build, start


def main(side: str, *flags: str) -> None:
    pipeline, args = start([*flags, f"--layout={side}"])
    if side in ("sharded", "per_key"):
        build(pipeline, args)
    else:
        records, parse = pipeline | Read(args), KafkaJob.parse_json
        if side == "built-in":
            records = (
                records
                | beam.Map(lambda record: (parse(record)["id"], record)).with_output_types(tuple[str, Record])
                | DeduplicatePerKey(event_time_duration=Duration(LATENESS_S))
                | beam.Values()
            )
        records | Write(args, args.output_topic)
    pipeline.run().wait_until_finish()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Deduplicates a Kafka topic of JSON events on Flink. A program to copy and change.

    python pipelines/kafka_on_flink.py --bootstrap-servers HOST:PORT --topic events \\
        --flink_master HOST:PORT --flink_version 1.20 [Beam's options]

It writes to TOPIC-unique, TOPIC-late and TOPIC-invalid, which must exist.
"""

import argparse

from dedup_transforms import DeduplicateEvents, KafkaJob


def main() -> None:
    parser = argparse.ArgumentParser(description="Deduplicate a Kafka topic on Flink.", allow_abbrev=False)
    parser.add_argument("--bootstrap-servers", required=True)
    parser.add_argument("--topic", required=True)
    parser.add_argument("--expansion-service", help="HOST:PORT of a running one; by default Beam starts one")
    args, beam_args = parser.parse_known_args()

    job = KafkaJob(args.bootstrap_servers, beam_args, expansion_service=args.expansion_service)
    # The label names the state in a savepoint: keep it when you change the pipeline.
    out = job.read(args.topic) | "Deduplicate" >> DeduplicateEvents(
        key="event_id", event_time="created_at", allowed_lateness="10m", parse=job.parse_json
    )
    job.write(out.unique, f"{args.topic}-unique")
    job.write(out.late, f"{args.topic}-late")
    job.write(out.invalid, f"{args.topic}-invalid")
    job.pipeline.run().wait_until_finish()


if __name__ == "__main__":
    main()

"""Deduplicates a Kafka topic of JSON events on Flink, exactly once. A program to copy and change.

    python pipelines/kafka_on_flink.py --bootstrap-servers HOST:PORT --topic events \\
        --flink_master HOST:PORT --flink_version 1.20 [Beam's options]

It writes to TOPIC-unique, TOPIC-late and TOPIC-invalid, which must exist.
"""

import argparse

from dedup_transforms import DeduplicateEvents, KafkaJob, ReadKafka, WriteKafkaOnce


def main() -> None:
    parser = argparse.ArgumentParser(description="Deduplicate a Kafka topic on Flink.", allow_abbrev=False)
    parser.add_argument("--bootstrap-servers", required=True)
    parser.add_argument("--topic", required=True)
    args, beam_args = parser.parse_known_args()
    servers, topic = args.bootstrap_servers, args.topic

    # Any streaming pipeline will do. This one has checked the servers, and has Flink's options set.
    pipeline = KafkaJob(servers, beam_args).pipeline
    # The labels name the state in a savepoint: keep them when you change the pipeline.
    records = pipeline | "Read" >> ReadKafka(servers, topic)
    out = records | "Deduplicate" >> DeduplicateEvents(
        key="event_id", event_time="created_at", allowed_lateness="10m", parse=ReadKafka.parse_json
    )
    out | WriteKafkaOnce(servers, unique=f"{topic}-unique", late=f"{topic}-late", invalid=f"{topic}-invalid")
    pipeline.run().wait_until_finish()


if __name__ == "__main__":
    main()

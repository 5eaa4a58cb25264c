"""Quix Streams as a side of `benchmarks.kafka`. Its state goes by the Kafka key, so no value is parsed."""

import sys
from typing import Any

from quixstreams import Application


def is_first(_: bytes, state: Any) -> bool:
    if is_new := not state.exists("seen"):
        state.set_bytes("seen", b"1")  # for ever, since a time to live slows it
    return is_new


def main(servers: str, source: str, sink: str, folder: str) -> None:
    app = Application(
        servers,
        consumer_group=sink,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=1,
        state_dir=folder,
        consumer_extra_config={"fetch.queue.backoff.ms": 10},
        producer_extra_config={"compression.type": "lz4", "linger.ms": 100, "batch.size": 262_144},
    )
    records = app.dataframe(app.topic(source, value_deserializer="bytes"))
    records.filter(is_first, stateful=True).to_topic(app.topic(sink, value_serializer="bytes"))
    app.run()


if __name__ == "__main__":
    main(*sys.argv[1:])

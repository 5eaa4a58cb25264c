"""Mirrors a table of orders from a Kafka topic of Debezium-style changes. A program to copy and change.

    python pipelines/mirror_table.py --bootstrap-servers HOST:PORT --topic shop.orders \\
        --database postgresql://... --flink_master HOST:PORT [Beam's options]

A change is JSON, as in {"op": "u", "before": null, "after": {"id": 7, "status": "paid", "cents": 250},
"source": {"lsn": 1041, "ts_ms": 1714564800000}}. Those that can't be used go to the table TABLE_rejected.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from dedup_transforms import CONTENT, Expression, KafkaJob, KeepLatest, ReadKafka, WriteToSql

ID = Expression("not_null(after.id, before.id)")  # a delete has only `before`
VERSION = "source.lsn"
COLUMNS = {"id": (ID, int), "status": ("after.status", str), "cents": ("after.cents", int)}


def rejection(row: Any) -> Iterator[dict[str, str]]:
    if row.element.value is not None:  # the tombstone that follows a delete adds nothing to it
        change = row.element.value.decode(errors="backslashreplace")
        yield {"reason": row.reason, "message": row.msg, "change": change}


def stop(row: Any) -> None:
    raise ValueError(f"a rejected change can't be kept: {row.msg}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Mirror a table from its changes.", allow_abbrev=False)
    parser.add_argument("--bootstrap-servers", required=True)
    parser.add_argument("--topic", required=True)
    parser.add_argument("--database", required=True, metavar="URL")
    parser.add_argument("--table", default="orders")
    parser.add_argument("--allowed-lateness", default="10m")
    args, beam_args = parser.parse_known_args()

    pipeline = KafkaJob(args.bootstrap_servers, beam_args).pipeline
    changes = pipeline | "Read" >> ReadKafka(args.bootstrap_servers, args.topic)
    out = changes | "Keep latest" >> KeepLatest(
        ID,
        order_by=VERSION,
        event_time="source.ts_ms",
        allowed_lateness=args.allowed_lateness,
        parse=ReadKafka.parse_json,
    )
    # A late change may be its row's newest, and a superseded one may have a large value that the next leaves
    # out. The table knows every row's version, so it decides.
    candidates = (out.latest, out.late, out.superseded, out.conflicts) | "Latest and late" >> beam.Flatten()
    written = candidates | "Upsert" >> WriteToSql(
        args.database,
        args.table,
        parse=ReadKafka.parse_json,
        columns=COLUMNS,
        key_columns=["id"],
        order_by=VERSION,
        delete_when=Expression("op == 'd'"),
    )
    rejected = [
        out.invalid | "Invalid" >> beam.FlatMap(rejection),
        written.failed | "Failed" >> beam.FlatMap(rejection),
    ] | "Rejected" >> beam.Flatten()
    kept = rejected | "Keep rejected" >> WriteToSql(args.database, f"{args.table}_rejected", CONTENT)
    kept.failed | "Stop" >> beam.Map(stop)
    pipeline.run().wait_until_finish()


if __name__ == "__main__":
    main()

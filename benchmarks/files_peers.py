"""What the files command is compared with: `python -m benchmarks.files_peers NAME INPUT FOLDER`."""

import heapq
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.workload import LATENESS_S


def plain_loop(source: str, folder: str) -> None:
    """What one would write by hand: json, a set and a heap."""
    seen: set[str] = set()
    expiries: list[tuple[int, str]] = []
    horizon = float("-inf")
    with (
        open(source, "rb") as lines,
        open(f"{folder}/unique.jsonl", "wb") as unique,
        open(f"{folder}/duplicates.jsonl", "wb") as duplicates,
        open(f"{folder}/late.jsonl", "wb") as late,
    ):
        for line in lines:
            record = json.loads(line)
            key, stamp = record["id"], record["time"]
            if stamp < horizon:
                late.write(line)
            elif key in seen:
                duplicates.write(line)
            else:
                unique.write(line)
                seen.add(key)
                heapq.heappush(expiries, (stamp, key))
                horizon = max(horizon, stamp - LATENESS_S * 1000)
                while expiries[0][0] < horizon:
                    seen.remove(heapq.heappop(expiries)[1])


def duckdb_distinct(source: str, folder: str) -> None:
    import duckdb

    suffix = Path(source).suffix
    kind = "json" if suffix == ".jsonl" else suffix[1:]
    query = f"COPY (SELECT DISTINCT ON (id) * FROM read_{kind}($source)) TO $target (FORMAT {kind})"
    duckdb.execute(f"SET threads = {len(os.sched_getaffinity(0))}")
    duckdb.execute(query, {"source": source, "target": f"{folder}/unique{suffix}"})


def spark_within_watermark(source: str, folder: str) -> None:
    from pyspark.sql import SparkSession, functions

    settings = {
        "spark.sql.shuffle.partitions": os.cpu_count(),
        "spark.driver.memory": "2g",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
    }
    spark = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    stream = (
        spark.readStream.schema("id string, time long, payload string")
        .json(str(Path(source).parent))
        .withColumn("stamp", functions.timestamp_millis("time"))
        .withWatermark("stamp", f"{LATENESS_S} seconds")
        .dropDuplicatesWithinWatermark(["id"])
        .drop("stamp")
    )
    writer = stream.writeStream.format("json").option("checkpointLocation", f"{folder}/checkpoint")
    writer.trigger(availableNow=True).start(f"{folder}/unique").awaitTermination()
    spark.stop()


PEERS: dict[str, tuple[Callable[[str, str], None], str]] = {
    "plain loop": (plain_loop, "json"),
    "DuckDB DISTINCT ON": (duckdb_distinct, "duckdb"),
    "PySpark": (spark_within_watermark, "pyspark"),
}


if __name__ == "__main__":
    PEERS[sys.argv[1]][0](*sys.argv[2:])

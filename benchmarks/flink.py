"""Kafka to Kafka on a local Flink cluster, with checkpoints: speed, added delay, and the watermark's lag.

Run it with `make bench-flink`. Every side has the same source, sink and options.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from confluent_kafka import Producer, TopicPartition

from benchmarks.workload import events
from cluster.jobs import Job
from cluster.servers import Cluster, running_cluster
from cluster.traffic import now_ms, open_consumer

SIDES = ("pass-through", "sharded", "per_key", "built-in")
SLOW_SIDES = ("per_key", "built-in")
PACE = 1000


@contextlib.contextmanager
def running(cluster: Cluster, side: str, source: str) -> Iterator[tuple[Job, str, Any]]:
    """The job, its output topic and a consumer of that."""
    sink = new_topic(cluster, {"message.timestamp.type": "LogAppendTime"})
    arguments = ["-m", "benchmarks.flink_job", side, cluster.kafka.address, source, sink]
    with (
        Job(cluster.flink, arguments) as job,
        contextlib.closing(open_consumer(cluster.kafka, [sink])) as out,
    ):
        yield job, sink, out


def new_topic(cluster: Cluster, config: dict[str, str] | None = None) -> str:
    topic = f"bench-{uuid.uuid4().hex[:8]}"
    cluster.kafka.create_topics({topic: 1}, config)
    return topic


def backlog(cluster: Cluster, count: int) -> tuple[str, set[str]]:
    """A topic that holds the workload, and its ids."""
    topic, ids = new_topic(cluster), set()
    producer = Producer({"bootstrap.servers": cluster.kafka.address, "queue.buffering.max.messages": 0})
    for record in events(count):
        ids.add(record["id"])
        producer.produce(topic, json.dumps(record), record["id"], timestamp=record["time"])
    producer.flush()
    return topic, ids


def records_per_second(cluster: Cluster, side: str, source: str, count: int, ids: set[str]) -> float:
    """By the broker's clock, from the first tenth of the output to its end, which leaves out the start-up."""
    expected = count if side == "pass-through" else len(ids)
    with running(cluster, side, source) as (job, sink, out):

        def finished() -> bool:
            time.sleep(0.8)  # Watching must cost the job little.
            return bool(out.get_watermark_offsets(TopicPartition(sink, 0), 10)[1] >= expected)

        job.wait_for("it finished", finished, 900)
        times: list[int] = []
        keys = []
        while len(times) < expected:
            for record in out.consume(min(50_000, expected - len(times)), 1):
                times.append(record.timestamp()[1])
                keys.append(record.key().decode())
        if set(keys) != ids or out.consume(1, 0.5):
            raise SystemExit(f"{side} gave other records than it should")
    return 0.9 * count / ((times[-1] - times[expected // 10]) / 1000)


def delays(cluster: Cluster, side: str, seconds: int) -> dict[str, float]:
    """Paces the workload into a running job. A delay lasts from the send to the append of the output."""
    source = new_topic(cluster)
    producer = Producer({"bootstrap.servers": cluster.kafka.address, "linger.ms": 1})
    warm_up = 10
    records = events((warm_up + seconds) * PACE)
    sent: dict[str, int] = {}
    lags, first_known = [], None
    with running(cluster, side, source) as (job, _, out):
        job.wait_for_checkpoint()
        start = now_ms()
        origin = None
        for step in range((warm_up + seconds) * 100):
            time.sleep(max(start + 10 * step - now_ms(), 0) / 1000)
            for record in itertools.islice(records, PACE // 100):
                origin = origin or record["time"]
                record["time"] += start - origin
                sent.setdefault(record["id"], now_ms())
                producer.produce(source, json.dumps(record), record["id"], timestamp=record["time"])
            if side == "sharded" and step % 37 == 0:
                lag = job.watermark_lag()
                if lag is not None and lag < 5 and first_known is None:
                    first_known = (now_ms() - start) / 1000
                if lag is not None and step >= warm_up * 100:
                    lags.append(lag)
        producer.flush()
        appended: dict[str, int] = {}

        def all_out() -> bool:
            for record in out.consume(50_000, 0.5):
                appended.setdefault(record.key().decode(), record.timestamp()[1])
            return len(appended) == len(sent)

        job.wait_for("all came out", all_out)
    spans = [(appended[key] - at) / 1000 for key, at in sent.items() if at >= start + warm_up * 1000]
    figures = {"median delay": statistics.median(spans), "p99 delay": statistics.quantiles(spans, n=100)[-1]}
    if lags and first_known is not None:
        figures |= {
            "watermark known after": first_known,
            "median lag": statistics.median(lags),
            "largest lag": max(lags),
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--slow-records", type=int, default=20_000, help="for per_key and the built-in")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--paced-seconds", type=int, default=30)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_cluster(Path(folder), quick_start=False) as cluster:
        counts = {side: args.slow_records if side in SLOW_SIDES else args.records for side in SIDES}
        topics = {count: backlog(cluster, count) for count in set(counts.values())}
        rates: dict[str, list[float]] = {side: [] for side in SIDES}
        for _, side in itertools.product(range(args.runs), SIDES):
            source, ids = topics[counts[side]]
            rates[side].append(records_per_second(cluster, side, source, counts[side], ids))
            print(f"{side}: {rates[side][-1]:,.0f}", file=sys.stderr, flush=True)
        medians = {side: statistics.median(found) for side, found in rates.items() if found}
        for side, median in medians.items():
            print(
                f"{side:<13}{median:>8,.0f} records/s ({min(rates[side]):,.0f} to {max(rates[side]):,.0f})"
                f"  {median / medians['pass-through']:6.1%} of pass-through"
                f"  {median / medians['built-in']:5.1f} times the built-in",
                flush=True,
            )
        for side in SIDES[:2]:
            figures = ", ".join(
                f"{k} {v:.2f} s" for k, v in delays(cluster, side, args.paced_seconds).items()
            )
            print(f"{side} at {PACE:,} records/s: {figures}", flush=True)


if __name__ == "__main__":
    main()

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
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from confluent_kafka import Producer, TopicPartition

from benchmarks.workload import START_MS, events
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


def send(cluster: Cluster, topic: str, records: Iterable[dict[str, Any]]) -> set[str]:
    """Returns the ids."""
    ids = set()
    producer = Producer(
        {"bootstrap.servers": cluster.kafka.address, "queue.buffering.max.messages": 5_000_000}
    )
    for record in records:
        ids.add(record["id"])
        producer.produce(topic, json.dumps(record), record["id"], timestamp=record["time"])
    producer.flush()
    return ids


def append_times(job: Job, sink: str, out: Any, ids: set[str], count: int, earlier: int = 0) -> list[int]:
    """Waits for `count` more records, checks them, and returns when the broker appended each."""

    def finished() -> bool:
        time.sleep(0.5)  # Watching must cost the job little.
        return bool(out.get_watermark_offsets(TopicPartition(sink, 0), timeout=10)[1] >= earlier + count)

    job.wait_for("it finished", finished, 900)
    times: list[int] = []
    keys: set[str] = set()
    while (batch := out.consume(50_000, 0.5)) or len(times) < count:
        times += [record.timestamp()[1] for record in batch]
        keys |= {record.key().decode() for record in batch}
    if keys != ids or len(times) != count:
        raise SystemExit(
            f"the job gave {len(times)} records with {len(keys)} ids, not {count} with {len(ids)}"
        )
    return times


def backlog_rate(cluster: Cluster, side: str, source: str, count: int, ids: set[str]) -> float:
    """From the first tenth of the output to its end, which leaves out the job's start."""
    with running(cluster, side, source) as (job, sink, out):
        times = append_times(job, sink, out, ids, count if side == "pass-through" else len(ids))
    return 0.9 * count * 1000 / (times[-1] - times[len(times) // 10])


def burst_rate(cluster: Cluster, side: str, count: int) -> float:
    """From sending to a running job to the end of its output. Few records make too few bundles to cut."""
    source = new_topic(cluster)
    with running(cluster, side, source) as (job, sink, out):
        append_times(job, sink, out, send(cluster, source, [{"id": "first", "time": now_ms()}]), 1)
        records, start = list(events(count)), now_ms()
        shifted = ({**record, "time": record["time"] - START_MS + start} for record in records)
        ids = send(cluster, source, shifted)
        times = append_times(job, sink, out, ids, len(ids), earlier=1)
    return count * 1000 / (times[-1] - start)


def lag_behind_flink(job: Job) -> float:
    """Seconds from the learned watermark to the source's."""
    while True:
        learned = min(job.metrics("watermark_ms"))
        # A source that has finished, such as that of the greetings, stands at the end of time.
        flinks = max(mark for mark in job.metrics("currentOutputWatermark") if mark <= now_ms())
        if learned == min(job.metrics("watermark_ms")):  # Flink may refresh its metrics between two reads.
            return (flinks - learned) / 1000


def delays(cluster: Cluster, side: str, seconds: int) -> dict[str, float]:
    """Paces the workload into a running job. A delay lasts from the send to the append of the output."""
    source = new_topic(cluster)
    producer = Producer({"bootstrap.servers": cluster.kafka.address, "linger.ms": 1})
    warm_up = 10
    records = events((warm_up + seconds) * PACE)
    sent: dict[str, int] = {}
    lags, gaps, first_known = [], [], None
    with running(cluster, side, source) as (job, _, out):
        job.wait_for_checkpoint()
        start = now_ms()
        for step in range((warm_up + seconds) * 100):
            time.sleep(max(start + 10 * step - now_ms(), 0) / 1000)
            for record in itertools.islice(records, PACE // 100):
                record["time"] += start - START_MS
                sent.setdefault(record["id"], now_ms())
                producer.produce(source, json.dumps(record), record["id"], timestamp=record["time"])
            if side == "sharded" and step % 37 == 0:
                lag = job.watermark_lag()
                if lag is not None and lag < 5 and first_known is None:
                    first_known = (now_ms() - start) / 1000
                if lag is not None and step >= warm_up * 100:
                    lags.append(lag)
                    gaps.append(lag_behind_flink(job))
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
            "median lag behind Flink's": statistics.median(gaps),
            "largest": max(gaps),
            "median lag behind the clock": statistics.median(lags),
            "its largest": max(lags),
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
        warm_up, source = new_topic(cluster), new_topic(cluster)
        few = args.records // 5
        backlog_rate(cluster, "sharded", warm_up, few, send(cluster, warm_up, events(few)))  # for the JIT
        ids = send(cluster, source, events(args.records))
        rates: dict[str, list[float]] = {side: [] for side in SIDES}
        for _, side in itertools.product(range(args.runs), SIDES):
            rates[side].append(
                burst_rate(cluster, side, args.slow_records)
                if side in SLOW_SIDES
                else backlog_rate(cluster, side, source, args.records, ids)
            )
            print(f"{side}: {rates[side][-1]:,.0f}", file=sys.stderr, flush=True)
        medians = {side: statistics.median(found) for side, found in rates.items() if found}
        for side, median in medians.items():
            print(
                f"{side:<13}{median:>8,.0f} records/s ({min(rates[side]):,.0f} to {max(rates[side]):,.0f})"
                f"  {median / medians['pass-through']:6.1%} of pass-through"
                f"  {median / medians['built-in']:5.1f} times the built-in",
                flush=True,
            )
        for side in ("sharded", "pass-through"):
            figures = ", ".join(
                f"{k} {v:.2f} s" for k, v in delays(cluster, side, args.paced_seconds).items()
            )
            print(f"{side} at {PACE:,} records/s: {figures}", flush=True)


if __name__ == "__main__":
    main()

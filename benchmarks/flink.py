"""Kafka to Kafka on a local Flink cluster, with checkpoints: speed, added delay, and the watermark's lag.

Run it with `make bench-flink`. Every side reads the same records, and its output is checked.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from confluent_kafka import Producer, TopicPartition

from benchmarks import flink_sql
from benchmarks.workload import LATENESS_S, START_MS, events
from cluster.flink import ROOT
from cluster.jobs import KAFKA_COMMAND, Job
from cluster.processes import Process
from cluster.servers import Cluster, running_cluster
from cluster.traffic import now_ms, open_consumer

JAVA_SIDES = ("pass-through", "sharded")
SLOW_SIDES = ("per_key", "built-in")
COPYING_SIDES = ("pass-through", "copy loop")
EVEN, ONE_BUSY = "exactly once, 8 even", "exactly once, 1 busy of 8"
SIDES = (
    *JAVA_SIDES,
    *SLOW_SIDES,
    *("exactly once", EVEN, ONE_BUSY, "inline", "copy loop", "Flink SQL", "Flink SQL, exactly once"),
)
RATIOS = [
    *((side, "pass-through") for side in ("sharded", "exactly once", "Flink SQL")),
    *((side, "built-in") for side in ("sharded", "per_key")),
    ("exactly once", "Flink SQL"),
    ("exactly once", "Flink SQL, exactly once"),
    (ONE_BUSY, EVEN),
    ("inline", "copy loop"),
]
PACE = 1000


@contextlib.contextmanager
def running(
    cluster: Cluster, side: str, source: str, *flags: str, code: Path = ROOT
) -> Iterator[tuple[Any, str, Any]]:
    """The job, its output topic and a consumer of that."""
    sink = new_topic(cluster, {"message.timestamp.type": "LogAppendTime"})
    with (
        start(cluster, side, source, sink, *flags, code=code) as job,
        contextlib.closing(open_consumer(cluster.kafka, [sink])) as out,
    ):
        yield job, sink, out


def start(
    cluster: Cluster, side: str, source: str, sink: str, *flags: str, code: Path = ROOT
) -> contextlib.AbstractContextManager[Any]:
    """`flags` and `code` are for our job on Flink, which release 0.2.0 runs only with --exactly-once."""
    kafka, flink = cluster
    command = [
        *(
            *KAFKA_COMMAND,
            f"--bootstrap-servers={kafka.address}",
            f"--topic={source}",
            f"--output-topic={sink}",
        ),
        *("--key=id", "--time=time", f"--allowed-lateness={LATENESS_S}", "--discard=late,invalid"),
    ]
    if side.startswith("exactly once"):
        return Job(flink, [*command, "--exactly-once", "--parallelism=1", *flags], code=code)
    if side.startswith("Flink SQL"):
        return flink_sql.running(kafka, source, sink, flink.folder, side != "Flink SQL")
    if side == "inline":
        return python([*command, "--runner=inline"], flink.folder)
    if side == "copy loop":
        return python(["-m", "benchmarks.copy_loop", kafka.address, source, sink], flink.folder)
    flags = (f"--expansion-service={flink.expansion_service}", "--parallelism=1")
    return Job(flink, ["-m", "benchmarks.flink_job", side, *command[len(KAFKA_COMMAND) :], *flags])


@contextlib.contextmanager
def python(arguments: list[str], folder: Path) -> Iterator[Process]:
    process = Process([sys.executable, *arguments], folder / "python.log", cwd=ROOT)
    try:
        yield process
    finally:
        process.stop()


def new_topic(cluster: Cluster, config: dict[str, str] | None = None, partitions: int = 1) -> str:
    topic = f"bench-{uuid.uuid4().hex[:8]}"
    cluster.kafka.create_topics({topic: partitions}, config)
    return topic


def send(cluster: Cluster, topics: dict[str, int], records: Iterable[dict[str, Any]]) -> set[str]:
    """Sends the records to a partition of each topic, or with -1 to all of them by key. Returns the ids."""
    ids = set()
    producer = Producer({"bootstrap.servers": cluster.kafka.address, "queue.buffering.max.messages": 10**7})
    for record in records:
        ids.add(record["id"])
        value = json.dumps(record)
        for topic, partition in topics.items():
            producer.produce(topic, value, record["id"], partition, timestamp=record["time"])
    producer.flush()
    return ids


def append_times(job: Any, sink: str, out: Any, ids: set[str], count: int, earlier: int = 0) -> list[int]:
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


def backlog_rate(
    cluster: Cluster, side: str, source: str, count: int, ids: set[str], *flags: str, code: Path = ROOT
) -> float:
    """From the first tenth of the output to its end, which leaves out the job's start."""
    with running(cluster, side, source, *flags, code=code) as (job, sink, out):
        times = append_times(job, sink, out, ids, count if side in COPYING_SIDES else len(ids))
    return 0.9 * count * 1000 / (times[-1] - times[len(times) // 10])


def burst_rate(cluster: Cluster, side: str, count: int) -> float:
    """From sending to a running job to the end of its output. Few records make too few bundles to cut."""
    source = new_topic(cluster)
    with running(cluster, side, source) as (job, sink, out):
        append_times(job, sink, out, send(cluster, {source: 0}, [{"id": "first", "time": now_ms()}]), 1)
        records, began = list(events(count)), now_ms()
        shifted = ({**record, "time": record["time"] - START_MS + began} for record in records)
        ids = send(cluster, {source: 0}, shifted)
        times = append_times(job, sink, out, ids, len(ids), earlier=1)
    return count * 1000 / (times[-1] - began)


def lag_behind_flink(job: Job) -> float:
    """Seconds from the learned watermark to the source's."""
    while True:
        learned = min(job.metrics("watermark_ms"))
        # A source that has finished, such as that of the greetings, stands at the end of time.
        flinks = max(mark for mark in job.metrics("currentOutputWatermark") if mark <= now_ms())
        if learned == min(job.metrics("watermark_ms")):  # Flink may refresh its metrics between two reads.
            return (flinks - learned) / 1000


@contextlib.contextmanager
def arrivals(out: Any) -> Iterator[dict[str, int]]:
    """Notes in the background when each key first comes out."""
    arrived: dict[str, int] = {}
    done = threading.Event()

    def watch() -> None:
        while not done.is_set():
            for record in out.consume(50_000, 0.01):
                arrived.setdefault(record.key().decode(), now_ms())

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield arrived
        finally:
            done.set()
            watcher.result()


def delays(cluster: Cluster, side: str, seconds: int, *flags: str, partitions: int = 1) -> dict[str, float]:
    """Paces the workload into a running job. A delay lasts from the send until a consumer has the output."""
    source = new_topic(cluster, partitions=partitions)
    producer = Producer({"bootstrap.servers": cluster.kafka.address, "linger.ms": 1})
    warm_up = 10
    records = events((warm_up + seconds) * PACE)
    sent: dict[str, int] = {}
    lags, gaps, first_known = [], [], None
    with running(cluster, side, source, *flags) as (job, _, out), arrivals(out) as arrived:
        job.wait_for_checkpoint()
        began = now_ms()
        for step in range((warm_up + seconds) * 100):
            time.sleep(max(began + 10 * step - now_ms(), 0) / 1000)
            for record in itertools.islice(records, PACE // 100):
                record["time"] += began - START_MS
                sent.setdefault(record["id"], now_ms())
                # One request a step: one for each record would take most of a core from the job.
                value, partition = json.dumps(record), step % partitions
                producer.produce(source, value, record["id"], partition, timestamp=record["time"])
            if side == "sharded" and step % 37 == 0:
                lag = job.watermark_lag()
                if lag is not None and lag < 5 and first_known is None:
                    first_known = (now_ms() - began) / 1000
                if lag is not None and step >= warm_up * 100:
                    lags.append(lag)
                    gaps.append(lag_behind_flink(job))
        producer.flush()
        job.wait_for("all came out", lambda: len(arrived) == len(sent))
    spans = [(arrived[key] - at) / 1000 for key, at in sent.items() if at >= began + warm_up * 1000]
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


def measure(cluster: Cluster, args: argparse.Namespace) -> None:
    sides, warm_up, few = args.side or SIDES, new_topic(cluster), args.records // 10
    backlog_rate(cluster, "sharded", warm_up, few, send(cluster, {warm_up: 0}, events(few)))  # for the JIT
    source = new_topic(cluster)
    sources = {side: new_topic(cluster, partitions=8) for side in (EVEN, ONE_BUSY) if side in sides}
    partitions = {source: 0} | {topic: -1 if side == EVEN else 0 for side, topic in sources.items()}
    ids = send(cluster, partitions, events(args.records))
    rates: dict[str, list[float]] = {side: [] for side in sides}
    for _, side in itertools.product(range(args.runs), sides):
        rates[side].append(
            burst_rate(cluster, side, args.slow_records)
            if side in SLOW_SIDES
            else backlog_rate(cluster, side, sources.get(side, source), args.records, ids)
        )
        print(f"{side}: {rates[side][-1]:,.0f}", file=sys.stderr, flush=True)
    medians = {side: statistics.median(found) for side, found in rates.items()}
    for side, median in medians.items():
        print(f"{side:<26}{median:>8,.0f} records/s ({min(rates[side]):,.0f} to {max(rates[side]):,.0f})")
    for side, other in RATIOS:
        if side in medians and other in medians:
            print(f"{side}: {medians[side] / medians[other]:.2f} times {other}", flush=True)
    for side in ("exactly once", *JAVA_SIDES) if args.paced_seconds else ():
        if side in sides:
            figures = ", ".join(
                f"{k} {v:.2f} s" for k, v in delays(cluster, side, args.paced_seconds).items()
            )
            print(f"{side} at {PACE:,} records/s: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_500_000)
    parser.add_argument("--slow-records", type=int, default=20_000, help="for per_key and the built-in")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--paced-seconds", type=int, default=30)
    parser.add_argument("--side", action="append", choices=SIDES, help="only this one; repeat it for several")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster(Path(folder), quick_start=False, slots=1) as cluster,
    ):
        measure(cluster, args)


if __name__ == "__main__":
    main()

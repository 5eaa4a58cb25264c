"""A month of keys on Flink: `layout="by_time"` on RocksDB with incremental checkpoints, through a kill.

The job is `kafka` at parallelism 1, with 30 days of lateness. A tenth of the records are
retries, and a hundredth of those go back anywhere up to 29 days. Every key must come out once.
"""

import argparse
import contextlib
import random
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import Producer, TopicPartition

from benchmarks.flink import new_topic
from benchmarks.workload import LATENESS_S, PAYLOAD_BYTES
from cluster.jobs import KAFKA_COMMAND, Job
from cluster.servers import Cluster, running_cluster
from cluster.traffic import now_ms, open_consumer

DAY_MS = 86_400_000
RECORD = b'{"id": "%032d", "time": %d, "payload": "' + b"x" * PAYLOAD_BYTES + b'"}'
WARM_UP, KILL_AT = 0.05, 0.95


class Case(NamedTuple):
    keys: int
    span_ms: int


CASES = {
    "month": Case(30_000_000, 30 * DAY_MS),
    "5000/s": Case(10_000_000, 2_000_000),
    "one timestamp": Case(1_000_000, 0),
}


def fill(cluster: Cluster, case: Case) -> str:
    topic, rng, start = new_topic(cluster), random.Random(0), now_ms() - case.span_ms
    settings = {"queue.buffering.max.messages": 10**7, "compression.type": "lz4", "linger.ms": 100}
    producer = Producer({"bootstrap.servers": cluster.kafka.address, **settings})
    furthest = case.keys * 29 * DAY_MS // max(case.span_ms, 1)
    for serial in range(case.keys):
        numbers = [serial]
        if serial % 9 == 8:
            numbers.append(serial - rng.randrange(min(serial, furthest if rng.random() < 0.01 else 500)))
        for number in numbers:
            producer.produce(
                topic, RECORD % (number, start + number * case.span_ms // case.keys), b"%d" % number
            )
        if serial % 100_000 == 0:
            producer.flush()
    producer.flush()
    return topic


class Run(NamedTuple):
    job: Job
    out: Any
    sink: str

    def written(self) -> int:
        """Transactions' markers and aborted records count too."""
        return int(self.out.get_watermark_offsets(TopicPartition(self.sink, 0), timeout=30)[1])

    def reach(self, count: float) -> tuple[float, int]:
        """Waits for this much output, and returns the time and how much there was."""
        self.job.wait_for(f"{count:,.0f} were out", lambda: self.written() >= count, 3600)
        return time.monotonic(), self.written()

    def wait_for_new_output(self, cluster: Cluster) -> None:
        """Until a consumer of committed records gets one that is written after this call."""
        with contextlib.closing(open_consumer(cluster.kafka, [])) as out:
            out.assign([TopicPartition(self.sink, 0, self.written())])
            self.job.wait_for("output flowed again", lambda: out.poll(0.1), 600)

    def rate(self, start: float, end: float) -> float:
        (began, before), (ended, after) = self.reach(start), self.reach(end)
        return (after - before) / (ended - began)


@contextlib.contextmanager
def running(cluster: Cluster, source: str, *flags: str) -> Iterator[Run]:
    sink = new_topic(cluster)
    command = [
        *(*KAFKA_COMMAND, f"--bootstrap-servers={cluster.kafka.address}"),
        *(f"--topic={source}", f"--output-topic={sink}", "--key=id", "--time=time", "--discard=late,invalid"),
        *("--parallelism=1", *flags),
    ]
    with Job(cluster.flink, command) as job, contextlib.closing(open_consumer(cluster.kafka, [sink])) as out:
        yield Run(job, out, sink)


def peak_of_workers(cluster: Cluster) -> int:
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in cluster.flink.python_workers())
    return 1024 * max(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses)


def restore_seconds(job: Job) -> float:
    """The longest that Flink took to bring a task up with its state."""
    paths = (f"/vertices/{vertex['id']}/subtasktimes" for vertex in job.rest()["vertices"])
    stamps = [subtask["timestamps"] for path in paths for subtask in job.rest(path)["subtasks"]]
    return float(max(own["RUNNING"] - own["INITIALIZING"] for own in stamps) / 1000)


def check(run: Run, keys: int) -> None:
    times_out = np.zeros(keys, np.int8)
    while (batch := run.out.consume(100_000, 5)) or not times_out[-1]:
        np.add.at(times_out, [int(record.key()) for record in batch], 1)
    if (times_out != 1).any():
        raise SystemExit(f"{(times_out == 0).sum()} keys were lost, and {(times_out > 1).sum()} doubled")
    if late := sum(run.job.metrics("dedup_transforms_late")):
        raise SystemExit(f"{late} retries were late, not caught")


def measure(cluster: Cluster, name: str, case: Case) -> None:
    source, flink = fill(cluster, case), cluster.flink
    sample = min(case.keys * KILL_AT, 3_000_000)
    with running(cluster, source, f"--allowed-lateness={LATENESS_S}") as run:
        sharded = run.rate(sample / 4, sample)
    with running(cluster, source, "--layout=by_time", "--allowed-lateness=30d", *flink.rocksdb_args) as run:
        job = run.job
        by_time = run.rate(max(WARM_UP * case.keys, sample / 4), KILL_AT * case.keys)
        job.wait_for("a checkpoint", job.checkpoints)
        peak, restored, job.may_fail = peak_of_workers(cluster), job.checkpoints()[-1]["state_size"], True
        killed = time.monotonic()
        flink.kill_task_manager()
        flink.start_task_manager()
        job.wait_for("a restore", lambda: job.rest("/checkpoints")["counts"]["restored"])
        # One more key, in case the job had finished.
        producer = Producer({"bootstrap.servers": cluster.kafka.address})
        producer.produce(source, RECORD % (case.keys, now_ms()), b"%d" % case.keys)
        producer.flush()
        run.wait_for_new_output(cluster)
        outage, restore = time.monotonic() - killed, restore_seconds(job)
        check(run, case.keys + 1)
        job.wait_for_checkpoint()
        last, peak = job.checkpoints()[-1], max(peak, peak_of_workers(cluster))
        slowest = max(checkpoint["end_to_end_duration"] for checkpoint in job.checkpoints()) / 1000
    print(
        f"{name}: {case.keys:,} keys, each out once\n"
        f"  by_time {by_time:,.0f} keys/s, sharded {sharded:,.0f}: {by_time / sharded:.0%}\n"
        f"  the worker's peak: {peak / 1e6:.0f} MB\n"
        f"  state: {last['state_size'] / case.keys:.1f} bytes a key, of which the last checkpoint wrote"
        f" {last['checkpointed_size'] / last['state_size']:.0%}; the slowest took {slowest:.1f} s\n"
        f"  output {outage:.0f} s after a kill of the TaskManager; Flink restored {restored / 1e9:.2f} GB in"
        f" {restore:.1f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="only this one; repeat it for several")
    parser.add_argument("--scale", type=float, default=1, help="a share of each case's keys and time")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster(Path(folder), quick_start=False, slots=1) as cluster,
    ):
        for name in args.case or CASES:
            measure(cluster, name, Case(*(int(size * args.scale) for size in CASES[name])))


if __name__ == "__main__":
    main()

"""How the Kafka job grows with Flink's parallelism, on 16 partitions and two TaskManagers.

Run it with `make bench-scale`. Each side's output is checked. It needs Linux's /proc.
"""

import argparse
import os
import re
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import NamedTuple

from confluent_kafka import TopicPartition

from benchmarks.flink import PACE, append_times, backlog_rate, delays, new_topic, running, send
from benchmarks.lanes_parse import TALLY
from benchmarks.workload import events
from cluster.servers import Cluster, running_cluster
from tests import released

JOB, PARTITIONS = "exactly once", 16


class Backlog(NamedTuple):
    topic: str
    records: int
    ids: set[str]


class Cost(NamedTuple):
    """Microseconds of processor time for a record."""

    workers: list[float]
    flink: float
    kafka: float

    @property
    def total(self) -> float:
        return sum(self.workers) + self.flink + self.kafka


def fill(cluster: Cluster, records: int) -> Backlog:
    topic = new_topic(cluster, partitions=PARTITIONS)
    return Backlog(topic, records, send(cluster, {topic: -1}, events(records)))


def at(parallelism: int, lanes: str = "auto") -> tuple[str, str]:
    return f"--parallelism={parallelism}", f"--lanes={lanes}"


def report(what: str, figure: float, unit: str, least: float = 0, most: float | None = None) -> None:
    target = f"at least {least:g}" if most is None else f"at most {most:g}"
    outcome = "met" if figure >= least and (most is None or figure <= most) else "MISSED"
    print(f"{what:<64}{figure:>7.2f} {unit:<6}{target:<14}{outcome}", flush=True)


def processor_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def cost_of_a_record(cluster: Cluster, backlog: Backlog, parallelism: int) -> Cost:
    """From a fifth of the output to its end, which leaves out the job's start."""
    unique = len(backlog.ids)
    with running(cluster, JOB, backlog.topic, *at(parallelism)) as (job, sink, out):

        def written() -> int:
            return int(out.get_watermark_offsets(TopicPartition(sink, 0), timeout=30)[1])

        job.wait_for("a fifth was out", lambda: written() >= unique / 5)
        groups = [
            cluster.flink.python_workers(),
            cluster.flink.servers(),
            [node.process.pid for node in cluster.kafka.nodes],
        ]
        first, began = written(), time.monotonic()
        before = {pid: processor_seconds(pid) for group in groups for pid in group}
        job.wait_for("all were out", lambda: written() >= unique, 900)
        records = backlog.records * (1 - first / unique)
        workers, flink, kafka = (
            [(processor_seconds(pid) - before[pid]) * 1e6 / records for pid in group] for group in groups
        )
        seconds = time.monotonic() - began
        append_times(job, sink, out, backlog.ids, unique)
        commits = (written() - unique) * (1 - first / unique)  # each leaves a marker
    print(
        f"  parallelism {parallelism}: {records / seconds:,.0f} records and {commits / seconds:.1f}"
        f" transactions a second. A record takes {sum(workers):.1f} µs in {len(workers)} Python processes,"
        f" {sum(flink):.1f} in Flink and {sum(kafka):.1f} in Kafka"
    )
    return Cost(workers, sum(flink), sum(kafka))


def slow_parse(cluster: Cluster, args: argparse.Namespace) -> None:
    backlogs = {parallelism: fill(cluster, args.slow_records * parallelism) for parallelism in (1, 4, 8)}
    parse = "--parse=benchmarks.lanes_parse:waiting"
    one = backlog_rate(cluster, JOB, *backlogs[1], parse, *at(1))
    print(f"  parallelism 1, with a parse that waits 0.5 ms: {one:,.0f} records a second")
    for parallelism, lanes, least in [(4, "auto", 3.2), (8, "auto", 5.5), (4, "1", 3)]:
        rate = backlog_rate(cluster, JOB, *backlogs[parallelism], parse, *at(parallelism, lanes))
        report(f"Parallelism {parallelism} with --lanes {lanes}, against 1", rate / one, "times", least)


def shares(cluster: Cluster, args: argparse.Namespace) -> None:
    backlog, logged = fill(cluster, args.records // 5), len(cluster.flink.worker_log())
    flags, unique = ("--parse=benchmarks.lanes_parse:tallying", *at(4)), len(backlog.ids)
    with running(cluster, JOB, backlog.topic, *flags) as (job, sink, out):
        append_times(job, sink, out, backlog.ids, unique)
        job.wait_for("all were counted", lambda: sum(job.metrics("dedup_transforms_unique")) == unique)
        judged = max(job.metrics("dedup_transforms_unique"))
    parsed = list(Counter(re.findall(rf"{TALLY} (\d+)", cluster.flink.worker_log()[logged:])).values())
    report("The busiest process's share of the records parsed", 100 * max(parsed) / sum(parsed), "%", most=30)
    report("The busiest subtask's share of the records judged", 100 * judged / unique, "%", most=30)


def processor_time(cluster: Cluster, args: argparse.Namespace) -> None:
    backlog = fill(cluster, args.records)
    one, four = (cost_of_a_record(cluster, backlog, parallelism) for parallelism in (1, 4))
    busiest = 100 * max(four.workers) / sum(four.workers)
    report("The busiest process's share of Python's processor time", busiest, "%", most=30)
    report("Processor time for a record, parallelism 4 against 1", four.total / one.total, "times", most=2)


def peers(cluster: Cluster, args: argparse.Namespace) -> None:
    backlog = fill(cluster, args.records)
    release = released.checkout(cluster.flink.folder / "release", "0.2.0")
    sides = {
        "today": lambda: backlog_rate(cluster, JOB, *backlog, *at(1)),
        "release 0.2.0": lambda: backlog_rate(cluster, JOB, *backlog, code=release),
        "Flink SQL": lambda: backlog_rate(cluster, "Flink SQL", *backlog),
    }
    rounds = [[side() for side in sides.values()] for _ in range(3)]
    rates = dict(zip(sides, zip(*rounds, strict=True), strict=True))
    for side, own in rates.items():
        print(f"  {side} at parallelism 1: {', '.join(f'{rate:,.0f}' for rate in own)} records a second")
    for other in list(sides)[1:]:
        report(f"Against {other}", median(rates["today"]) / median(rates[other]), "times", 1)


def delay(cluster: Cluster, args: argparse.Namespace) -> None:
    slowest = delays(cluster, JOB, args.paced_seconds, *at(4), partitions=PARTITIONS)["p99 delay"]
    report(f"From send to output at {PACE:,} a second, 99th percentile", slowest, "s", most=1.5)


# Those that leave Java's compiler no core of its own come last.
MEASURES = {measure.__name__: measure for measure in (shares, peers, processor_time, slow_parse, delay)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_500_000)
    parser.add_argument("--slow-records", type=int, default=40_000, help="a subtask, for the waiting parse")
    parser.add_argument("--paced-seconds", type=int, default=30)
    parser.add_argument("--only", action="append", choices=MEASURES, help="repeat it for several")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_cluster(Path(folder), quick_start=False, slots=4) as cluster,
        cluster.flink.second_task_manager(),
    ):
        backlog_rate(cluster, JOB, *fill(cluster, args.records // 5), *at(4))  # for both TaskManagers' JIT
        for name in args.only or MEASURES:
            MEASURES[name](cluster, args)


if __name__ == "__main__":
    main()

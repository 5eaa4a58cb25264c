"""The audit's speed beside the inline job's, and its memory, on a backlog of the standard workload."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
from confluent_kafka import Producer

from benchmarks.workload import LATENESS_S, events
from cluster.kafka import Kafka
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.settings import ClientSettings


def fill(kafka: Kafka, topic: str, count: int) -> None:
    producer = Producer({"bootstrap.servers": kafka.address, "compression.type": "lz4"})
    for number, event in enumerate(events(count)):
        producer.produce(topic, msgspec.json.encode(event), event["id"], timestamp=event["time"])
        if number % 50_000 == 0:
            producer.flush()
    producer.flush()


def finish(name: str, process: subprocess.Popen, began: float, count: int) -> tuple[float, float]:
    usage = os.wait4(process.pid, 0)[2]
    wall, processor = count / (time.perf_counter() - began), count / (usage.ru_utime + usage.ru_stime)
    peak = usage.ru_maxrss / 1024
    print(f"  {name:6}{wall:9,.0f} a second, {processor:9,.0f} by processor time, {peak:5,.0f} MB")
    return wall, processor


def measure(kafka: Kafka, count: int) -> None:
    """Each from the start of its process to its end."""
    topic = f"events-{count}"
    kafka.create_topics({topic: 1, **{f"{topic}-{name}": 1 for name in ("output", "late", "invalid")}})
    fill(kafka, topic, count)
    flags = [f"--bootstrap-servers={kafka.address}", f"--topic={topic}", f"--group-id={topic}", "--key=id"]
    flags += ["--time=time", f"--allowed-lateness={LATENESS_S}"]
    flags += [f"--{name}-topic={topic}-{name}" for name in ("output", "late", "invalid")]
    program = [sys.executable, "-m", "dedup_transforms"]
    print(f"{count:,} records, at a load of {os.getloadavg()[0]:.1f}:")

    began, job = time.perf_counter(), subprocess.Popen([*program, "kafka", *flags], stderr=subprocess.DEVNULL)
    broker = Broker(ClientSettings(kafka.address))  # which waits for a new broker's coordinator
    while broker.committed(topic, [(topic, 0)]).get((topic, 0), 0) < count:
        if job.poll() is not None:
            sys.exit("The job ended.")
        time.sleep(0.1)
    job.terminate()
    rates = finish("job", job, began, count)

    began, audit = (
        time.perf_counter(),
        subprocess.Popen([*program, "audit", "--json", *flags], stdout=subprocess.PIPE),
    )
    report = json.load(audit.stdout)
    wall, processor = (
        own / jobs for own, jobs in zip(finish("audit", audit, began, count), rates, strict=True)
    )
    if (report["status"], report["records"], report["pending"]) != (0, count, 0):
        sys.exit(f"The audit found: {report}")
    print(
        f"  The audit has {wall:.0%} of the job's speed, and {processor:.0%} by processor time.", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=int, nargs="*", default=[2_000_000, 50_000_000])
    sizes = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        kafka = Kafka(Path(folder))
        try:
            kafka.wait_until_ready()
            for count in sizes:
                measure(kafka, count)
        finally:
            kafka.stop()


if __name__ == "__main__":
    main()

"""The inline job for each way to say the key, beside its last release and its peers: `make bench-kafka`.

Every side reads the same events from a backlog in one partition, exactly once, and its output is checked.
"""

import argparse
import contextlib
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import Consumer, TopicPartition

from benchmarks.kafka_data import fill_topics
from benchmarks.workload import LATENESS_S
from cluster.flink import ROOT
from cluster.jars import CACHE, program_jars
from cluster.kafka import Kafka
from cluster.processes import Process, java
from cluster.registry import Registry
from tests.released import checkout

HERE = Path(__file__).parent
TOP, RELEASE, QUIX = "a top-level key", "release 0.2.0", "Quix Streams"
STREAMS = {"Kafka Streams, in memory": "memory", "Kafka Streams, RocksDB": "rocksdb"}
# Each side's topic, and its flags.
SIDES = {
    TOP: ("json", "--key=id"),
    RELEASE: ("json", "--key=id"),
    "--kafka-key": ("json", "--kafka-key"),
    "a header": ("header", "--key-header=id"),
    "a header, key in the value": ("header", "--key=id"),
    "a nested key": ("nested", "--key=meta.id"),
    "two fields": ("json", "--key=id --key=time"),
    "--compare": ("json", "--key=id --compare=payload"),
    "--keep latest": ("json", "--key=id --keep=latest"),
    "Avro": ("avro", "--key=id --schema-registry={registry}"),
    "Protobuf": ("protobuf", "--key=id --schema-registry={registry}"),
    "--content": ("json", "--content"),
    **dict.fromkeys(STREAMS, ("json", "")),
    QUIX: ("short", ""),
}
CHECKING = {"group.id": "unused", "enable.auto.commit": False, "fetch.queue.backoff.ms": 10}
QUIX_RELEASE = "quixstreams==3.28.1"


class Result(NamedTuple):
    rate: float
    processor_rate: float
    """Records for each second of the job's own processor time, which other work on the machine moves less."""
    peak_mb: float


def quix_python() -> Path:
    """In an environment of its own, since it pins another confluent-kafka."""
    folder = CACHE / QUIX_RELEASE.replace("==", "-")
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", QUIX_RELEASE], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def start(side: str, kafka: Kafka, registry: Registry, sink: str, folder: Path) -> Process:
    source, flags = SIDES[side]
    code = checkout(folder / "release", "0.2.0") if side == RELEASE else ROOT
    command: Sequence[str | Path]
    if side in STREAMS:
        jvm = java(program_jars(HERE / "kafka-streams-pom.xml", HERE / "StreamsDedup.java"), "2g", False)
        command = [*jvm, "StreamsDedup", kafka.address, source, sink, folder, str(LATENESS_S), STREAMS[side]]
    elif side == QUIX:
        command = [quix_python(), "-m", "benchmarks.kafka_quix", kafka.address, source, sink, folder]
    else:
        command = [
            *(sys.executable, "-m", "dedup_transforms", "kafka", "--runner=inline", "--time=time"),
            *(f"--bootstrap-servers={kafka.address}", f"--topic={source}", f"--output-topic={sink}"),
            *(f"--allowed-lateness={LATENESS_S}", "--discard=late,invalid,conflicts"),
            *flags.format(registry=registry.url).split(),
        ]
    return Process(command, folder / "job.log", cwd=code, env={**os.environ, "PYTHONPATH": str(code)})


def processor_seconds(job: Process) -> float:
    user, system = Path(f"/proc/{job.pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(side: str, kafka: Kafka, registry: Registry, count: int, ids: set[bytes]) -> Result:
    """From a fifth of the output to its end, which leaves out the start and most of Java's warm-up."""
    sink = f"out-{uuid.uuid4().hex[:8]}"
    kafka.create_topics({sink: 1})
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        out = stack.enter_context(
            contextlib.closing(Consumer({"bootstrap.servers": kafka.address, **CHECKING}))
        )
        stack.callback((job := start(side, kafka, registry, sink, folder)).stop)

        def reach(wanted: int) -> tuple[int, float, float]:
            while (end := out.get_watermark_offsets(TopicPartition(sink, 0), 60)[1]) < wanted:
                if job.exit_code is not None:
                    sys.exit(f"{side} ended:\n{job.output()[-3000:]}")
                time.sleep(0.03)
            return end, time.perf_counter(), processor_seconds(job)

        written, seconds, used = (b - a for a, b in zip(reach(len(ids) // 5), reach(len(ids)), strict=True))
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())[0]
        out.assign([TopicPartition(sink, 0, 0)])
        keys: list[bytes] = []
        while (some := out.consume(500, 0.5)) or (len(keys) < len(ids) and job.exit_code is None):
            keys += [record.key() for record in some]
    if len(keys) != len(ids) or set(keys) != ids:
        sys.exit(f"{side} did not write one record for each id")
    kafka.delete_topic(sink)
    read = written * count / len(ids)
    return Result(read / seconds, read / used, int(peak) / 1024)


def report(results: dict[str, list[Result]]) -> None:
    medians = {side: Result(*map(statistics.median, zip(*own, strict=True))) for side, own in results.items()}
    print("\n| Side | Records a second | Of the first | By processor time | Peak memory |")
    print("|---|--:|--:|--:|--:|")
    for side, own in medians.items():
        rate = f"{round(own.rate, -3):,.0f}"
        spread = " to ".join(f"{round(pick(results[side]).rate, -3):,.0f}" for pick in (min, max))
        wall, processor, _ = (a / b for a, b in zip(own, medians[TOP], strict=True))
        print(f"| {side} | {rate} ({spread}) | {wall:.0%} | {processor:.0%} | {own.peak_mb:,.0f} MB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=SIDES, help=f"beside {TOP}; as --only=SIDE")
    parser.add_argument("--records", type=int, default=1_000_000, help=f"{QUIX} gets a fifth")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    results: dict[str, list[Result]] = {side: [] for side in (TOP, *(args.only or SIDES))}
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Registry()) as registry:
        kafka = Kafka(Path(folder))
        try:
            kafka.wait_until_ready()
            topics = fill_topics(kafka, registry, {SIDES[side][0] for side in results}, args.records)
            for _, side in itertools.product(range(args.runs), results):
                results[side].append(found := measure(side, kafka, registry, *topics[SIDES[side][0]]))
                rates = f"{found.rate:,.0f} a second, {found.processor_rate:,.0f} by processor time"
                print(f"{side}: {rates}, at a load of {os.getloadavg()[0]:.1f}", flush=True)
        finally:
            kafka.stop()
    report(results)


if __name__ == "__main__":
    main()

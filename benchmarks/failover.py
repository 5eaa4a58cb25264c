"""How soon output resumes when the active one of two inline replicas is ended, killed or frozen.

The job has its default settings. A time runs from the signal until a consumer has the standby's first record.
"""

import argparse
import contextlib
import itertools
import signal
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import OFFSET_END, Producer, TopicPartition

from cluster.flink import ROOT
from cluster.kafka import Kafka
from cluster.processes import Process
from cluster.traffic import open_consumer

SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP)


def measure(kafka: Kafka, folder: Path, stack: contextlib.ExitStack, args: argparse.Namespace) -> None:
    kafka.create_topics({"in": 1, "out": 1})
    producer = Producer({"bootstrap.servers": kafka.address, "queue.buffering.max.messages": 2**31 - 1})
    command = [sys.executable, "-m", "dedup_transforms", "kafka", f"--bootstrap-servers={kafka.address}"]
    command += [
        "--topic=in",
        "--output-topic=out",
        "--key=id",
        "--allowed-lateness=1d",
        "--discard=late,invalid",
    ]
    ids, arrivals, done = itertools.count(), list[float](), threading.Event()

    def start() -> Process:
        process = Process(command, folder / f"{time.monotonic_ns()}.log", cwd=ROOT)
        stack.callback(process.stop)
        return process

    def send(count: int) -> None:
        for number in itertools.islice(ids, count):
            producer.produce("in", b'{"id": %d}' % number)
        producer.flush()

    def pace() -> None:
        with contextlib.closing(open_consumer(kafka, [])) as out:
            out.assign([TopicPartition("out", 0, OFFSET_END)])
            while not done.is_set():
                send(20)
                if out.consume(50_000, 0.02):
                    arrivals.append(time.monotonic())

    def wait_to_say(process: Process, words: str, times: int = 1) -> None:
        process.wait_for(words, lambda: process.output().count(words) >= times, 900)

    active = start()
    for first in range(0, args.keys, 100_000):
        send(min(args.keys - first, 100_000))
    wait_to_say(active, f"{args.keys:,} keys held")
    pacing = stack.enter_context(ThreadPoolExecutor(1)).submit(pace)
    stack.callback(done.set)
    seconds: dict[signal.Signals, list[float]] = {how: [] for how in SIGNALS}
    for _, how in itertools.product(range(args.runs), SIGNALS):
        wait_to_say(standby := start(), "Standing by")
        time.sleep(2)
        began = time.monotonic()
        active.send_signal(how)
        wait_to_say(standby, "Started, with")
        started = time.monotonic()
        standby.wait_for("output", lambda since=started: pacing.done() or arrivals[-1] > since + 1)
        # The active one may commit once more, so the standby's first record ends the longest silence.
        silences = itertools.pairwise([began, *(at for at in arrivals if at > began)])
        seconds[how].append(max(silences, key=lambda pair: pair[1] - pair[0])[1] - began)
        held = standby.output().partition("Started, with ")[2].split()[0]
        print(f"{how.name}: {seconds[how][-1]:.1f} s, with {held} keys", file=sys.stderr, flush=True)
        active.stop()
        active = standby
    done.set()
    pacing.result()
    for how, found in seconds.items():
        print(f"{how.name:<8}{statistics.median(found):5.1f} s ({min(found):.1f} to {max(found):.1f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=5_000_000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        kafka = Kafka(Path(folder))
        stack.callback(kafka.stop)
        kafka.wait_until_ready()
        measure(kafka, Path(folder), stack, args)


if __name__ == "__main__":
    main()

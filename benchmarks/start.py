"""How long the inline job takes to start with many keys, against release 0.2.0, which reads its output back.

A time runs from the start of the process until it says that it has started.
"""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from confluent_kafka import Producer

from benchmarks.measure import compare
from benchmarks.workload import PAYLOAD_BYTES, START_MS
from cluster.flink import ROOT
from cluster.kafka import Kafka
from cluster.processes import Process
from tests.released import checkout, program_in


def fill(kafka: Kafka, keys: int) -> None:
    producer = Producer({"bootstrap.servers": kafka.address, "compression.type": "lz4"})
    for number in range(keys):
        text = os.urandom(18 + PAYLOAD_BYTES // 2).hex().encode()
        producer.produce(
            "in", b'{"id":"%b","time":%d,"payload":"%b"}' % (text[:36], START_MS + number, text[36:])
        )
        if number % 50_000 == 0:
            producer.flush()
    producer.flush()


def run_until(words: str, kafka: Kafka, folder: Path, code: Path, output: str) -> float:
    command = [sys.executable, *program_in(code), "kafka", f"--bootstrap-servers={kafka.address}"]
    command += ["--runner=inline", "--topic=in", f"--output-topic={output}", "--discard=late,invalid"]
    command += ["--key=id", "--time=time", "--allowed-lateness=1d"]
    # An installed package has its bytecode, which the run that filled the topics leaves here.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    began, job = time.monotonic(), Process(command, folder / f"{time.monotonic_ns()}.log", env=env)
    try:
        while words not in job.output():  # `wait_for` looks too seldom to time with
            if job.exit_code is not None:
                sys.exit(job.output())
            time.sleep(0.02)
        seconds = time.monotonic() - began
        job.send_signal(signal.SIGTERM)
        job.wait_for("it ended", lambda: "The job has ended" in job.output())
    finally:
        job.stop()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=5_000_000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        kafka = Kafka(folder := Path(name))
        stack.callback(kafka.stop)
        kafka.wait_until_ready()
        codes = {"today": ROOT, "0.2.0": checkout(folder / "release", "0.2.0")}
        kafka.create_topics(dict.fromkeys(["in", *codes], 1))
        fill(kafka, args.keys)
        for side, code in codes.items():
            run_until(f"{args.keys:,} unique", kafka, folder, code, side)

        def start(side: str) -> float:
            return float(
                args.keys / run_until(f"Started, with {args.keys:,}", kafka, folder, codes[side], side)
            )

        sides = {side: lambda side=side: start(side) for side in codes}
        compare(f"A start with {args.keys:,} keys", sides, ["0.2.0"], args.runs)


if __name__ == "__main__":
    main()

"""A dry run, a job that is killed, its standby, a recovery and an audit, on a broker of its own."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from cluster.demo import main
from cluster.kafka import Kafka
from cluster.processes import ClusterError, Process
from cluster.traffic import Message, Traffic, new_event, now_ms

PROGRAM = (sys.executable, "-m", "dedup_transforms")


def tell(words: str) -> None:
    print(f"\n== {words}", flush=True)


def demo(folder: Path) -> None:
    def run(*words: str) -> None:
        print("$ dedup-transforms", *words, "--config job.toml", flush=True)
        if subprocess.run([*PROGRAM, *words, f"--config={config}"], stderr=subprocess.STDOUT).returncode:
            raise ClusterError(f"{words[0]} failed")

    def replica(name: str, awaited: str) -> Process:
        process = Process([*PROGRAM, "kafka", f"--config={config}"], folder / f"{name}.log")
        stack.callback(process.stop)
        process.wait_for(awaited, lambda: awaited in process.output())
        print(f"{name}: {process.output().splitlines()[-1]}", flush=True)
        return process

    print("Starting Kafka...", flush=True)
    with contextlib.ExitStack() as stack:
        stack.callback((kafka := Kafka(folder)).stop)
        kafka.wait_until_ready()
        traffic = stack.enter_context(contextlib.closing(Traffic(kafka)))
        flags = [*traffic.flags(), "--key=event_id", "--time=created_at", "--allowed-lateness=1m"]
        settings = (flag.removeprefix("--").split("=") for flag in flags)
        (config := folder / "job.toml").write_text("".join(f"{a} = {json.dumps(b)}\n" for a, b in settings))
        print(f"job.toml:\n{config.read_text()}", end="")

        tell("A topic with five minutes of payments, some retries and a bad record. What does it need?")
        history = [new_event(age=300 - number / 10) for number in range(3000)]
        for number in range(300, 3000, 10):
            history[number] = history[number - 205]._replace(timestamp=history[number].timestamp)
        traffic.send(history)
        traffic.send([Message(None, b"not JSON", now_ms())], valid=False)
        run("kafka", "--dry-run")

        tell("Two replicas start. Under load, the active one gets kill -9.")
        first, second = replica("first", "Started, with"), replica("second", "Standing by, with")
        with traffic.load(per_second=500):
            first.wait_for("it emitted", lambda: len(traffic.received()) > len(history) + 500)
            first.stop()
            second.wait_for("it took over", lambda: "Started, with" in second.output())
        print("second:", next(line for line in second.output().splitlines() if "Started, with" in line))
        second.wait_for("all came out", traffic.has_come_out)

        tell("30 records come minutes late: 20 retries, and 10 payments that were never seen.")
        missed = [new_event(age=240) for _ in range(10)]
        traffic.send([*history[:20], *missed])
        second.wait_for("they came out", traffic.has_come_out)
        run("recover")

        tell("Where did one of those payments go, and was anything lost or doubled?")
        run("audit", "--trace", (missed[0].key or b"").decode())
        run("audit")


if __name__ == "__main__":
    sys.exit(main(demo))

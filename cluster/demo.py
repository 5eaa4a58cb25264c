"""Runs `dedup-transforms kafka` on a cluster of its own, and prints what came out."""

import contextlib
import shlex
import sys
import tempfile
from collections import Counter
from pathlib import Path

from cluster.jobs import KAFKA_COMMAND, Job
from cluster.processes import ClusterError
from cluster.servers import running_cluster
from cluster.traffic import Message, Traffic, new_event, now_ms


def demo(folder: Path) -> None:
    print("Starting Kafka, a JobManager, a TaskManager and the job server...", flush=True)
    with running_cluster(folder) as (kafka, flink), contextlib.closing(Traffic(kafka)) as traffic:
        flags = [*traffic.flags(), "--key=event_id", "--time=created_at", "--allowed-lateness=1m"]
        print(f"Flink's dashboard is at http://{flink.address}", flush=True)
        print("Submitting: dedup-transforms kafka", shlex.join(flags), flush=True)
        with Job(flink, [*KAFKA_COMMAND, *flags, "--parallelism=2"]) as job:
            events = [new_event() for _ in range(1000)]
            traffic.send(events + events[::5])
            job.wait_for("the events came out", traffic.has_come_out)
            job.wait_for("the job knew the watermark", job.knows_watermark)
            traffic.send([new_event(age=3600) for _ in range(30)])
            traffic.send(
                [Message(None, b"not JSON", now_ms()), Message(b"gone", None, now_ms())], valid=False
            )
            job.wait_for("the rest came out", traffic.has_come_out)
        print("\nSent 1,000 events, 200 retries, 30 events from an hour ago and 2 bad records.")
        counts = Counter(record.output for record in traffic.received())
        for output in ("unique", "duplicates", "late", "invalid"):
            print(f"{output:<11}{counts[output]:>6,}")


def main() -> int:
    try:
        with tempfile.TemporaryDirectory(prefix="dedup-demo-") as folder:
            demo(Path(folder))
    except ClusterError as error:
        print(f"The demo failed: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. All that the demo started is stopped.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())

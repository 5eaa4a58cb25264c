"""Runs `dedup-transforms kafka` on a cluster of its own, and prints what came out."""

import contextlib
import shlex
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from cluster.jobs import KAFKA_COMMAND, Job
from cluster.processes import ClusterError
from cluster.servers import running_cluster
from cluster.traffic import Message, Traffic, new_event, now_ms


def demo(folder: Path) -> None:
    print("Starting Kafka, a JobManager, a TaskManager and the job server...", flush=True)
    with running_cluster(folder) as (kafka, flink), contextlib.closing(Traffic(kafka)) as traffic:
        flags = [*traffic.flags(), "--key=event_id", "--time=created_at", "--allowed-lateness=10m"]
        print(f"Flink's dashboard is at http://{flink.address}", flush=True)
        print("Submitting: dedup-transforms kafka", shlex.join(flags), flush=True)
        with Job(flink, [*KAFKA_COMMAND, *flags, "--parallelism=2"]) as job:
            events = [new_event() for _ in range(1000)]
            traffic.send(events + events[::5])
            job.wait_for("the events came out", traffic.has_come_out)
            job.wait_for("the job knew the watermark", lambda: job.knows_watermark(within=600))
            traffic.send([new_event(age=3600) for _ in range(30)])
            traffic.send(
                [Message(None, b"not JSON", now_ms()), Message(b"gone", None, now_ms())], valid=False
            )
            job.wait_for("the rest came out", traffic.has_come_out)
        print("\nSent 1,000 events, 200 retries, 30 events from an hour ago and 2 bad records.")
        counts = Counter(record.output for record in traffic.received())
        for output in ("unique", "duplicates", "late", "invalid"):
            print(f"{output:<11}{counts[output]:>6,}")


def main(show: Callable[[Path], None] = demo) -> int:
    folder = Path(tempfile.mkdtemp(prefix="dedup-demo-"))
    status = 0
    try:
        show(folder)
    except KeyboardInterrupt:
        print("Interrupted. All that the demo started is stopped.", file=sys.stderr)
        status = 130
    except Exception as error:
        cause = error if isinstance(error, ClusterError) else traceback.format_exc()
        print(f"The demo failed: {cause}\nIts logs are kept in {folder}", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return status


if __name__ == "__main__":
    sys.exit(main())

"""Kafka and Flink together."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cluster.flink import Flink
from cluster.kafka import Kafka


class Cluster(NamedTuple):
    kafka: Kafka
    flink: Flink


@contextlib.contextmanager
def running_cluster(folder: Path, quick_start: bool = True, slots: int = 8) -> Iterator[Cluster]:
    """Start the servers, with their data and logs in `folder`. The variable FLINK picks Flink's version."""
    with contextlib.ExitStack() as stack:
        # The servers are in process groups of their own, so only unwinding stops them.
        for ending in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, ending, signal.signal(ending, signal.default_int_handler))
        flink = Flink(folder, os.environ.get("FLINK") or "1.20", quick_start, slots)
        stack.callback(flink.stop)
        flink.start()
        kafka = Kafka(folder)
        stack.callback(kafka.stop)
        kafka.wait_until_ready()
        flink.wait_until_ready()
        yield Cluster(kafka, flink)

"""What the DoFns share: their wiring, and the parts that they keep in this process's memory."""

import threading
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

import apache_beam as beam
import numpy as np
from apache_beam.utils import windowed_value

from dedup_transforms.beam.runtime.internals import GLOBAL_ONCE
from dedup_transforms.core.micros import LATEST, NEVER
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.client.settings import ClientSettings
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol.reading import Batch
from dedup_transforms.kafka.runner.committer import Committer
from dedup_transforms.kafka.runner.messages import Topology

Part = TypeVar("Part")

BATCHES_IN_A_CALL: Final = 4
"""Flink holds them all in its heap, and takes no checkpoint, until the call ends."""
SECONDS_IN_A_CALL: Final = 1
"""After so long it starts no further batch, nor step of an opening."""


@dataclass(frozen=True)
class Wiring:
    """It is known only once the whole pipeline is built."""

    client: ClientSettings
    topology: Topology
    is_on_flink: bool

    @property
    def job(self) -> str:
        return self.topology.plan.job

    def for_a_part(self) -> tuple[Broker, Topology]:
        """Parts run on several threads, so each gets a table's connection of its own."""
        return Broker(self.client), deepcopy(self.topology)


class WiredFn(beam.DoFn):
    wiring: Wiring | None = None

    def wired(self) -> Wiring:
        if self.wiring is None:
            raise JobError("this runner can't run ReadKafka: use Flink, or Prism for a trial")
        return self.wiring


class Parts(Generic[Part]):
    """One for each job and key. Runners copy a DoFn at will, and connections must outlive the copies."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, int], tuple[str, Part]] = {}
        self._ended: set[tuple[str, int]] = set()
        self._lock = threading.Lock()

    def find(self, job: str, key: int, attempt: str) -> Part | None:
        known = self._parts.get((job, key))
        return known[1] if known and known[0] == attempt else None

    def get(self, job: str, key: int, attempt: str, make: Callable[[], Part]) -> Part:
        """An earlier attempt's is dropped and not closed, since its thread may still be in it."""
        if (part := self.find(job, key, attempt)) is None:
            part = make()
            with self._lock:
                if (attempt, key) in self._ended:
                    raise Interrupted("the runner has restarted this step")
                if known := self._parts.get((job, key)):
                    self._ended.add((known[0], key))
                self._parts[job, key] = attempt, part
        return part


COMMITTERS: Final = Parts[Committer]()


def element_stamps(batch: Batch, otherwise: int) -> list[int]:
    """The event times, since they are what the watermark follows."""
    times = batch.times()
    stamps: list[int] = np.where(times == NEVER, otherwise, np.minimum(times, LATEST)).tolist()
    return stamps


def tagged(tag: str, value: Any, stamp: int) -> Any:
    return beam.pvalue.TaggedOutput(tag, windowed_value.create(value, stamp, GLOBAL_ONCE))

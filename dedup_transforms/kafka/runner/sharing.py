"""A reader on a runner: it gives each lane its share of every batch, an empty share too."""

from collections.abc import Callable, Iterator
from typing import Final

import numpy as np

from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.rules.ledger import rows_to_bytes
from dedup_transforms.core.shard.messages import pick
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import Position
from dedup_transforms.kafka.protocol.reader import Reader
from dedup_transforms.kafka.protocol.reading import Batch
from dedup_transforms.kafka.runner import names
from dedup_transforms.kafka.runner.messages import PendingBatch, Sent, Share, Topology

_READ_SECONDS: Final = 0.05
FULL_BATCH: Final = 500


def is_full(batch: Batch | None) -> bool:
    """Whether more is likely to be waiting."""
    return batch is not None and len(batch.records) >= FULL_BATCH


class SharingReader:
    """`plan` is the topology's, reading records as the stored marks need."""

    def __init__(
        self,
        broker: Broker,
        topology: Topology,
        plan: Plan,
        attempt: str,
        number: int,
        start: Position,
        clock: Callable[[], int],
    ) -> None:
        self.reader = Reader(broker, plan, start, clock, number=number, count=len(topology.reader_keys) or 1)
        self.given = 0
        self._topology, self._attempt, self._number = topology, attempt, number

    def read(self, tick: int = 0) -> tuple[Batch | None, list[Sent]]:
        if (found := self.reader.read(_READ_SECONDS)) is None:
            return None, []
        self.given += 1
        return found[0], list(self._share(*found, tick)) if self._topology.shards else []

    def _share(self, whole: Batch, reading: Reading, tick: int) -> Iterator[Sent]:
        topology, batch_id = self._topology, (self._number, self.given)
        routing, needs_keys = topology.plan.routing, topology.sends_keys and not topology.plan.target
        owners = np.arange(len(whole.records)) % routing.lanes  # for those that have no key
        owners[reading.valid] = routing.lanes_of(reading.rows)
        for lane, key in enumerate(topology.lane_keys):
            batch, rows, valid, versions = whole, reading.rows, reading.valid, list(reading.versions)
            if routing.lanes > 1:
                is_own = owners == lane
                own = np.flatnonzero(is_own[valid])
                batch, rows, versions = whole.share(is_own), rows[own], pick(versions, own)
                valid = is_own.cumsum()[valid[own]] - 1
            for span in batch.spans:
                span.tick = tick
            # Only a job with no changelog, which has one lane, needs the last three.
            keys, rounded = reading.keys if needs_keys else [], dict(reading.rounded)
            earlier = {} if topology.plan.target else dict(reading.earlier)
            positions = valid.astype("<i4").tobytes()
            share = Share(
                self._attempt,
                batch_id,
                batch.spans,
                rows_to_bytes(rows),
                positions,
                keys,
                versions,
                earlier,
                rounded,
            )
            yield Sent(names.PENDING, key, PendingBatch(self._attempt, batch_id, batch))
            yield Sent(names.SHARES, key, share)

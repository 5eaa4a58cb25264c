"""What travels from the reader to the shards and the desk. Only keys and times go through the shards."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

import msgspec
import numpy as np

from dedup_transforms.core.records.columns import Reading
from dedup_transforms.core.rules.ledger import rows_to_bytes
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.shard.ladder import START_OF_TIME
from dedup_transforms.core.shard.messages import Judged, Pack, encode, pick, split_into_packs
from dedup_transforms.kafka.batch import Batch
from dedup_transforms.kafka.progress import Serial
from dedup_transforms.kafka.recovery import Seeds


class Parcel(msgspec.Struct, tag=True):
    """A batch on its way to the desk."""

    session: str
    sequence: int
    batch: Batch
    serial: Serial | None = None
    """Its place in the progress topic, if it is to be written."""
    verdicts: bytes | None = None
    """Those that were committed before a restore, if it is read again only for further steps."""


class Ticket(msgspec.Struct, tag=True):
    """It goes through a shard in place of some records of a parcel, and gets their verdicts."""

    session: str
    sequence: int
    positions: bytes
    verdicts: bytes = b""
    renewals: bytes = b""
    """Encoded, where the latest version is kept."""
    held_times: list[int] = []


class Stub(msgspec.Struct, tag=True):
    """It goes in place of a parcel that was handed to a desk in the reader's own process."""

    session: str
    sequence: int


decode_desk_message: Final = msgspec.msgpack.Decoder(Parcel | Ticket | Stub).decode
_decode_ticket: Final = msgspec.msgpack.Decoder(Ticket).decode


def to_desk(judged: Judged) -> tuple[int, bytes]:
    verdicts, items, held_times, changes = judged
    tickets = [_decode_ticket(ticket) for ticket, _, _ in items]
    positions = b"".join(ticket.positions for ticket in tickets)
    return 0, encode(
        Ticket(tickets[0].session, tickets[0].sequence, positions, verdicts, changes, held_times or [])
    )


@dataclass(frozen=True)
class Shards:
    """Each method gives `(shard, encoded pack)` pairs."""

    count: int = 0
    need_keys: bool = False
    rules: Rules = field(default_factory=Rules)

    def greet(self) -> list[tuple[int, bytes]]:
        return [(shard, encode(Pack())) for shard in range(self.count)]

    def seed(self, seeds: Seeds) -> Iterator[tuple[int, bytes]]:
        """Every shard gets the floor."""
        parts = split_into_packs(seeds.rows, self.count, self.rules)
        idle = set(range(self.count)) - {shard for shard, _ in parts}
        for shard, chosen in [*parts, *((shard, np.empty(0, np.intp)) for shard in idle)]:
            keys = [seeds.keys[at] for at in chosen.tolist()] if self.need_keys else []
            rows, versions = rows_to_bytes(seeds.rows[chosen]), pick(seeds.versions, chosen)
            yield shard, encode(Pack(rows, keys=keys, seed_floor=seeds.floor, versions=versions))

    def judge(self, parcel: Parcel, reading: Reading, before: int) -> Iterator[tuple[int, bytes]]:
        watermark = max(parcel.batch.position.watermark, START_OF_TIME)  # where a new shard will look first
        for shard, chosen in split_into_packs(reading.rows, self.count, self.rules):
            positions = reading.valid[chosen].astype(np.int32)
            # Records that go on to their own keys must travel apart.
            groups = positions.reshape(-1, 1) if self.need_keys else [positions]
            tickets = [encode(Ticket(parcel.session, parcel.sequence, own.tobytes())) for own in groups]
            keys = [reading.keys[at] for at in chosen.tolist()] if self.need_keys else []
            items = [(ticket, watermark, b"") for ticket in tickets]
            rows = rows_to_bytes(reading.rows.take(chosen, axis=0))
            yield (
                shard,
                encode(Pack(rows, items, keys, versions=pick(reading.versions, chosen), watermark=before)),
            )

"""What travels between the steps. Only keys and times go through the sequencers and the shards.

                    Prepare                  packs          ShardVerdicts
    coordinator ─────────────▶ sequencer ─────────▶ shards ──────────────▶ committer ──▶ outputs,
         │ Tick                 ▲     └──────────────── Order ───────────────▲  ▲       further steps
         ▼                Share │                                               │
      readers ──────────────────┴──────────────── PendingBatch ─────────────────┘

There is a sequencer and a committer for each lane. A message names its *attempt*: one run of the job, from a
start or a restore to its first failure. Each part lives in memory for one attempt.
"""

from dataclasses import dataclass
from typing import Final, NamedTuple

import msgspec

from dedup_transforms.core.shard.messages import Judged, encode
from dedup_transforms.kafka.protocol.entry import Entry, Generation
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import Place, Span
from dedup_transforms.kafka.protocol.reading import Batch

BatchId = tuple[int, int]
"""A reader, and how many batches it has given."""


@dataclass(frozen=True)
class Topology:
    plan: Plan
    shards: int = 0
    """There are none if the reader feeds no transform of ours."""
    sends_keys: bool = False
    wanted: frozenset[str] = frozenset()
    """The outputs that further steps read."""
    reader_keys: tuple[int, ...] = ()
    """The runner places a step by its key. With none, the coordinator is the only reader."""
    lane_keys: tuple[int, ...] = (0,)


class Prepare(msgspec.Struct, tag=True):
    """Each one has a lane take a step towards being ready."""

    attempt: str
    opening: Entry | None
    start: list[Place]
    watermark: int
    held: int
    greets: bool


class Tick(msgspec.Struct):
    """Each one lets a reader read a little."""

    attempt: str
    number: int
    generation: Generation
    start: list[Place]


class Share(msgspec.Struct, tag=True):
    """The `Reading` of a lane's share of a batch."""

    attempt: str
    batch: BatchId
    spans: list[Span]
    rows: bytes
    valid: bytes
    keys: list[bytes]
    versions: list[bytes]
    earlier: dict[int, int]
    rounded: dict[int, int]


class PendingBatch(msgspec.Struct, tag=True):
    attempt: str
    id: BatchId
    batch: Batch | None
    """None if it was handed to a committer in the reader's own process."""


class Order(msgspec.Struct, tag=True):
    """A batch's turn in its lane. The first has no batch, and says that the lane is ready."""

    attempt: str
    sequence: int
    batch: BatchId | None
    watermark: int
    horizon: int
    earlier: bytes = b""
    judged: int = 0
    """How many of its records the shards will give verdicts for."""
    opening: Entry | None = None


class ShardVerdicts(msgspec.Struct, tag=True):
    """It goes through a shard in place of some records of a batch, and gets their verdicts."""

    attempt: str
    lane_key: int
    sequence: int
    positions: bytes
    verdicts: bytes = b""
    changes: bytes = b""
    held_times: list[int] | None = None


class Sent(NamedTuple):
    tag: str
    key: int
    message: msgspec.Struct


decode_tick: Final = msgspec.msgpack.Decoder(Tick).decode
decode_for_sequencer: Final = msgspec.msgpack.Decoder(Prepare | Share).decode
decode_for_committer: Final = msgspec.msgpack.Decoder(PendingBatch | Order | ShardVerdicts).decode
_decode_verdicts: Final = msgspec.msgpack.Decoder(ShardVerdicts).decode


def to_committer(judged: Judged) -> tuple[int, bytes]:
    verdicts, items, held_times, changes = judged
    first, *others = (_decode_verdicts(item) for item, _, _ in items)
    first.positions = b"".join([first.positions, *(other.positions for other in others)])
    first.verdicts, first.changes, first.held_times = verdicts, changes, held_times
    return first.lane_key, encode(first)

"""What travels between the steps. Beam's cost is per element, so records travel in packs."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.ledger import split_by_shard
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.rules.table import TIME, Rows

Item = tuple[bytes, int, bytes]
"""An encoded element, its timestamp in microseconds, and its encoded windows (empty for the global one)."""

Judged = tuple[bytes, list[Item], list[int] | None, bytes]
"""A verdict for each record, the items that hold those records, and what `Reports` asks for."""


FINGERPRINTED: Final = b"\xff"
"""It starts a fingerprint that stands in for an encoded key, which never starts so."""


class Reports(NamedTuple):
    """What is sent on besides the verdicts."""

    held_times: bool = False
    """For each record, the time that was held for its key if it is a repeat."""
    changes: bool = False
    """The ledger's, for a changelog."""


class Pack(msgspec.Struct, omit_defaults=True):
    """Records for one shard; with none, its greeting. Packs are stored: see docs/internals/formats.md."""

    rows: bytes = b""
    items: list[Item] = []
    keys: list[bytes] = []
    """Encoded keys, where a fingerprint is not enough."""
    seed_floor: int | None = None
    """With it, the rows are seeds: records that were judged elsewhere, down to this floor."""
    seed_total: int | None = None
    """The bytes of the rows of all the shard's seeds. One pack says so, and need not be the last."""
    versions: list[bytes] = []
    """Encoded versions, where the latest is kept."""
    watermark: int = NEVER
    """A source that makes the packs itself says how far it had come, and they are judged by at least that."""
    earlier_times: list[int] = []
    """For older state: the rows' times, if a local time in a repeated hour is its earlier instant."""
    rounded_times: list[int] = []
    """Likewise for state that also rounds numbers. All are NEVER if it would misread more than times."""


class KeyPack(msgspec.Struct, array_like=True):
    """The records of one key that a gate let through, and the horizon that it judged them by.

    With no records it unpins the key, if that horizon, which is then the floor, has reached its pin. Marks
    with no items are seeds.
    """

    horizon: int
    marks: list[tuple[int, int]]
    items: list[Item]
    pinned_until: int = NEVER


class BucketPack(msgspec.Struct, array_like=True):
    """Records of one bucket, and the horizon to judge them by. Rows with no items are seeds."""

    horizon: int
    rows: bytes
    items: list[Item]
    drop_at: int | None = None
    """With it, the floor has passed the bucket, and this is the time for its timer."""


def split_into_packs(rows: Rows, shards: int, rules: Rules) -> list[tuple[int, NDArray[np.intp]]]:
    """As `split_by_shard`, but where keys are kept by time, each part is of one bucket too."""
    by_shard = split_by_shard(rows, shards)
    if not rules.bucket:
        return by_shard
    buckets, parts = rows[:, TIME] // rules.bucket, []
    for shard, positions in by_shard:
        in_order = positions[buckets[positions].argsort(kind="stable")]
        parts += [(shard, own) for own in np.split(in_order, np.flatnonzero(np.diff(buckets[in_order])) + 1)]
    return parts


def pick(column: Sequence[bytes], rows: NDArray[np.intp]) -> list[bytes]:
    """These rows' keys or versions, if there are any."""
    return [column[row] for row in rows.tolist()] if column else []


encode: Final = msgspec.msgpack.encode
decode_pack: Final = msgspec.msgpack.Decoder(Pack).decode
decode_key_pack: Final = msgspec.msgpack.Decoder(KeyPack).decode
decode_bucket_pack: Final = msgspec.msgpack.Decoder(BucketPack).decode

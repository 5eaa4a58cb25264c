"""Packs that serve a shard of any edition (records/older.py).

The step that reads records has no state, so it can't know which edition wrote a restored shard. Where the
readings differ, which is rare, a pack carries each of them, and the shard takes its own.
"""

from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.older import Edition
from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.records.versions import time_versions
from dedup_transforms.core.rules.ledger import rows_from_bytes, rows_to_bytes
from dedup_transforms.core.rules.rules import BUCKET, LATE, Rules
from dedup_transforms.core.rules.table import DIGEST, TIME
from dedup_transforms.core.settings import BY_EVENT_TIME
from dedup_transforms.core.shard.effects import Emit, Warn
from dedup_transforms.core.shard.messages import Item, Pack, pick, split_into_packs
from dedup_transforms.core.shard.state import StepContext

_ROUNDED: Final = (
    "The saved state is from a release that rounded JSON numbers to floats. A record with a number that it"
    " would take for another goes to the late output. To have such numbers read exactly, start without the"
    " saved state, with the earlier output as seen=."
)


def split_reading(reading: Reading, shards: int, rules: Rules) -> list[tuple[int, NDArray[np.intp]]]:
    """The rows of each pack, in order, with its shard. No edition would want to divide one further."""
    parts = split_into_packs(reading.rows, shards, rules)
    if not reading.earlier and not reading.rounded:
        return parts
    rounded = reading.times_with({**reading.earlier, **reading.rounded})
    kinds = np.column_stack(
        [reading.earliest // BUCKET, rounded // BUCKET] if rules.bucket else [rounded == NEVER]
    )
    return [
        (shard, run)
        for shard, rows in parts
        for run in np.split(rows, np.flatnonzero(np.diff(kinds[rows], axis=0).any(axis=1)) + 1)
    ]


def make_pack(reading: Reading, chosen: NDArray[np.intp], items: list[Item], sends_keys: bool) -> Pack:
    """Of one part that `split_reading` gave."""
    rows, keys = reading.rows.take(chosen, axis=0), pick(reading.keys, chosen) if sends_keys else []
    pack = Pack(rows_to_bytes(rows), items, keys, versions=pick(reading.versions, chosen))
    if reading.earlier or reading.rounded:
        positions = reading.valid[chosen].tolist()
        pack.earlier_times = list(map(reading.earlier.get, positions, rows[:, TIME].tolist()))
        pack.rounded_times = list(map(reading.rounded.get, positions, pack.earlier_times))
    return pack


def as_stored(step: StepContext, pack: Pack) -> Pack | None:
    """The records as the shard's edition reads them. None if it can't, and they have been sent on as late.

    No step after the first can reach the invalid output.
    """
    if (edition := Edition.of(step.header.settings)) is Edition.CURRENT:
        return pack
    times = pack.rounded_times if edition is Edition.OLDER_ROUNDED else pack.earlier_times
    if NEVER in times:
        step.do(Warn("rounded", _ROUNDED), Emit(bytes([LATE]) * len(times), pack.items))
        return None
    if pack.versions:  # one that has waited in state since the older release may lack digests
        rows = np.frombuffer(pack.rows, "<i8").reshape(len(pack.versions), -1)
        rows = np.pad(rows, [(0, 0), (0, DIGEST + step.rules.compares - rows.shape[1])])
    else:
        rows = rows_from_bytes(pack.rows, step.rules).copy()
    if times:
        rows[:, TIME] = times
    is_by_time = step.header.settings.get("order_by") == BY_EVENT_TIME
    versions = time_versions(rows[:, TIME]) if is_by_time else pack.versions
    return msgspec.structs.replace(pack, rows=rows_to_bytes(rows), versions=versions)

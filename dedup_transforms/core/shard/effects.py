"""What a step of a shard, or of a key, asks its runner to do."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dedup_transforms.core.shard.ladder import Timers
from dedup_transforms.core.shard.messages import Item


class Emit(Struct):
    """On the main output: a verdict for each record, and the items that hold those records."""

    verdicts: bytes
    items: list[Item]
    held_times: list[int] | None = None
    changes: bytes = b""


class EmitAside(Struct):
    """On the second output. Without a stamp, it has that of the event."""

    value: Any
    stamp: int | None = None


class SetTimers(Struct):
    timers: Timers


class SaveHeader(Struct):
    encoded: bytes


class Append(Struct):
    bag: str
    part: bytes


class Clear(Struct):
    bag: str


class Resume(Struct):
    """Once all of this step's effects are applied, the runner must take another, with this as its event."""


class Count(Struct):
    name: str
    amount: int


class Gauge(Struct):
    name: str
    value: int


class Warn(Struct):
    topic: str
    message: str


class ReportLate(Struct):
    times: NDArray[np.int64]
    on_time_from: int


Effect = (
    Emit | EmitAside | SetTimers | SaveHeader | Append | Clear | Resume | Count | Gauge | Warn | ReportLate
)

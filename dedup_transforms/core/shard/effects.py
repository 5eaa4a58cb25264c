"""What a step of a shard, or of a key, asks its runner to do."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.shard.ladder import Timers
from dedup_transforms.core.shard.messages import Item


@dataclass(slots=True)
class Emit:
    """On the main output: a verdict for each record, and the items that hold those records."""

    verdicts: bytes
    items: list[Item]
    held_times: list[int] | None = None
    changes: bytes = b""


@dataclass(slots=True)
class EmitAside:
    """On the second output. Without a stamp, it has that of the event."""

    value: Any
    stamp: int | None = None


@dataclass(slots=True)
class SetTimers:
    timers: Timers


@dataclass(slots=True)
class SaveHeader:
    encoded: bytes


@dataclass(slots=True)
class Append:
    bag: str
    part: bytes


@dataclass(slots=True)
class Clear:
    bag: str


@dataclass(slots=True)
class Resume:
    """Once all of this step's effects are applied, the runner must take another, with this as its event."""


@dataclass(slots=True)
class Count:
    name: str
    amount: int


@dataclass(slots=True)
class Gauge:
    name: str
    value: int


@dataclass(slots=True)
class Warn:
    topic: str
    message: str


@dataclass(slots=True)
class ReportLate:
    times: NDArray[np.int64]
    on_time_from: int


Effect = (
    Emit | EmitAside | SetTimers | SaveHeader | Append | Clear | Resume | Count | Gauge | Warn | ReportLate
)

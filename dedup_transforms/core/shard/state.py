"""What a shard has stored, and the view of it that one step works on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Protocol

import msgspec

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.older import continue_description
from dedup_transforms.core.rules.rules import Rules
from dedup_transforms.core.shard.effects import Effect
from dedup_transforms.core.shard.ladder import END_OF_TIME, Progress
from dedup_transforms.core.snapshot import check_settings

STATE_FORMAT: Final = 3
_FORMATS_READ: Final = (1, 2, 3)  # their logs also list the marks that were replaced, which does no harm


class Opening(msgspec.Struct):
    """What a new shard still needs before it judges records."""

    needs_greeting: bool
    needs_total: bool
    seed_bytes_due: int = 0
    """The total, once that is known, less what has come."""

    @property
    def needs_seeds(self) -> bool:
        return self.needs_total or self.seed_bytes_due != 0


class Bag(msgspec.Struct, array_like=True):
    """One of the bags of a shelf: see bags.py."""

    name: str
    size: int = 0
    is_piece: bool = False
    continues: bool = False
    """Whether the next bag holds more of its part."""


class ShardHeader(msgspec.Struct, omit_defaults=True):
    """A shard's small state, read for every event. It is stored: see docs/internals/formats.md."""

    format: int
    settings: dict[str, str]
    progress: Progress
    opening: Opening | None = None
    floor: int = NEVER
    proven: int = NEVER
    """A watermark that was no part of a false end. Only a shard that lingers keeps it."""
    unticked_since: int | None = None
    """The wall clock at the first records since the last tick."""

    token: str = ""
    """Names the log's present content, so that a worker can tell whether its copy is current."""
    bag_bytes: int = 0
    """Of the whole log."""
    bags: dict[str, list[Bag]] = {}
    next_deadline: int | None = None
    """The lowest horizon at which the log holds something to forget."""
    newest: int = NEVER
    """The newest time of the keys that a gate has left to their own timers."""
    rounds_to_catch_up: int = 0
    run: str = ""
    """Names the run of the job in which a gate last took a step."""
    newest_by_margin: dict[int, int] = {}
    """The newest time of the keys above the floor, by the lateness plus resolution of their timers."""


class _Format(msgspec.Struct):
    format: int


def new_header(settings: Mapping[str, str]) -> ShardHeader:
    return ShardHeader(STATE_FORMAT, dict(settings), Progress())


def open_header(stored: bytes, settings: Mapping[str, str]) -> ShardHeader:
    """Raises ValueError, naming the cause, for state that would be misread."""
    version = msgspec.json.decode(stored, type=_Format).format
    if version not in _FORMATS_READ:
        check_settings({"the state format": str(version)}, {"the state format": str(STATE_FORMAT)})
    header = msgspec.json.decode(stored, type=ShardHeader)
    header.settings = continue_description(header.settings, settings)
    header.format = STATE_FORMAT
    return header


class CachedState(Protocol):
    """What a shard's log adds up to, in a worker's memory."""

    @property
    def rules(self) -> Rules: ...

    @property
    def nbytes(self) -> int: ...

    def next_deadline(self) -> int | None: ...


class Cache(Protocol):
    """A worker's copies, by token. It may lose any of them at any time."""

    def take(self, token: str) -> CachedState | None: ...

    def put(self, old_token: str, copy: CachedState) -> str: ...


@dataclass(frozen=True)
class ShardState:
    """A shard as its runner holds it. A step changes the cache, and nothing else here."""

    number: int
    header: bytes | None
    read_bag: Callable[[str], Iterable[bytes]]
    """A runner fetches a whole bag to read it, so a step reads one only if it must."""
    cache: Cache


@dataclass
class StepContext:
    """One step under way: the header as it will be saved, and the effects so far."""

    state: ShardState
    header: ShardHeader
    rules: Rules
    now: int
    effects: list[Effect] = field(default_factory=list)
    copy: Any = None
    """Kept for the whole step, as the bag lacks the step's own changes."""
    trusted: int = END_OF_TIME
    """A sweep goes by no later watermark than its own: a tick since then may be part of a false end."""

    @property
    def horizon(self) -> int:
        return self.rules.horizon(min(self.header.progress.learned, self.trusted))

    @property
    def on_time_from(self) -> int:
        return max(self.horizon, self.header.floor)

    def do(self, *effects: Effect) -> None:
        self.effects += effects

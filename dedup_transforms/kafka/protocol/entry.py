"""An entry of the progress topic. One is in each of a lane's transactions. See docs/internals/formats.md."""

from typing import Final

import msgspec

from dedup_transforms.core.micros import NEVER
from dedup_transforms.kafka.client.batch import Columns, Partition
from dedup_transforms.kafka.protocol.plan import Routing
from dedup_transforms.kafka.protocol.position import Place, Position, Span, advance

FORMAT: Final = 2
ANY_PARSER: Final = "any"
"""Format 1 doesn't say."""
_PIECE: Final = 90_000
_MOST_STRETCHES: Final = 24


class Generation(msgspec.Struct, frozen=True, kw_only=True):
    """What all the lanes of one start share."""

    id: str
    job: str
    replaced: list[str] = []
    """The last few jobs that a newer one has taken over from. They may not start again."""
    history: str
    """It stays until the progress topic is deleted."""
    keyset: str
    """It stays until all marks are written anew."""
    routing: Routing
    settings: dict[str, str]
    parser: str = ""
    """The one that last gave a valid record, or ANY_PARSER. A lane's writer changes it."""
    table: str = ""
    """The name of the one that the job fills, if any."""
    overlap: list[tuple[Partition, int]] = []
    """Below these offsets, an earlier lane may have settled records that are above a lane's position."""
    lost: int = NEVER
    """The newest time of any mark that is only in a savepoint."""

    def proves(self, parser: str) -> bool:
        return self.parser in (parser, ANY_PARSER)


class Stretch(msgspec.Struct, frozen=True, array_like=True):
    """Neighbouring entries, some of whose marks may still matter."""

    offset: int
    """None of them is before it."""
    first: int
    last: int
    newest: int
    """No mark in them, or before them, is later."""
    written_at: int


class Entry(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    generation: Generation
    number: int
    """It counts up in each partition of the topic."""
    is_preparing: bool = False
    """It only holds marks for a generation that has yet to open, and may never."""
    is_closed: bool = False
    places: list[Place] = []
    """All of the lane's records before these are settled."""
    watermark: int = NEVER
    floor: int = NEVER
    """The highest horizon so far. A start forgets what it has passed, and calls earlier times late."""
    stretches: list[Stretch] = []
    newest: int = NEVER
    forgotten: int = NEVER
    """The highest time of any mark so far, and of any that the stretches may no longer hold."""
    unique: list[Place] = []
    """The ends of the unique topic, which hold all that the lane has written there."""
    keys_held: int = 0
    """If it is known. A start makes room for them at once."""
    spans: list[Span] = []
    changes: list[bytes] = []
    """The ledger's."""

    @property
    def position(self) -> Position:
        return advance({}, self.places)

    def highest(self) -> dict[Partition, int]:
        """No earlier lane had settled more when its generation opened, nor has this one."""
        overlap = dict(self.generation.overlap)
        return {place.partition: max(place.offset, overlap.get(place.partition, 0)) for place in self.places}

    def next(self, **changes: object) -> "Entry":
        own = {"number": self.number + 1, "spans": [], "changes": []} | changes
        return msgspec.structs.replace(self, **own)

    def as_records(self) -> Columns:
        """In pieces that any topic takes. A key is the piece's number and their count."""
        whole = msgspec.msgpack.encode(self)
        pieces: list[bytes | None] = [whole[at : at + _PIECE] for at in range(0, len(whole), _PIECE)]
        keys: list[bytes | None] = [b"%d/%d" % (number, len(pieces)) for number in range(len(pieces))]
        return Columns(keys, pieces, [0] * len(pieces), [None] * len(pieces))


def with_stretch(stretches: list[Stretch], added: Stretch) -> list[Stretch]:
    """They are kept few, by joining the two neighbours that have the fewest entries."""
    joined = [*stretches, added]
    if len(joined) > _MOST_STRETCHES:
        at = min(range(len(joined) - 1), key=lambda at: joined[at + 1].last - joined[at].first)
        first, second = joined[at : at + 2]
        joined[at : at + 2] = [msgspec.structs.replace(first, last=second.last, newest=second.newest)]
    return joined

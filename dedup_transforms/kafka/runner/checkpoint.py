"""What a runner's state stands for. It is stored: see docs/internals/formats.md."""

from typing import Final

import msgspec

from dedup_transforms.core.micros import NEVER
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol import older
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.generation import OTHER_OUTPUT, Held
from dedup_transforms.kafka.protocol.lane import OUT_OF_REACH
from dedup_transforms.kafka.protocol.plan import Target
from dedup_transforms.kafka.protocol.position import Place, Position, advance

FORMAT: Final = 2


class ReaderCheckpoint(msgspec.Struct, frozen=True):
    format: int = FORMAT
    token: str = ""
    """It changes at every step, so that a restore shows."""
    has_greeted: bool = False
    held: Held | None = None
    places: list[Place] | None = None
    watermark: int = NEVER
    """Further steps have been given the input up to here at least."""
    generation: str = ""
    number: int = 0
    """The last entry of lane 0 that `places` take in."""
    tick: int = 0
    """They have also been given all that was read up to this tick, which that lane's later entries say."""

    @classmethod
    def decode(cls, stored: bytes) -> "ReaderCheckpoint":
        if (version := msgspec.msgpack.decode(stored, type=older.Format).format) == FORMAT:
            return msgspec.msgpack.decode(stored, type=cls)
        if version != older.FORMAT:
            raise JobError(f"the reader's state has format {version}; this release reads up to {FORMAT}")
        own = msgspec.msgpack.decode(stored, type=older.Checkpoint)
        serial, position = own.serial or older.Serial("", 0), own.position or older.OlderPosition()
        held = Held(older.HISTORY, "", [serial.number]) if own.serial else None
        places = position.places() if own.position else None
        return cls(
            FORMAT, own.token, own.has_greeted, held, places, position.watermark, serial.epoch, serial.number
        )

    def check(self, broker: Broker, target: Target) -> None:
        """That the entry which it names, if it is still there, is that of its own history."""
        log = Changelog(broker, (target.progress, 0), stable=True)
        entry = next(log.since(lambda entry: entry.number <= self.number), None)
        if entry and entry.number == self.number and entry.generation.id != self.generation:
            raise JobError(OTHER_OUTPUT)

    def given(self, broker: Broker, target: Target) -> Position:
        """Exactly how far further steps have come."""
        position = advance({}, self.places or ())
        log = Changelog(broker, (target.progress, 0))
        for at, entry in enumerate(log.since(lambda entry: entry.number <= self.number) if self.tick else ()):
            if not at and entry.number > self.number + 1:
                raise JobError(OUT_OF_REACH)
            if entry.generation.id != self.generation:
                break
            advance(position, (span.end for span in entry.spans if span.tick <= self.tick))
        return position
